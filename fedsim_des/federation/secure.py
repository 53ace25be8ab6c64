"""What secure aggregation costs (Bonawitz et al. 2017; Bell et al. 2020). There is no cryptography here."""

import math
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, Options
from fedsim_des.core.units import Duration, Positive, Rate
from fedsim_des.core.work import Vector
from fedsim_des.federation.setting import Setting

KEY = 32
"""The bytes of a public key, and of a share of a secret."""


class SecureAggregation(Options):
    """The server learns only the sum of a cohort's updates, for three more exchanges and longer uploads."""

    neighbours: Annotated[Count, Field(ge=2)] | None = None
    """How many others each client shares masks with, as in SecAgg+. By default all, as in Bonawitz et al."""
    threshold: float | None = Field(None, gt=0)
    """How many of a client and its neighbours must stay for its masks to be removed: a count from 2, or a share up
    to 1. By default, more than half."""
    bits: int = Field(16, ge=2, le=32)
    """Bits for each entry of an update, before the room that the sum needs."""
    range: float = Field(8, gt=0)
    """Entries are cut to plus and minus this before rounding. Under `privacy` the clip takes its place."""
    key_agreement: Duration = "1ms"  # type: ignore[assignment]
    """A client's time to agree on one key. The default is a round guess, as are the next two: measure your own."""
    client_masking: Annotated[Rate, Positive] = "100MB/s"  # type: ignore[assignment]
    """How fast a client expands and adds masks."""
    server_masking: Annotated[Rate, Positive] = "1GB/s"  # type: ignore[assignment]
    """How fast the server expands and removes them."""

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.threshold and self.threshold > 1:
            if self.threshold % 1:
                raise InputError("should be a whole count from 2, or a share up to 1", ("threshold",))
            if self.neighbours and self.threshold > self.neighbours + 1:
                raise InputError(f"a client and its neighbours are only {self.neighbours + 1}", ("threshold",))
        return self

    def check_everyone_answers(self, setting: Setting, clients: int) -> None:
        """For a method that asks again until all have replied, where a straggler's reply would be a sum of its own."""
        last = clients
        while last > setting.capacity >= self.needed(setting.capacity):
            last -= self.contact_size(last, setting.capacity)
        last = min(last, setting.capacity)
        if setting.loses_clients or last < self.needed(last):
            cause = "with `dropout` or `availability`" if setting.loses_clients else f"in a contact of {last}"
            raise InputError(
                f"this method needs every client's reply, and {cause} a secure sum cannot promise that: "
                "use fedavg, which with `batch_size: full` is GD on those who answer",
                ("secure_aggregation",),
            )

    def contact_size(self, waiting: int, capacity: int) -> int:
        """As many as fit, but for those that the next contact needs to reach the threshold."""
        needed = self.needed(waiting - capacity) if waiting > capacity else 0
        return min(capacity, waiting - needed) if waiting >= 2 * needed else capacity

    def degree(self, clients: int) -> int:
        """Each client's neighbours in a cohort of this size."""
        return min(self.neighbours or clients, clients - 1)

    def needed(self, clients: int) -> int:
        """The threshold, as a count. It is never 1, as a sum of one hides nothing."""
        holders, threshold = self.degree(clients) + 1, self.threshold
        if threshold is None:
            return max(2, holders // 2 + 1)
        return max(2, int(threshold) if threshold > 1 else math.ceil(round(threshold * holders, 9)))

    def masked_bytes(self, clients: int, setting: Setting) -> float:
        """One masked upload. Each entry has room for the cohort's sum; buffers keep all their own bits."""
        layout, width = setting.layout, (clients * (2**self.bits - 1)).bit_length()
        buffers = layout.buffer_bytes * 8 + sum(map(math.prod, layout.buffers.values())) * (clients - 1).bit_length()
        return (layout.size * width + buffers) / 8 * setting.payload / layout.bytes

    def rounded(self, vector: Vector, rng: np.random.Generator) -> Vector:
        """Unbiased within the range."""
        step = self._step(self.range)
        levels = np.clip(vector, -self.range, self.range, dtype=float) / step
        return (np.floor(levels + rng.random(len(vector))) * step).astype(vector.dtype)

    def rounded_within(self, vector: Vector, clip: float, rng: np.random.Generator) -> Vector:
        """Rounded at random, and first shortened as far as it takes for the result to be no longer than `clip`."""
        step, nudge = self._step(clip), rng.random(len(vector))
        levels = np.divide(vector, step, dtype=float)
        while (excess := float(np.linalg.norm(whole := np.floor(levels + nudge))) * step / clip) > 1:
            levels /= excess * (1 + 2.0**-10)
        return (whole * step).astype(vector.dtype)

    def _step(self, largest: float) -> float:
        return largest / (2 ** (self.bits - 1) - 1)


def holders(present: NDArray[np.bool_], degree: int) -> NDArray[np.int64]:
    """For each place on a ring, how many are present of it and its `degree` nearest neighbours."""
    running = np.cumsum(np.concatenate([[0], np.tile(np.roll(present, degree // 2), 2)]))
    return running[degree + 1 : degree + 1 + len(present)] - running[: len(present)]
