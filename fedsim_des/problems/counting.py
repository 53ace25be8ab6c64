"""Whole-number shares and ranks within groups, without a loop over the groups."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def apportion(total: int, weights: NDArray, floor: int = 0) -> Ints:
    """Whole numbers that sum to `total`, in proportion to `weights`. Each is at least `floor` if the total allows."""
    floor = min(floor, total // len(weights))
    running = np.cumsum(weights, dtype=np.float64)
    edges = np.rint(running / running[-1] * (total - floor * len(weights))).astype(np.int64)
    return np.diff(edges, prepend=0) + floor


def shuffled_by_group(groups: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """An order that sorts `groups` and is random within each; and each place's rank in its group, in that order."""
    order = rng.permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    sizes = np.bincount(groups)
    return order, np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def stratified(groups: Ints, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark `count` places at random, from each group in proportion. A group's last place goes only if it must."""
    order, rank = shuffled_by_group(groups, rng)
    sizes = np.bincount(groups)
    size, phase = sizes[groups[order]], rng.random(len(sizes))[groups[order]]
    turn = (rank + phase) / size + (rank == size - 1)
    marked = np.zeros(len(groups), dtype=bool)
    marked[order[np.argsort(turn, kind="stable")[:count]]] = True
    return marked
