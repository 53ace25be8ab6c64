"""Jobs whose transfers follow the rules of `tcp`, and what their connections remember."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER, ONE, Curve
from fedsim_des.world.flight import Flight
from fedsim_des.world.job import Fate, Job
from fedsim_des.world.link import BYTE, SharedLink
from fedsim_des.world.stages import DOWNLOAD, UPLOAD
from fedsim_des.world.tcp import INITIAL_WINDOW, QUEUE, Sender

_UNUSED = (INITIAL_WINDOW, 0, INITIAL_WINDOW, 0)


class Connections(dict[int, tuple[float, int, float, int]]):
    """For each client that has used its kept connection: the window and the tick of last use, down and then up."""

    def snapshot(self) -> list[np.ndarray]:
        return [np.array(column) for column in (list(self), *zip(*self.values(), strict=True))]

    def restore(self, columns: list[np.ndarray]) -> None:
        clients, *states = (column.tolist() for column in columns)
        self.update(zip(clients, zip(*states, strict=True), strict=True))


class TcpFlight(Flight):
    """A flight that waits for its windows. `rates` has each link's bytes a second, or 0 where TCP does not apply."""

    _ramps: dict[int, "Ramp"] | None = None
    _burst: tuple[float, float, int] | None = None
    """On a shared link: the next window, the cap of the burst in hand, and the earliest start of the next."""
    _queue: float | None = None
    """Once a queue has ended its slow start: the delay that its last burst met there."""

    def __init__(
        self,
        job: Job,
        work: list[float],
        links: Sequence[SharedLink | None],
        curves: Sequence[Curve | None],
        sender: Sender,
        rates: list[float],
        connections: Connections,
    ) -> None:
        self.job, self.work, self.links, self.curves, self.marks = job, work, links, curves, [job.start]
        self._sender, self._connections, self._rtt = sender, connections, 2 * work[0] / NS
        self._before = before = connections.get(job.client, _UNUSED)
        self._down_window, self._up_window = before[0], before[2]
        self.windowed = rates
        if sender.loss or sender.handshakes or sender.bbr:
            efficiency = sender.efficiency(self._rtt)
            for stage, size in ((DOWNLOAD, job.size_down), (UPLOAD, job.size_up)):
                if rates[stage]:
                    if sender.loss or sender.handshakes:
                        work[stage - 1] += sender.wait(size, self._path_rate(stage, job.start)[0], self._rtt) * NS
                    work[stage] /= efficiency
                    rates[stage] *= efficiency
        if not self._rtt:
            self.windowed = Flight.windowed

    def _plan_steady(self) -> None:
        job, sender, rtt = self.job, self._sender, self._rtt
        request, down, overhead, compute, reply, up = self.work
        down_window, down_used, up_window, up_used = self._before
        asked = job.start + round(request)
        if rate := self.windowed[DOWNLOAD]:
            window = sender.restart(down_window, (asked - down_used) / NS, rtt)
            seconds, self._down_window = sender.transfer(window, job.size_down, rate, rtt)
            down = seconds * NS
        loaded = asked + round(down)
        ready = loaded + round(overhead)
        computed = ready + round(compute)
        sending = computed + round(reply)
        if rate := self.windowed[UPLOAD]:
            window = sender.restart(up_window, (sending - up_used) / NS, rtt)
            seconds, self._up_window = sender.transfer(window, job.size_up, rate, rtt)
            up = seconds * NS
        self.marks += asked, loaded, ready, computed, sending, sending + round(up)

    def _window(self, stage: int, start: int) -> float:
        """The window of a transfer that begins at `start`."""
        window, used = self._before[:2] if stage == DOWNLOAD else self._before[2:]
        return self._sender.restart(window, (start - used) / NS, self._rtt)

    def _leave(self, stage: int, window: float) -> None:
        if stage == DOWNLOAD:
            self._down_window = window
        else:
            self._up_window = window

    def _path_rate(self, stage: int, time: int) -> tuple[float, int]:
        """The bytes a second that a transfer would have alone at `time`, and until when."""
        value, until = (self.curves[stage] or ONE).segment(time)
        rate, link = value and self.windowed[stage] * value, self.links[stage]
        return min(rate, link.capacity) if link else rate, until

    def _direct(self, stage: int, start: int) -> int | None:
        rate, until = self._path_rate(stage, start)
        window, size = self._window(stage, start), self._size(stage)
        seconds, window = self._sender.transfer(window, size, rate or math.inf, self._rtt)
        self._leave(stage, window)
        end = start + round(min(seconds * NS, NEVER))
        return end if rate and end <= until and self._part(stage) == 1 else None

    def _curve(self, stage: int) -> Curve | None:
        if not self.windowed[stage] or self.links[stage]:
            return self.curves[stage]
        ramps = self._ramps = self._ramps or {}
        if stage not in ramps:
            start, curve = self.marks[stage], self.curves[stage] or ONE
            window = self._window(stage, start)
            ramps[stage] = Ramp(self._sender, curve, self.windowed[stage], self._rtt, start, window, self._size(stage))
        return ramps[stage]

    def nominal(self, stage: int, time: int, start: int) -> float:
        if not (self.windowed[stage] and (rate := self._path_rate(stage, time)[0])):
            return super().nominal(stage, time, start)
        return self._sender.transfer(self._window(stage, start), self._size(stage), rate, self._rtt)[0] * NS

    def offer(self, stage: int, now: int, jobs: int) -> tuple[int, float, int]:
        left, cap, until = Flight.offer(self, stage, now, jobs)
        link = self.links[stage]
        if not (link and self.windowed[stage]):
            return left, cap, until
        if self._burst is None and cap * jobs <= link.capacity and (end := self._direct(stage, now)):
            # Nobody is in its way, so one even flow that ends when its bursts would can stand in for them.
            self._burst = 0, left * NS / BYTE / max(1, end - now), 0
        elif self._burst is None or left <= self.held_back:
            self._next_burst(stage, left, min(cap, link.capacity), link.share, now)
        assert self._burst
        return left - self.held_back, min(cap, self._burst[1]), until

    def _next_burst(self, stage: int, left: int, rate: float, share: float, now: int) -> None:
        first, size = self._window(stage, self.marks[stage]), left / BYTE
        burst = self._sender.burst(self._burst[0] if self._burst else first, size, rate, self._rtt, share, self._queue)
        self.held_back = 0 if burst.size >= size else max(0, left - round(burst.size * 1e6) * BYTE // 10**6)
        self._burst = burst.window, burst.cap, now + round(burst.period * NS) if burst.period else 0
        after = self._sender.grown(first, self._size(stage), burst.path)
        self._leave(stage, after if self._queue is None else min(after, burst.window))

    def sent(self, stage: int, left: int, now: int) -> None:
        super().sent(stage, left, now)
        if not self.left:
            self._burst = self._queue = None
        elif not left and self._burst and (link := self.links[stage]):
            (window, cap, due), queue = self._burst, min(link.queue / NS, QUEUE)
            if self._queue is not None:
                self._queue = queue
            elif due:
                # The acknowledgements come late by as long as the burst has queued behind other transfers.
                due += round(queue * NS)
                self.waits_until = min(due, NEVER) if due > now else 0
                last = self._before[0 if stage == DOWNLOAD else 2]
                if threshold := self._sender.early_exit(window / 2, queue, self._rtt, last):
                    self._burst, self._queue = (threshold, cap, due), queue

    def snapshot(self) -> list[Any]:
        return [self._burst, self._queue, self._down_window, self._up_window, *super().snapshot()]

    def restore(self, state: list[Any]) -> None:
        super().restore(state[4:])
        self._burst, self._queue, self._down_window, self._up_window = state[:4]

    def close(self, fate: Fate, time: int, has_power: bool, has_price: bool) -> None:
        Flight.close(self, fate, time, has_power, has_price)
        job = self.job
        if fate == "dropped" or not self._sender.kept:
            self._connections.pop(job.client, None)
        elif fate == "arrived" and job.size_down and job.size_up:
            self._connections[job.client] = self._down_window, self.marks[DOWNLOAD + 1], self._up_window, time
        else:
            down = self._used(DOWNLOAD, self._down_window, job.bytes_down, time) or self._before[:2]
            up = self._used(UPLOAD, self._up_window, job.bytes_up, time) or self._before[2:]
            self._connections[job.client] = *down, *up

    def _used(self, stage: int, window: float, moved: float, time: int) -> tuple[float, int] | None:
        """A direction's state after a transfer that may have been cut short; None if it moved nothing."""
        if not moved:
            return None
        return min(window, self._window(stage, self.marks[stage]) + moved), self._reached(stage + 1, time) or time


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
        self, sender: Sender, rate: float, rtt: float, time: int, window: float, left: float
    ) -> Iterator[tuple[float, int]]:
        """Each value and its end, up to the last burst, which goes on under `_cap`."""
        while time < NEVER:
            burst = sender.burst(window, left, rate * self._curve.segment(time)[0], rtt)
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
