"""Samples that are dicts. Their values lie side by side in one row, so that all else handles plain arrays."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError

_MOST_EXACT = 2**24
"""The whole numbers that float32 holds, as it must if other values of the sample are floats."""


class Field(NamedTuple):
    """One value of a sample."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None
    """`int64` or `bool`; None for the problem's floats."""


Fields = tuple[Field, ...]
"""A lone field is not packed: its array keeps its shape, and is treated as one without a name."""


def are_pixels(x: Any) -> bool:
    return x.dtype == np.uint8 and x.ndim > 2


def packed(inputs: Mapping[str, NDArray]) -> tuple[NDArray, Fields]:
    """One array from those of each input, and what tells them apart again."""
    inputs = {name: inputs[name] for name in sorted(inputs)}
    for name, x in inputs.items():
        if x.dtype.kind not in "biuf" or not x.ndim:
            raise InputError(f"the input '{name}' must hold numbers for each row, and has {x.dtype} of shape {x.shape}")
    if len({len(x) for x in inputs.values()}) != 1:
        found = ", ".join(f"'{name}' has {len(x):,}" for name, x in inputs.items()) or "there are none"
        raise InputError(f"the inputs must have the same number of rows, but {found}")
    if len(inputs) == 1:
        ((name, x),) = inputs.items()
        return x, (Field(name, x.shape[1:]),)
    inputs = {name: np.divide(x, 255, dtype="f4") if are_pixels(x) else x for name, x in inputs.items()}
    kinds = {"f": None, "b": "bool", "i": "int64", "u": "int64"}
    fields = tuple(Field(name, x.shape[1:], kinds[x.dtype.kind]) for name, x in inputs.items())
    floats = [x for x in inputs.values() if x.dtype.kind == "f"]
    for name, x in inputs.items():
        if floats and x.dtype.kind in "iu" and np.abs(x).max(initial=0) > _MOST_EXACT:
            raise InputError(f"beside inputs of floats, the whole numbers of '{name}' must be within {_MOST_EXACT:,}")
    rows = [x.reshape(len(x), prod(x.shape[1:])) for x in inputs.values()]
    return np.concatenate(rows, 1, dtype=np.result_type(*floats, "f4") if floats else "i8", casting="unsafe"), fields


def unpacked(x: Any, fields: Fields) -> dict[str, Any]:
    """Each input's tensor, from the tensor of a batch."""
    import torch

    if len(fields) == 1:
        return {fields[0].name: x}
    parts = zip(fields, x.split([prod(field.shape) for field in fields], 1), strict=True)
    return {
        name: part.reshape(len(x), *shape).to(getattr(torch, dtype) if dtype else x.dtype).contiguous()
        for (name, shape, dtype), part in parts
    }
