"""The seam for how weighted replies become one vector."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.options import Component
from fedsim_des.core.work import Vector

BLOCK = 2**18
"""Coordinates are ranked in blocks of about this many values, which stay in the cache."""


class Combiner(Component, family="combiner"):
    """Stands in for a weighted sum. The result is the `centre` of the vectors times the sum of their weights, so the
    step keeps the size that the method planned."""

    compares_replies: ClassVar[bool] = False
    """Whether it only has a meaning on several replies at once, each seen alone."""

    def centre(self, vectors: NDArray, weights: NDArray[np.float64], state: dict[str, Any]) -> Vector:
        """One vector for the rows of `vectors`, whose `weights` sum to 1.

        `state` starts empty and is saved. Each quantity that a method combines, and the buffers, have their own.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `centre` method")

    def total(self, vectors: Iterable[Vector], weights: Sequence[float], state: dict[str, Any]) -> Vector:
        stacked, whole = np.stack(list(vectors)), float(np.sum(weights))
        if not whole:
            return np.zeros_like(stacked[0])
        centre = np.asarray(self.centre(stacked, np.divide(weights, whole), state))
        if centre.shape != stacked.shape[1:]:
            raise ValueError(f"{type(self).__name__}.centre gave the shape {centre.shape}, not {stacked.shape[1:]}")
        return (whole * centre).astype(stacked.dtype, copy=False)


class Sum(Combiner, kind="sum"):
    """The weighted sum."""

    def total(self, vectors: Iterable[Vector], weights: Sequence[float], state: dict[str, Any]) -> Vector:
        return weighted_sum(vectors, weights)


class Median(Combiner, kind="median"):
    """Each coordinate's median (Yin et al. 2018). Every reply counts once, whatever its weight."""

    compares_replies = True

    def centre(self, vectors: NDArray, weights: NDArray[np.float64], state: dict[str, Any]) -> Vector:
        middle = slice((len(vectors) - 1) // 2, len(vectors) // 2 + 1)
        return np.concatenate([np.sort(block)[:, middle].mean(1) for block in _coordinates(vectors)])


class TrimmedMean(Combiner, kind="trimmed_mean"):
    """Each coordinate's weighted mean, without its largest and smallest values (Yin et al. 2018)."""

    compares_replies = True

    share: float = Field(0.2, ge=0, lt=0.5)
    """The share of the replies that is cut from each end, rounded down."""

    def centre(self, vectors: NDArray, weights: NDArray[np.float64], state: dict[str, Any]) -> Vector:
        cut = int(round(self.share * len(vectors), 9))
        kept, means = slice(cut, len(vectors) - cut), []
        for block in _coordinates(vectors):
            if weights.min() == weights.max():
                means.append(np.sort(block)[:, kept].mean(1))
            else:
                order = np.argsort(block)[:, kept]
                own = weights[order]
                means.append(np.vecdot(own, np.take_along_axis(block, order, 1)) / own.sum(1).clip(min=1e-300))
        return np.concatenate(means)


def weighted_sum(vectors: Iterable[Vector], weights: Iterable[float]) -> Vector:
    """A new vector of the same type, added up in the order given."""
    terms = (float(weight) * vector for vector, weight in zip(vectors, weights, strict=True))
    total = next(terms)
    for term in terms:
        total += term
    return total


def _coordinates(vectors: NDArray) -> Iterable[NDArray]:
    """Blocks with a row for each coordinate. Sorting puts NaN last, so it is trimmed like any outlier."""
    width = max(1, BLOCK // len(vectors))
    return (vectors[:, start : start + width].T.copy() for start in range(0, vectors.shape[1], width))
