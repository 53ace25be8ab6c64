"""The part of a changing link's rate that one TCP transfer uses, as curves."""

import math
from bisect import bisect_right
from collections.abc import Iterator

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER, Curve
from fedsim_des.world.tcp import Sender

_STEP_TRIPS = 4
"""A rising ceiling is raised once in so many round trips."""


class Followed(Curve):
    """A link's curve as a sender follows it: a lasting fall sets a ceiling on its rate, which it raises slowly."""

    def __init__(
        self, sender: Sender, curve: Curve, rate: float, rtt: float, start: int, window: float, ceiling: float
    ) -> None:
        self._edges, self._ceilings = [start], [(start, ceiling)]
        self._values: list[float] = []
        self._pieces = self._walk(sender, curve, rate, rtt, start, window, ceiling)

    def _walk(
        self, sender: Sender, curve: Curve, rate: float, rtt: float, time: int, window: float, ceiling: float
    ) -> Iterator[tuple[float, int]]:
        value, until = curve.segment(time)
        path = value * rate * rtt
        filled = time + round(math.log2(path / window) * rtt * NS) if window < path < math.inf else time
        base, probing, memory = ceiling, 0, round(sender.memory(rtt) * NS)
        forgets = filled + round(sender.memory(rtt, starting=ceiling == math.inf) * NS)
        while True:
            if value * rate > ceiling:
                until = min(until, time + math.ceil(_STEP_TRIPS * rtt * NS))
                probing, forgets = probing + until - time, max(until, filled) + memory
                value, ceiling = ceiling / rate, sender.probed(base, probing / NS, rtt)
                self._ceilings.append((until, ceiling))
            elif not value or (settled := sender.settled(value * rate, rtt)) >= ceiling:
                forgets = max(until, filled) + memory  # An outage ends in slow start, and teaches nothing.
            elif forgets < until:
                self._ceilings.append((forgets, settled))
                base, ceiling, probing, forgets = settled, settled, 0, until + memory
            yield value, (time := until)
            value, until = curve.segment(time)

    def segment(self, time: int) -> tuple[float, int]:
        if time >= NEVER:
            return 0.0, time + 1
        while self._edges[-1] <= time:
            value, until = next(self._pieces)
            self._values.append(value)
            self._edges.append(until)
        index = bisect_right(self._edges, time)
        return self._values[index - 1], self._edges[index]

    def ceiling(self, time: int) -> float:
        """The most bytes a second that the sender would try at `time`."""
        self.segment(time)
        return self._ceilings[bisect_right(self._ceilings, (time, math.inf)) - 1][1]


class Ramp(Curve):
    """The share of a lone link's `rate` that one transfer uses: bursts and waits, and then the link's own curve."""

    def __init__(
        self, sender: Sender, curve: Curve, rate: float, rtt: float, start: int, window: float, size: float
    ) -> None:
        self._curve, self._cap = curve, 0.0
        self._edges = [start]
        self._values: list[float] = []
        self._pieces = self._walk(sender, rate, rtt, start, window, size)

    def _walk(
        self, sender: Sender, rate: float, rtt: float, time: int, window: float, size: float
    ) -> Iterator[tuple[float, int]]:
        """Each value and its end, up to the last burst, which goes on under `_cap`."""
        left = size
        while time < NEVER:
            burst = sender.burst(window, size, left, rate * self._curve.segment(time)[0], rtt)
            if burst.size >= left:
                self._cap = burst.cap / rate
                return
            due, work = time + round(min(burst.period * NS, NEVER)), burst.size / rate * NS
            while work > 0 and time < NEVER:
                value, until = self._curve.segment(time)
                value = min(value, burst.cap / rate)
                if (done := value * (until - time)) >= work:
                    until = time + max(1, round(work / value))
                work, time = work - done, until
                yield value, time
            if due > time:
                yield 0.0, (time := due)
            window, left = burst.window, left - burst.size

    def _in_last_burst(self, time: int) -> bool:
        while self._edges[-1] <= time and (piece := next(self._pieces, None)):
            self._values.append(piece[0])
            self._edges.append(piece[1])
        return self._edges[-1] <= time

    def _unhindered(self, time: int) -> bool:
        return self._in_last_burst(time) and self._cap >= self._curve.peak

    def segment(self, time: int) -> tuple[float, int]:
        if self._in_last_burst(time):
            value, until = self._curve.segment(time)
            return min(value, self._cap), until
        index = bisect_right(self._edges, time)
        return self._values[index - 1], self._edges[index]

    def work(self, start: int, end: int) -> float:
        turn = max(start, self._edges[-1]) if self._unhindered(end) else end
        return super().work(start, turn) + self._curve.work(turn, end)

    def reach(self, start: int, work: float) -> tuple[int, float]:
        return self._curve.reach(start, work) if self._unhindered(start) else super().reach(start, work)
