"""Where the numbers live: NumPy on the host, or torch on any device.

The rest of the engine uses only what both libraries spell alike, through `xp`, and the methods here.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError

Array = Any
"""An `ndarray` or a `Tensor`."""
_torch = cache(lambda: import_module("torch"))


class DeviceError(InputError):
    """The device cannot be used, so no run can go on."""


class Arrays:
    """NumPy, whose calls cost a fraction of torch's, and whose BLAS is quick on small matrices."""

    xp: Any = np
    device: Any = "cpu"
    on_host = True
    align_from = 2**13
    """The values from which an array starts on a cache line."""

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        # After a block this large is freed, glibc keeps freed memory, which spares each step its page faults.
        np.empty(30 * 2**20, np.uint8)
        self.ones: Callable[[int], Array] = lru_cache(maxsize=32)(lambda size: self.floats(np.ones((size, 1))))

    def put(self, values: NDArray) -> Array:
        return values

    def get(self, array: Array) -> NDArray:
        return array

    def tensor(self, array: Array) -> Any:
        """The same memory, for torch; a copy if it is read-only, which torch does not support."""
        return _torch().from_numpy(array if array.flags.writeable else array.copy())

    def from_tensor(self, tensor: Any) -> Array:
        return tensor.numpy()

    def data_set(self, data: NDArray) -> Array:
        """A data set, which is moved to the device only once."""
        return data

    def vectors(self, rows: Array) -> list[Any]:
        """Each row as an algorithm gets it. They are copies, so that keeping one does not keep its block alive."""
        rows = self.get(rows)
        return [row.copy() for row in rows] if len(rows) > 1 else [rows[0]]

    def floats(self, values: Any) -> Array:
        """A fresh array of the working precision."""
        return self.put(np.array(values, self.dtype))

    def column(self, values: Sequence[float]) -> Array:
        """A factor for each lane; a plain number if they agree, which is quicker."""
        return float(values[0]) if min(values) == max(values) else self.floats(values)[:, None]

    def empty(self, *shape: int) -> Array:
        return np.empty(shape, self.dtype)

    def aligned(self, *shape: int, like: Array = None) -> Array:
        """Uninitialised memory that starts on a cache line, if it is large enough for that to matter."""
        dtype, size = self.dtype if like is None else like.dtype, prod(shape)
        if size < self.align_from:
            return np.empty(shape, dtype)
        memory = np.empty(size + 64, dtype)
        start = -memory.ctypes.data % 64 // dtype.itemsize
        return memory[start : start + size].reshape(shape)

    def stack(self, vectors: Sequence[NDArray]) -> Array:
        """A fresh array with a vector in each lane."""
        out = self.aligned(len(vectors), len(vectors[0]))
        np.concatenate(vectors, out=out.reshape(-1))
        return out

    def take(self, data: Array, rows: Array, out: Array = None) -> Array:
        return data.take(rows, 0, out, "clip")


class Tensors(Arrays):
    """Torch, for a GPU. Vectors come from the host and go back to it."""

    def __init__(self, dtype: str, device: str) -> None:
        import torch

        super().__init__(dtype)
        check_device(device)
        self.xp, self.device = torch, torch.device(device)
        self.on_host = self.device.type == "cpu"
        self._dtype = getattr(torch, dtype)
        self._data_sets: dict[int, Array] = {}

    def put(self, values: NDArray) -> Array:
        return self.xp.tensor(values, device=self.device)

    def get(self, array: Array) -> NDArray:
        return array.cpu().numpy()

    def tensor(self, array: Array) -> Any:
        return array

    def from_tensor(self, tensor: Any) -> Array:
        return tensor

    def data_set(self, data: NDArray) -> Array:
        if id(data) not in self._data_sets:
            self._data_sets[id(data)] = self.put(data)
            weakref.finalize(data, self._data_sets.pop, id(data), None)
        return self._data_sets[id(data)]

    def empty(self, *shape: int) -> Array:
        return self.xp.empty(shape, dtype=self._dtype, device=self.device)

    def aligned(self, *shape: int, like: Array = None) -> Array:
        return self.empty(*shape) if like is None else like.new_empty(shape)

    def stack(self, vectors: Sequence[Any]) -> Array:
        distinct = {id(vector): vector for vector in vectors}
        moved = {key: self.floats(each) for key, each in distinct.items()}
        return self.xp.stack([moved[id(vector)] for vector in vectors])

    def take(self, data: Array, rows: Array, out: Array = None) -> Array:
        out = data.new_empty(*rows.shape, *data.shape[1:]) if out is None else out
        self.xp.index_select(data, 0, rows.reshape(-1), out=out.view(rows.numel(), *data.shape[1:]))
        return out


def check_device(device: str, here: bool = True) -> None:
    """Refuse a kind of device that the engine does not support and, if it is to run `here`, one that does not work."""
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", device):
        raise DeviceError(f"cannot use the device '{device}': only cpu, cuda and cuda:N are supported")
    try:
        if here:
            _torch().zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeviceError(f"cannot use the device '{device}': {str(error).splitlines()[0]}") from None
