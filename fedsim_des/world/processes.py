"""Stationary random processes that can be read at any time at constant cost, and so keep no state."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

import numpy as np

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER, Curve
from fedsim_des.world.draws import fold, normal_quantile, uniform

_POISSON_CDF = list(accumulate(math.exp(-1) / math.factorial(n) for n in range(16)))
_CELL_ZERO = 2**32  # Cells before time 0 exist too, and their counters must stay positive.


class Chain:
    """A continuous-time Markov chain that stays in state i for `dwell[i]` seconds on average.

    At the points of a Poisson process a state is proposed, in proportion to its dwell. The clock is cut into cells of
    one point on average, each with its own key. Some proposals are accepted whatever the state, so the past need only
    be read back to the last of those. With two states, all are.
    """

    def __init__(self, dwell: Sequence[float]) -> None:
        total = sum(dwell)
        reluctance = [time * (total - time) for time in dwell]
        self._accept = [min(reluctance) / each for each in reluctance]
        self._certain = min(self._accept)
        self._bounds = list(accumulate(time / total for time in dwell[:-1]))
        self._cell = min(max(1, round(min(reluctance) / total * NS)), NEVER // 64)
        shares = np.divide(dwell, self._accept)
        self.shares = shares / shares.sum()

    def _points(self, key: int, cell: int) -> list[tuple[int, int]]:
        key = fold(key, cell + _CELL_ZERO)
        keys = [fold(key, n + 1) for n in range(bisect_right(_POISSON_CDF, uniform(key, 0)))]
        return sorted((cell * self._cell + point % self._cell, point) for point in keys)

    def _proposal(self, point: int) -> int:
        return bisect_right(self._bounds, uniform(point, 0))

    def state(self, key: int, time: int) -> int:
        doubtful: list[tuple[float, int]] = []
        cells = count(time // self._cell, -1)
        for point in (point for cell in cells for at, point in reversed(self._points(key, cell)) if at <= time):
            if self._certain == 1 or (doubt := uniform(point, 1)) < self._certain:
                break
            doubtful.append((doubt, point))
        state = self._proposal(point)
        for doubt, point in reversed(doubtful):
            if doubt < self._accept[state]:
                state = self._proposal(point)
        return state

    def proposals(self, key: int, time: int) -> Iterator[tuple[int, int]]:
        """The tick and state of every proposal after `time`."""
        cells = count(time // self._cell)
        return ((at, self._proposal(point)) for cell in cells for at, point in self._points(key, cell) if at > time)

    def _many_points(self, keys: np.ndarray, cell: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each point in a cell of many chains: whose it is, its tick, and whether it proposes state 0."""
        keys = fold(keys, np.array([(cell + _CELL_ZERO) % 2**64], np.uint64))
        points = np.searchsorted(_POISSON_CDF, uniform(keys, 0), side="right")
        who = np.repeat(np.arange(len(keys)), points)
        number = np.arange(len(who)) - np.repeat(np.cumsum(points) - points, points)
        point = fold(keys[who], number.astype(np.uint64) + 1)
        return who, cell * self._cell + (point % self._cell).astype(np.int64), uniform(point, 0) < self._bounds[0]

    def in_first_state(self, keys: np.ndarray, time: int) -> np.ndarray:
        """For a chain of two states: whether each key's `state` is 0."""
        latest = np.full(len(keys), -2 * NEVER)  # Twice the tick of the last point, plus 1 if it proposes state 0.
        cell = time // self._cell
        while (unknown := np.flatnonzero(latest == -2 * NEVER)).size:
            who, at, first = self._many_points(keys[unknown], cell)
            past = at <= time
            np.maximum.at(latest, unknown[who[past]], 2 * at[past] + first[past])
            cell -= 1
        return latest % 2 == 1

    def next_first_state(self, keys: np.ndarray, time: int) -> int:
        """For a chain of two states: the first tick after `time` at which any key's chain is proposed state 0."""
        for cell in range(time // self._cell, NEVER // self._cell):
            _, at, first = self._many_points(keys, cell)
            if (found := at[first & (at > time)]).size:
                return int(found.min())
        return NEVER


@dataclass(slots=True)
class ChainCurve(Curve):
    """One path of a Markov chain over `values`."""

    chain: Chain
    values: Sequence[float]
    key: int
    mean: float

    def segment(self, time: int) -> tuple[float, int]:
        return self.values[self.chain.state(self.key, time)], next(self.chain.proposals(self.key, time))[0]


@dataclass(slots=True)
class DriftCurve(Curve):
    """`median * exp(sigma * z)`, where z is a standard Ornstein-Uhlenbeck process, read once a step."""

    median: float
    sigma: float
    step: int
    decay: float
    """A step over the correlation time."""
    key: int
    mean: float

    def _noise(self, index: int) -> float:
        return normal_quantile(uniform(self.key, index))

    def segment(self, time: int) -> tuple[float, int]:
        # Start from two values so far apart that they are independent, and halve the bridge between them.
        index, span = time // self.step, 1 << math.ceil(40 / self.decay).bit_length()
        low = index - index % span
        left, right = self._noise(low), self._noise(low + span)
        while low != index:
            span //= 2
            gap = self.decay * span
            weight = math.exp(-gap) / (1 + math.exp(-2 * gap))
            middle = weight * (left + right) + math.sqrt(math.tanh(gap)) * self._noise(low + span)
            low, left, right = (low + span, middle, right) if index >= low + span else (low, left, middle)
        return self.median * math.exp(self.sigma * left), (index + 1) * self.step
