"""Filling gaps in the inputs and standardising them, by a seed's training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.problems.instance import Moments, Split

_PIECE = 2**18
"""The values that are worked on at once, so that no temporary array is as large as the data."""


def prepared(
    splits: dict[str, Split], dtype: str, standardize: bool, impute: str | float | None, names: Sequence[str] | None
) -> tuple[dict[str, Split], Moments]:
    """The splits with filled and scaled inputs, and the values that were used. `names` are the features'."""
    train = splits["train"]
    if train.x.dtype.kind != "f":
        key, verb = ("standardize", "standardized") if standardize else ("impute", "imputed")
        raise InputError(f"tokens cannot be {verb}", ("problem", "data", key))
    shape = train.x[:1].max(_axes(train.x), keepdims=True).shape[1:]
    fill = None if impute is None else _fill(train, impute, names).reshape(shape)
    moments = _moments(train, fill) if standardize else Moments(np.zeros(shape), np.ones(shape), fill)
    scaled = {id(x): apply(moments, x, dtype) for x in {id(split.x): split.x for split in splits.values()}.values()}
    return {name: replace(split, x=scaled[id(split.x)]) for name, split in splits.items()}, moments


def apply(moments: Moments, x: NDArray, dtype: str) -> NDArray:
    """The mean is taken off before the rounding to `dtype`, which a large offset would not survive."""
    scaled = np.subtract(x, moments.mean, out=np.empty(x.shape, dtype), casting="same_kind")
    if moments.fill is not None:
        np.copyto(scaled, moments.fill - moments.mean, where=np.isnan(scaled))
    scaled /= moments.scale
    return scaled


def _axes(x: NDArray) -> tuple[int, ...]:
    """All but that of the features, or of an image's channels."""
    return (0, 2, 3) if x.ndim == 4 else tuple(range(x.ndim - 1))


def _fill(train: Split, impute: str | float, names: Sequence[str] | None) -> NDArray:
    features = np.moveaxis(train.x, 1 if train.x.ndim == 4 else -1, 0)
    if not isinstance(impute, str):
        return np.full(len(features), float(impute))
    fill = np.empty(len(features))
    for place, feature in enumerate(features):
        values = feature[train.rows].astype(np.float64)
        if not len(known := values[~np.isnan(values)]):
            name = f"'{names[place]}'" if names else f"{place} (counted from 0)"
            message = f"the feature {name} has no value in the training rows. Leave it out, or impute a number"
            raise InputError(message, ("problem", "data", "impute"))
        # Measured from one of its own values, a constant feature stays constant.
        fill[place] = np.median(known) if impute == "median" else known[0] + (known - known[0]).mean()
    return fill


def _moments(train: Split, fill: NDArray | None) -> Moments:
    """For each feature, or each channel of an image, once its gaps are filled. A constant one keeps a scale of 1."""
    axes = _axes(train.x)

    def filled(rows: NDArray) -> NDArray:
        x = train.x[rows]
        return x if fill is None else np.where(np.isnan(x), fill, x)

    def pieces() -> Iterator[NDArray]:
        step = max(1, _PIECE // train.x[0].size)
        return (filled(train.rows[start : start + step]) for start in range(0, len(train.rows), step))

    # Measured from one of its own values, a constant feature sums to exactly 0.
    first = filled(train.rows[:1]).max(axes, keepdims=True).astype(np.float64)
    count = len(train.rows) * train.x[0].size // first.size
    mean = first + sum((piece - first).sum(axes, keepdims=True) for piece in pieces()) / count
    deviation = np.sqrt(sum(np.square(piece - mean).sum(axes, keepdims=True) for piece in pieces()) / count)
    return Moments(mean[0], np.where(deviation == 0, 1, deviation)[0], fill)
