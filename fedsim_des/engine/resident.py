"""A vector that stays on a torch device while an algorithm does NumPy's arithmetic on it."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

_ELEMENTWISE = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.power: "pow",
    np.negative: "neg",
    np.absolute: "abs",
    np.sqrt: "sqrt",
    np.square: "square",
    np.sign: "sign",
    np.isfinite: "isfinite",
}


class Resident(NDArrayOperatorsMixin):
    """Elementwise arithmetic runs on the device, with NumPy's types. Any other use reads a copy on the host.

    `values` is a tensor, or an array that is moved when it is first needed: a saved run thus loads without the device.
    """

    __slots__ = ("_values", "device", "dtype", "shape")

    def __init__(self, values: Any, dtype: DTypeLike, device: str) -> None:
        self._values, self.shape, self.dtype, self.device = values, tuple(values.shape), np.dtype(dtype), device

    @property
    def tensor(self) -> Any:
        if isinstance(self._values, np.ndarray):
            import torch

            self._values = torch.tensor(self._values, device=self.device)
        return self._values

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Resident":
        import torch

        return Resident(self.tensor.to(getattr(torch, np.dtype(dtype).name), copy=copy), dtype, self.device)

    def copy(self) -> "Resident":
        return self.astype(self.dtype)

    def all(self) -> bool:
        return bool(self.tensor.all())

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        array = np.array(self._values if isinstance(self._values, np.ndarray) else self._values.cpu().numpy(), dtype)
        array.flags.writeable = bool(copy)  # A write that was meant for the vector itself must fail, not be lost.
        return array

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple:
        return Resident, (np.asarray(self), self.dtype, self.device)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        (target,) = out
        if ufunc in _ELEMENTWISE and method == "__call__" and not options and not isinstance(target, np.ndarray):
            result = self._on_device(ufunc, inputs)
        else:
            options |= {"out": target} if isinstance(target, np.ndarray) else {}
            result = getattr(ufunc, method)(*(np.asarray(x) if type(x) is Resident else x for x in inputs), **options)
        if type(target) is not Resident:
            return result
        target.tensor.copy_(self._beside(result).tensor)
        return target

    def _on_device(self, ufunc: Any, inputs: tuple) -> "Resident":
        import torch

        dtype = np.result_type(*(getattr(each, "dtype", each) for each in inputs))
        operands = [
            self._beside(each).astype(dtype, copy=False).tensor if getattr(each, "shape", ()) else float(each)
            for each in inputs
        ]
        result = getattr(torch, _ELEMENTWISE[ufunc])(*operands)
        return Resident(result, bool if ufunc is np.isfinite else dtype, self.device)

    def _beside(self, vector: Any) -> "Resident":
        return vector if type(vector) is Resident else Resident(vector, vector.dtype, self.device)
