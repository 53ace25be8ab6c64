"""Where a model's tensors lie in its flat vectors."""

import math
from collections.abc import Collection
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
    buffer_widths: dict[str, int] = field(default_factory=dict)
    """The bytes of one of each buffer's entries."""

    @cached_property
    def size(self) -> int:
        """The length of a vector, also in a timing-only run."""
        return sum(map(math.prod, self.parameters.values()))

    @property
    def bytes(self) -> int:
        """The model's own size: a vector and the buffers."""
        return self.size * self.value_bytes + self.buffer_bytes

    def without(self, names: Collection[str]) -> "Layout":
        parameters, buffers = (
            {name: shape for name, shape in own.items() if name not in names} for own in (self.parameters, self.buffers)
        )
        size = sum(math.prod(shape) * self.buffer_widths[name] for name, shape in buffers.items())
        return Layout(parameters, self.value_bytes, buffers, size, self.buffer_widths)

    def split(self, vector: NDArray) -> dict[str, NDArray]:
        """Views of a vector's tensors, by name."""
        parts, start = {}, 0
        for name, shape in self.parameters.items():
            parts[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
        return parts
