"""Draws from a distribution over clients, with their expected counts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Selection

Floats = NDArray[np.float64]


@dataclass
class ClientDistribution:
    """Probabilities q over all clients, which need not sum to 1."""

    q: Floats
    cumulative: Floats

    @classmethod
    def of(cls, fed: Federation, q: Floats) -> "ClientDistribution":
        q = np.where(fed.shares > 0, q, 0.0)
        return cls(q, np.cumsum(q))

    def draw(self, fed: Federation, count: int, replacement: bool) -> Selection:
        """`count` draws from q, renormalised over the available clients."""
        rng, q, cumulative = fed.rng("sampling"), self.q, self.cumulative
        if not fed.all_available:
            q = q * fed.is_available()
            cumulative = np.cumsum(q)
        if cumulative[-1] == 0:
            return Selection(np.empty(0, dtype=np.int64))
        if replacement:
            clients = np.searchsorted(cumulative, rng.random(count) * cumulative[-1], side="right")
            return Selection(clients, count * q[clients] / cumulative[-1])
        candidates = rng.permutation(np.flatnonzero(q))
        inclusion = inclusion_probabilities(q[candidates], count)
        picked = systematic(inclusion, rng.random())
        return Selection(candidates[picked], inclusion[picked])


def inclusion_probabilities(q: Floats, count: int) -> Floats:
    """`min(1, count q)`, with what exceeds 1 shared out among the rest, so that they sum to `count`."""
    inclusion = np.ones(len(q))
    certain = np.full(len(q), count >= len(q))
    while not certain.all():
        inclusion = np.where(certain, 1.0, q * (count - certain.sum()) / q[~certain].sum())
        if inclusion.max() <= 1:
            break
        certain |= inclusion >= 1
    return np.minimum(inclusion, 1)


def systematic(inclusion: Floats, offset: float) -> NDArray[np.intp]:
    """Lay the probabilities end to end and take those under `offset`, `offset + 1` and so on."""
    ends = np.cumsum(inclusion)
    points = offset + np.arange(round(ends[-1]))
    return np.unique(np.minimum(np.searchsorted(ends, points, side="right"), len(ends) - 1))


def successive(rng: np.random.Generator, weights: NDArray, count: int) -> NDArray[np.intp]:
    """Up to `count` distinct positions, each drawn in proportion to its weight among those that are left."""
    positive = np.flatnonzero(weights)
    if count >= len(positive):
        return positive
    return positive[np.argpartition(rng.exponential(size=len(positive)) / weights[positive], count)[:count]]
