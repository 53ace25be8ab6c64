"""Piecewise constant functions of the clock, and the work that gets done under them."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedsim_des.core.units import NS

NEVER = 2**62
"""The end of the clock, 146 years on. What would happen then or later does not happen."""
_LOOK_AHEAD = 16


def to_ticks(seconds: ArrayLike) -> np.ndarray:
    """Seconds as clock ticks, no later than `NEVER`."""
    return np.rint(np.minimum(np.asarray(seconds, float), NEVER / NS * 2) * NS).clip(max=NEVER).astype(np.int64)


class Curve:
    """A value at every tick. Work is the sum of the values over ticks."""

    mean: float
    """A typical value, for estimates."""
    peak = math.inf
    """No value is greater."""

    def segment(self, time: int) -> tuple[float, int]:
        """The value at `time`, and a later tick until which it holds."""
        raise NotImplementedError

    def work(self, start: int, end: int) -> float:
        """The work done between two ticks."""
        total = 0.0
        while start < end:
            value, until = self.segment(start)
            total += value * (min(until, end) - start)
            start = until
        return total

    def reach(self, start: int, work: float) -> tuple[int, float]:
        """The tick nearest to the end of `work`, and 0; or, if that is far off, a tick on the way and the work left.

        Stopping short keeps a very long job that is soon cancelled from costing its whole length.
        """
        for _ in range(_LOOK_AHEAD):
            value, until = self.segment(start)
            if work < value * (until - start + 0.5):
                return start + round(work / value), 0
            work -= value * (until - start)
            start = until
            if start >= NEVER:
                return NEVER, 0
        return start, work


class StepCurve(Curve):
    """Values that hold from given ticks, the first of which is 0. The last holds for ever, or until the period ends."""

    def __init__(self, times: np.ndarray, values: np.ndarray, period: int | None = None) -> None:
        lasts = np.append(np.diff(times) > 0, period is None or times[-1] < period)
        times, values = times[lasts], np.asarray(values, float)[lasts]
        changes = np.append(True, np.diff(values) != 0)
        times, values = times[changes], values[changes]
        self.period = period if len(times) > 1 else None
        edges = np.append(times, self.period or NEVER)
        done = np.append(0.0, np.cumsum(values * np.diff(edges)))
        self._edges: list[int] = edges.tolist()
        self._values: list[float] = values.tolist()
        self._done: list[float] = done.tolist()
        self.peak = max(self._values)
        last = -1 if self.period else -2
        self.mean = self._done[last] / self._edges[last] if self._done[last] else self._values[-1]

    def _locate(self, time: int) -> tuple[int, int, int]:
        laps, time = divmod(time, self.period) if self.period else (0, min(time, NEVER - 1))
        return laps, time, bisect_right(self._edges, time) - 1

    def _since_lap(self, time: int) -> tuple[int, float]:
        laps, time, index = self._locate(time)
        return laps, self._done[index] + self._values[index] * (time - self._edges[index])

    def segment(self, time: int) -> tuple[float, int]:
        _, within, index = self._locate(time)
        return self._values[index], time - within + self._edges[index + 1]

    def work(self, start: int, end: int) -> float:
        (first_lap, before), (last_lap, after) = self._since_lap(start), self._since_lap(end)
        return (last_lap - first_lap) * self._done[-1] + after - before

    def reach(self, start: int, work: float) -> tuple[int, float]:
        return self._finish(start, work), 0

    def _finish(self, start: int, work: float) -> int:
        value, until = self.segment(start)
        if work < value * (until - start + 0.5):
            return start + round(work / value)
        laps, goal = self._since_lap(until)
        goal += work - value * (until - start)
        # Without the slack, a rounding error could carry work that ends as an outage begins to the outage's far side.
        slack, per_lap = goal * 1e-14, self._done[-1]
        if goal - slack > per_lap:
            if not self.period or goal / per_lap > NEVER:
                return NEVER
            more = math.ceil((goal - slack) / per_lap) - 1
            laps, goal = laps + more, goal - more * per_lap
        if until >= NEVER:
            return NEVER
        index = bisect_left(self._done, min(max(goal - slack, math.ulp(0)), per_lap)) - 1
        time = self._edges[index] + round((goal - self._done[index]) / self._values[index])
        return max(until, laps * (self.period or 0) + min(time, self._edges[index + 1]))


class _One(Curve):
    """A step curve that stays at 1, without its searches."""

    mean = peak = 1.0

    def segment(self, time: int) -> tuple[float, int]:
        return 1.0, NEVER if time < NEVER else time + 1

    def work(self, start: int, end: int) -> float:
        return float(end) - start


ONE = _One()


@dataclass(slots=True)
class Product(Curve):
    """Two curves, multiplied."""

    first: Curve
    second: Curve

    def segment(self, time: int) -> tuple[float, int]:
        (value, until), (factor, end) = self.first.segment(time), self.second.segment(time)
        return value * factor, min(until, end)


@dataclass(slots=True)
class Shifted(Curve):
    """A curve that is `offset` ticks ahead of the clock."""

    curve: Curve
    offset: int

    def __post_init__(self) -> None:
        self.mean, self.peak = self.curve.mean, self.curve.peak

    def _back(self, time: int) -> int:
        return time - self.offset if time < NEVER else NEVER

    def segment(self, time: int) -> tuple[float, int]:
        value, until = self.curve.segment(time + self.offset)
        return value, self._back(until)

    def work(self, start: int, end: int) -> float:
        return self.curve.work(start + self.offset, end + self.offset)

    def reach(self, start: int, work: float) -> tuple[int, float]:
        time, left = self.curve.reach(start + self.offset, work)
        return self._back(time), left
