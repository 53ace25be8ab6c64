"""Standardising inputs by a seed's training rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.problems.instance import Moments, Split

_PIECE = 2**18
"""The values that are worked on at once, so that no temporary array is as large as the data."""


def standardized(splits: dict[str, Split], dtype: str) -> tuple[dict[str, Split], Moments]:
    """The splits with scaled inputs, and the mean and scale that were used."""
    if splits["train"].x.dtype.kind != "f":
        raise InputError("tokens cannot be standardized", ("problem", "data", "standardize"))
    moments = _moments(splits["train"])
    scaled = {id(x): apply(moments, x, dtype) for x in {id(split.x): split.x for split in splits.values()}.values()}
    return {name: replace(split, x=scaled[id(split.x)]) for name, split in splits.items()}, moments


def apply(moments: Moments, x: NDArray, dtype: str) -> NDArray:
    """The mean is taken off before the rounding to `dtype`, which a large offset would not survive."""
    scaled = np.subtract(x, moments.mean, out=np.empty(x.shape, dtype), casting="same_kind")
    scaled /= moments.scale
    return scaled


def _moments(train: Split) -> Moments:
    """For each feature, or each channel of an image. A constant one keeps a scale of 1."""
    axes = (0, 2, 3) if train.x.ndim == 4 else tuple(range(train.x.ndim - 1))

    def pieces() -> Iterator[NDArray]:
        step = max(1, _PIECE // train.x[0].size)
        return (train.x[train.rows[start : start + step]] for start in range(0, len(train.rows), step))

    # Measured from one of its own values, a constant feature sums to exactly 0.
    first = train.x[train.rows[:1]].max(axes, keepdims=True).astype(np.float64)
    count = len(train.rows) * train.x[0].size // first.size
    mean = first + sum((piece - first).sum(axes, keepdims=True) for piece in pieces()) / count
    deviation = np.sqrt(sum(np.square(piece - mean).sum(axes, keepdims=True) for piece in pieces()) / count)
    return Moments(mean[0], np.where(deviation == 0, 1, deviation)[0])
