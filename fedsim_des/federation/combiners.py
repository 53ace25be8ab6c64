"""The seam for how weighted replies become one vector."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.options import Component, Count
from fedsim_des.core.threads import one_thread
from fedsim_des.core.work import Vector

BLOCK = 2**17
"""Replies are worked through in blocks of about this many values, which stay in the cache."""

Weights = NDArray[np.float64]


class Weighed(NamedTuple):
    vector: Vector
    weights: Sequence[float] | Weights
    """The weight that each reply really has in it; NaN if the combiner does not say."""


class Combiner(Component, family="combiner"):
    """Stands in for a weighted sum. The result is the `centre` of the vectors times the sum of their weights, so the
    step keeps the size that the method planned."""

    compares_replies: ClassVar[bool] = False
    """Whether it only has a meaning on several replies at once, each seen alone. If so, a reply that is not finite,
    or whose squared length nears overflow, is left out beforehand."""

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> Vector | tuple[Vector, Weights]:
        """One vector for the rows of `vectors`, whose `weights` sum to 1, perhaps with each row's real share in it.

        `state` starts empty and is saved. Each quantity that a method combines, and the buffers, have their own.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `centre` method")

    def for_buffers(self) -> "Combiner":
        return self

    def total(self, vectors: Iterable[Vector], weights: Sequence[float], state: dict[str, Any]) -> Vector:
        return self.weigh(vectors, weights, state).vector

    def weigh(self, vectors: Iterable[Vector], weights: Sequence[float], state: dict[str, Any]) -> Weighed:
        planned, effective = np.array(weights, float), np.zeros(len(weights))
        with one_thread(), np.errstate(over="ignore", invalid="ignore"):
            stacked, taken = _stack(vectors, len(planned), only_finite=self.compares_replies)
            if not (whole := float(planned.sum())) or not (left := planned[taken].sum()):
                # With no finite reply the run has diverged, which standing still would hide.
                return Weighed(np.full(stacked.shape[1], np.nan if whole else 0, stacked.dtype), effective)
            found = self.centre(stacked, planned[taken] / left, state)
        centre, effective[taken] = found if isinstance(found, tuple) else (found, np.nan)
        if (centre := np.asarray(centre)).shape != stacked.shape[1:]:
            raise ValueError(f"{type(self).__name__}.centre gave the shape {centre.shape}, not {stacked.shape[1:]}")
        return Weighed((whole * centre).astype(stacked.dtype, copy=False), whole * effective)


class Sum(Combiner, kind="sum"):
    """The weighted sum."""

    def weigh(self, vectors: Iterable[Vector], weights: Sequence[float], state: dict[str, Any]) -> Weighed:
        return Weighed(weighted_sum(vectors, weights), weights)


class Median(Combiner, kind="median"):
    """Each coordinate's median (Yin et al. 2018). Every reply counts once, whatever its weight."""

    compares_replies = True

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> tuple[Vector, Weights]:
        return _trimmed(vectors, np.ones(len(vectors)), cut=(len(vectors) - 1) // 2)


class TrimmedMean(Combiner, kind="trimmed_mean"):
    """Each coordinate's weighted mean, without its largest and smallest values (Yin et al. 2018)."""

    compares_replies = True

    share: float = Field(0.2, ge=0, lt=0.5)
    """The share of the replies that is cut from each end: rounded down, but at least one of three or more."""

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> tuple[Vector, Weights]:
        return _trimmed(vectors, weights, cut=_suspects(self.share, len(vectors)))


class _ByDistance(Combiner):
    compares_replies = True

    def for_buffers(self) -> Combiner:
        # Buffers have no common scale: beside a counter or a large variance, a negative variance is no distance at all.
        return Median()


class Krum(_ByDistance, kind="krum"):
    """The reply with the least sum of squared distances to its n - f - 2 nearest others (Blanchard et al. 2017)."""

    share: float = Field(0.2, ge=0, lt=0.5)
    """f, the attackers that it allows for, as a share of the n replies: rounded down, but at least one if n > 2."""
    keep: Count | Literal["auto"] = 1
    """Multi-Krum: the weighted mean of so many of the best replies, and at most n - f. `auto` is n - f."""

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> tuple[Vector, Weights]:
        count, lengths = len(vectors), np.vecdot(vectors, vectors)
        trusted = count - _suspects(self.share, count)
        # Inner products lose close distances to rounding, unless they are taken from a point among the replies.
        squares = _squared_distances(vectors, origin=vectors[np.argsort(lengths)[(count - 1) // 2]])
        scores = np.sort(squares)[:, : 1 + max(1, trusted - 2)].sum(1)
        # Of two replies that are each other's only neighbour, the shorter can do less harm.
        best = np.lexsort((lengths, scores))[: trusted if self.keep == "auto" else min(self.keep, trusted)]
        shares = np.zeros(count)
        shares[best] = weights[best] if weights[best].any() else 1
        shares /= shares.sum()
        return _mix(shares, vectors), shares


class GeometricMedian(_ByDistance, kind="geometric_median"):
    """The point with the least weighted sum of distances to the replies, by smoothed Weiszfeld steps (Pillutla et al.
    2022). They start from each coordinate's median, which no outlier can drag away."""

    iterations: int = Field(5, ge=1, le=10_000)
    """The steps in each round."""

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> tuple[Vector, Weights]:
        centre = _median(vectors)
        for _ in range(self.iterations):
            distances = _distances(vectors, centre)
            shares = weights / distances.clip(min=max(1e-6 * _lower_median(distances), 1e-150))
            shares /= shares.sum()
            centre = _mix(shares, vectors)
        return centre, shares


class CenteredClip(_ByDistance, kind="centered_clip"):
    """Moves the last round's centre by the weighted mean of the replies' clipped offsets from it (Karimireddy et al.
    2021). The first round starts from each coordinate's median."""

    radius: float | None = Field(None, gt=0)
    """The longest offset. By default, the median length of the offsets in each step, so it follows their scale."""
    iterations: int = Field(3, ge=1, le=10_000)
    """The steps in each round."""

    def centre(self, vectors: NDArray, weights: Weights, state: dict[str, Any]) -> tuple[Vector, Weights]:
        centre, shares = state["centre"] if state else _median(vectors), np.zeros(len(vectors))
        for _ in range(self.iterations):
            distances = _distances(vectors, centre)
            radius = self.radius or _lower_median(distances)
            pulls = weights * np.divide(radius, distances, out=np.ones(len(vectors)), where=distances > radius)
            stays = 1 - float(pulls.sum())
            centre, shares = stays * centre + _mix(pulls, vectors), stays * shares + pulls
        state["centre"] = centre
        return centre, shares


def weighted_sum(vectors: Iterable[Vector], weights: Iterable[float]) -> Vector:
    """A new vector of the same type, added up in the order given."""
    terms = (float(weight) * vector for vector, weight in zip(vectors, weights, strict=True))
    total = next(terms)
    for term in terms:
        total += term
    return total


def _stack(vectors: Iterable[Vector], count: int, only_finite: bool) -> tuple[NDArray, list[int]]:
    """The vectors as rows, and their positions. Each is copied as it comes, so that they are never held twice."""
    taken: list[int] = []
    for index, vector in zip(range(count), vectors, strict=True):
        if not index:
            rows = np.empty((count, len(vector)), vector.dtype)
        rows[len(taken)] = vector
        row = rows[len(taken)]
        if not only_finite or np.isfinite(16 * (row @ row)):  # With room for a squared distance.
            taken.append(index)
    return rows[: len(taken)], taken


def _suspects(share: float, count: int) -> int:
    """Rounding down alone would leave a small cohort with no defence."""
    return min(max(int(share > 0), int(round(share * count, 9))), (count - 1) // 2)


def _lower_median(values: NDArray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _mix(shares: Weights, vectors: NDArray) -> Vector:
    return shares.astype(vectors.dtype) @ vectors


def _columns(vectors: NDArray, least: int = 1) -> Iterator[slice]:
    width = max(least, BLOCK // len(vectors))
    return (slice(start, start + width) for start in range(0, vectors.shape[1], width))


def _ranked(block: NDArray) -> NDArray:
    """A sorted row for each of the block's coordinates."""
    ranked = block.T.copy()
    ranked.sort()
    return ranked


def _median(vectors: NDArray) -> Vector:
    low, high = (len(vectors) - 1) // 2, len(vectors) // 2
    blocks = (_ranked(vectors[:, columns]) for columns in _columns(vectors))
    return np.concatenate([(ranked[:, low] + ranked[:, high]) / 2 for ranked in blocks])


def _trimmed(vectors: NDArray, weights: Weights, cut: int) -> tuple[Vector, Weights]:
    """Each coordinate's mean without `cut` values at each end, and each reply's mean share in those."""
    own = weights.clip(min=1e-30).astype(vectors.dtype)
    centre, shares = np.empty_like(vectors[0]), np.zeros(len(vectors))
    for columns in _columns(vectors):
        kept = _kept(block := np.ascontiguousarray(vectors[:, columns]), cut)
        mass = own @ kept
        shares += kept @ (1 / mass)
        centre[columns] = own @ np.multiply(kept, block, out=kept) / mass
    return centre, own * shares / len(centre)


def _kept(block: NDArray, cut: int) -> NDArray:
    """1 for each value that survives the cut, and else 0. Equal values at an edge share what survives of them."""
    ranked = _ranked(block)
    low, high = ranked[:, cut].copy(), ranked[:, -1 - cut].copy()
    kept = ((block >= low) & (block <= high)).astype(block.dtype)
    for edge, outside in ((low, ranked[:, :cut][:, ::-1]), (high, ranked[:, len(block) - cut :])) if cut else ():
        if len(tied := np.flatnonzero(outside[:, 0] == edge)):
            equal, lost = block[:, tied] == edge[tied], (outside[tied] == edge[tied, None]).sum(1)
            kept[:, tied] -= equal * (lost / equal.sum(0)).astype(block.dtype)
    return kept


def _distances(vectors: NDArray, centre: Vector) -> Weights:
    squares = np.zeros(len(vectors))
    height = max(1, BLOCK // len(centre))
    for start in range(0, len(vectors), height):
        offsets = vectors[start : start + height] - centre
        squares[start : start + height] = np.vecdot(offsets, offsets)
    return np.sqrt(squares)


def _squared_distances(vectors: NDArray, origin: Vector) -> NDArray[np.float64]:
    """Between each pair of rows."""
    products = np.zeros((len(vectors), len(vectors)))
    for columns in _columns(vectors, least=2048):
        offsets = vectors[:, columns] - origin[columns]
        products += offsets @ offsets.T
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).clip(min=0)
