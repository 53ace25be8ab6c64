"""The seam for what happens to a message on its way."""

from typing import Any

import numpy as np

from fedsim_des.core.layout import Layout
from fedsim_des.core.options import Component
from fedsim_des.federation.messages import Message


class Channel(Component, family="channel"):
    """Changes a message. It declares its bytes and its time before any number exists, as they set the clock."""

    def size(self, size: float, layout: Layout) -> float:
        """The bytes of one vector with the model's buffers, if they were `size` before this channel."""
        return size

    def seconds(self, layout: Layout) -> tuple[float, float]:
        """The time that each vector takes on the client, and on the server."""
        return 0.0, 0.0

    def apply(self, message: Message, state: dict[str, Any], rng: np.random.Generator) -> Message:
        """The message as its receiver decodes it. `state` is the sender's own: it starts empty, and is saved."""
        raise NotImplementedError(f"{type(self).__name__} needs an `apply` method")

    def sends_differences(self) -> bool:
        """Whether a download is the model's change since the last one, because the model itself would not survive."""
        return False

    def vectors_kept(self) -> int:
        """About how many vectors a client's state holds, for the estimate of memory."""
        return 0
