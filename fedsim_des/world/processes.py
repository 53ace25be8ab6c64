"""Stationary random processes that can be read at any time at constant cost, and so have no state to save."""

import heapq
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
MOST_STATES = 32


class Poisson:
    """Poisson processes of one rate, one for each key. The clock is cut into cells of one point on average."""

    def __init__(self, mean_gap: float, salt: int) -> None:
        self._cell, self._salt = max(1, round(mean_gap * NS)), salt

    def _counter(self, cell: int) -> int:
        return (cell * MOST_STATES + self._salt) % 2**64

    def _points(self, key: int, cell: int) -> list[tuple[int, int]]:
        """The ticks and keys of a cell's points, the latest first."""
        key, points = fold(key, self._counter(cell)), []
        for number in range(bisect_right(_POISSON_CDF, uniform(key, 0))):
            point = fold(key, number + 1)
            points.append((cell * self._cell + point % self._cell, point))
        points.sort(reverse=True)
        return points

    def past(self, key: int, time: int) -> Iterator[tuple[int, int, int]]:
        """Each point up to `time`, the latest first: its tick, this process's salt, and a key of its own."""
        for cell in count(time // self._cell, -1):
            for at, point in self._points(key, cell):
                if at <= time:
                    yield at, self._salt, point

    def after(self, key: int, time: int) -> int:
        """The first point after `time`."""
        for cell in range(time // self._cell, NEVER // self._cell + 1):
            for at, _ in reversed(self._points(key, cell)):
                if at > time:
                    return min(at, NEVER)
        return NEVER

    def _many_points(self, keys: np.ndarray, first: int, cells: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """For each point in some cells of many processes: whose it is, and its tick."""
        counters = np.array([self._counter(cell) for cell in range(first, first + cells)], np.uint64)
        keys = fold(keys[:, None], counters).ravel()
        points = np.searchsorted(_POISSON_CDF, uniform(keys, 0), side="right")
        who = np.repeat(np.arange(len(keys)), points)
        number = np.arange(len(who)) - np.repeat(np.cumsum(points) - points, points)
        within = fold(keys[who], number.astype(np.uint64) + 1) % self._cell
        who, later = np.divmod(who, cells)
        return who, max(first * self._cell, -NEVER) + later * min(self._cell, NEVER) + within.astype(np.int64)

    def between(self, keys: np.ndarray, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """For each point after `start` and up to `end`: whose it is, and its tick."""
        who, at = self._many_points(keys, start // self._cell, end // self._cell - start // self._cell + 1)
        inside = (start < at) & (at <= end)
        return who[inside], at[inside]

    def latest(self, keys: np.ndarray, time: int) -> np.ndarray:
        """For each key, its last point up to `time`."""
        latest, cell = np.full(len(keys), -NEVER - 1), time // self._cell
        while (unknown := np.flatnonzero(latest < -NEVER)).size:
            who, at = self._many_points(keys[unknown], cell)
            np.maximum.at(latest, unknown[who[at <= time]], at[at <= time])
            cell -= 1
        return latest

    def soonest(self, keys: np.ndarray, time: int) -> np.ndarray:
        """For each key, its first point after `time`."""
        soonest = np.full(len(keys), NEVER)
        for cell in range(time // self._cell, NEVER // self._cell + 1):
            if not (unknown := np.flatnonzero(soonest == NEVER)).size:
                break
            who, at = self._many_points(keys[unknown], cell)
            np.minimum.at(soonest, unknown[who[at > time]], at[at > time])
        return soonest


class MarkovChain:
    """A continuous-time Markov chain that stays in state i for `dwell[i]` seconds on average.

    Each state is proposed at the points of its own Poisson process, at a rate in proportion to its dwell. Some
    proposals are accepted whatever the state, so the past need only be read back to the last of those. With two
    states, all are.
    """

    def __init__(self, dwell: Sequence[float]) -> None:
        reluctance = [time * math.fsum([*dwell, -time]) for time in dwell]
        self.proposals = [Poisson(min(reluctance) / time, state) for state, time in enumerate(dwell)]
        self._accept = [min(reluctance) / each for each in reluctance]
        self._certain = min(self._accept)
        shares = np.divide(dwell, self._accept)
        self.shares = shares / shares.sum()

    def _state(self, key: int, time: int) -> int:
        pasts = [process.past(key, time) for process in self.proposals]
        if self._certain == 1:
            return max(map(next, pasts))[1]
        doubtful: list[tuple[float, int]] = []
        for _, state, point in heapq.merge(*pasts, reverse=True):
            if (doubt := uniform(point, 0)) < self._certain:
                break
            doubtful.append((doubt, state))
        for doubt, proposed in reversed(doubtful):
            if doubt < self._accept[state]:
                state = proposed
        return state

    def stay(self, key: int, time: int) -> tuple[int, int]:
        """The state at `time`, and a later tick until which it holds: with two states, the tick of the change."""
        state = self._state(key, time)
        return state, min([process.after(key, time) for other, process in enumerate(self.proposals) if other != state])


@dataclass(slots=True)
class ChainCurve(Curve):
    """One path of a Markov chain over `values`."""

    chain: MarkovChain
    values: Sequence[float]
    key: int
    mean: float
    _known: tuple[int, int, int] = (0, 0, 0)
    """The state, start and end of the stretch last looked up. A path that a group shares is asked again and again."""

    def segment(self, time: int) -> tuple[float, int]:
        state, since, until = self._known
        if not since <= time < until:
            state, until = self.chain.stay(self.key, time)
            self._known = state, time, until
        return self.values[state], until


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
