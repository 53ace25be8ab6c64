"""Where the numbers live: NumPy on the host, or torch on any device.

The rest of the engine uses only what both libraries spell alike, through `xp`, and the methods here.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Array = Any
"""An `ndarray` or a `Tensor`."""


class Arrays:
    """NumPy, whose calls cost a fraction of torch's, and whose BLAS is quick on small matrices."""

    xp: Any = np
    on_host = True

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.ones: Callable[[int], Array] = lru_cache(maxsize=32)(lambda size: self.floats(np.ones((size, 1))))

    def put(self, values: NDArray) -> Array:
        return values

    def get(self, array: Array) -> NDArray:
        return array

    def tensor(self, array: Array) -> Any:
        """The same memory, for torch."""
        import torch

        return torch.as_tensor(array)

    def from_tensor(self, tensor: Any) -> Array:
        return tensor.numpy()

    def resident(self, data: NDArray) -> Array:
        """A data set, which is moved to the device only once."""
        return data

    def floats(self, values: Any) -> Array:
        """A fresh array of the working precision."""
        return self.put(np.array(values, self.dtype))

    def column(self, values: Sequence[float]) -> Array:
        """A factor for each lane; a plain number if they agree, which is quicker."""
        return values[0] if min(values) == max(values) else self.floats(values)[:, None]

    def empty(self, *shape: int) -> Array:
        return np.empty(shape, self.dtype)

    def take(self, data: Array, rows: Array) -> Array:
        return data.take(rows, 0, mode="clip")

    def strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return as_strided(array, shape, [stride * array.itemsize for stride in strides])

    def product(self, a: Array, b: Array, out: Array) -> Array:
        return np.matmul(a, b, out)

    def relu(self, array: Array) -> Array:
        return np.maximum(array, 0, out=array)

    def add_product(self, a: Array, b: Array, out: Array) -> None:
        out += a @ b


class Tensors(Arrays):
    """Torch, for autograd and for accelerators."""

    def __init__(self, dtype: str, device: str) -> None:
        import torch

        super().__init__(dtype)
        self.xp, self.device = torch, torch.device(device)
        self.on_host = self.device.type == "cpu"
        self._dtype = getattr(torch, dtype)
        self._resident: dict[int, Array] = {}

    def put(self, values: NDArray) -> Array:
        # Always a copy: MKL's last bits depend on the alignment of memory, which only torch's allocator fixes.
        return self.xp.tensor(values, device=self.device)

    def get(self, array: Array) -> NDArray:
        return array.cpu().numpy()

    def from_tensor(self, tensor: Any) -> Array:
        return tensor

    def resident(self, data: NDArray) -> Array:
        if self.on_host:
            return self.xp.from_dlpack(data)
        if id(data) not in self._resident:
            self._resident[id(data)] = self.put(data)
            weakref.finalize(data, self._resident.pop, id(data), None)
        return self._resident[id(data)]

    def empty(self, *shape: int) -> Array:
        return self.xp.empty(shape, dtype=self._dtype, device=self.device)

    def take(self, data: Array, rows: Array) -> Array:
        return data.index_select(0, rows.reshape(-1)).view(*rows.shape, *data.shape[1:])

    def strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return array.as_strided(shape, strides)

    def product(self, a: Array, b: Array, out: Array) -> Array:
        return out.copy_(a @ b)

    def relu(self, array: Array) -> Array:
        return array.relu_()

    def add_product(self, a: Array, b: Array, out: Array) -> None:
        out.baddbmm_(a, b.expand(len(a), -1, -1))
