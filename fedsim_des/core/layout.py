"""Where a model's tensors lie in its flat vectors."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from numpy.typing import NDArray

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    parameters: Shapes
    """The trainable tensors by name, in the order of a vector."""
    value_bytes: int
    """The bytes of one of a vector's entries."""
    buffers: Shapes = field(default_factory=dict)
    buffer_bytes: int = 0

    @cached_property
    def size(self) -> int:
        """The length of a vector, also in a timing-only run."""
        return sum(map(math.prod, self.parameters.values()))

    @property
    def bytes(self) -> int:
        """The model's own size: a vector and the buffers."""
        return self.size * self.value_bytes + self.buffer_bytes

    def split(self, vector: NDArray) -> dict[str, NDArray]:
        """Views of a vector's tensors, by name."""
        parts, start = {}, 0
        for name, shape in self.parameters.items():
            parts[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
        return parts
