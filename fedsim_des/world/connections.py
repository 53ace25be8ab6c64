"""Jobs whose transfers follow the rules of `tcp`, and what their connections remember."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER, ONE, Curve
from fedsim_des.world.flight import NO_WINDOWS, Flight, Links
from fedsim_des.world.job import Fate, Job
from fedsim_des.world.link import BYTE, MICROBYTE
from fedsim_des.world.ramps import Followed, Ramp
from fedsim_des.world.stages import DOWNLOAD, UPLOAD
from fedsim_des.world.tcp import INITIAL_WINDOW, LONG_TRIP, QUEUE, SHORT_TRANSFER, Sender

_SOON = 8
"""A window that would fill its share of a crowded link within three doublings is not followed burst by burst."""
_UNUSED = (INITIAL_WINDOW, 0, INITIAL_WINDOW, 0, inf, inf)


class Connections(dict[int, tuple[float, int, float, int, float, float]]):
    """For each kept connection in use: the window and the tick of last use, down and then up, and the two ceilings.

    A client's is kept under its id, and an edge server's under the complement of its cell.
    """

    def snapshot(self) -> list[np.ndarray]:
        return [np.array(column) for column in (list(self), *zip(*self.values(), strict=True))]

    def restore(self, columns: list[np.ndarray]) -> None:
        clients, *states = (column.tolist() for column in columns)
        self.update(zip(clients, zip(*states, strict=True), strict=True))


class TcpFlight(Flight):
    """A flight that waits for its windows. `rates` has each link's bytes a second, or 0 where TCP does not apply."""

    _ramps: dict[int, Ramp] | None = None
    _follows = False
    """Whether a link's rate changes."""

    def __init__(
        self,
        job: Job,
        work: list[float],
        links: Links,
        curves: Sequence[Curve | None],
        sender: Sender,
        rates: list[float],
        connections: Connections,
    ) -> None:
        Flight.__init__(self, job, work, links, curves)
        self._lag = 0
        """The ticks that slow start costs a transfer which takes its share at once. They follow its last byte."""
        self._burst: tuple[float, float, int] | None = None
        """On a shared link: the next window, the cap of the burst in hand, and the earliest start of the next."""
        self._queue: float | None = None
        """Once a queue has ended its slow start: the delay that its last burst met there."""
        if sender.loss and sender.kept:
            sender = replace(sender, earlier=job.number)
        key = self._key = ~job.client if job.route == "backhaul" else job.client
        self._sender, self._connections = sender, connections
        self._rtt = rtt = 2 * (work[0] or work[UPLOAD - 1]) / NS
        self._before = before = connections.get(key, _UNUSED)
        self._down_window, self._up_window = before[0], before[2]
        self.windowed = rates
        # Most jobs have nothing to add here, and every job comes here.
        short = job.size_down < SHORT_TRANSFER or job.size_up < SHORT_TRANSFER
        if short or rtt > LONG_TRIP or sender.loss or sender.handshakes or sender.bbr:
            for stage, size, window in ((DOWNLOAD, job.size_down, before[0]), (UPLOAD, job.size_up, before[2])):
                if rate := rates[stage]:
                    if curves[stage] or ((link := links[stage]) and (link.varies or link.capacity < rate)):
                        rate = self._path_rate(stage, job.start)[0]
                    work[stage - 1] += sender.wait(size, rate, rtt) * NS
                    if sender.bbr:
                        work[stage - 1] += sender.repair(window, size, rate, rtt) * NS
        if sender.loss or sender.bbr:
            efficiency = sender.efficiency(rtt)
            for stage in (DOWNLOAD, UPLOAD):
                if rates[stage]:
                    work[stage] /= efficiency
                    rates[stage] *= efficiency
        if not rtt:
            self.windowed = NO_WINDOWS

    def _plan_steady(self) -> None:
        job, sender, rtt = self.job, self._sender, self._rtt
        request, down, overhead, compute, reply, up = self.work
        down_window, down_used, up_window, up_used, _, _ = self._before
        asked = job.start + round(request)
        if rate := self.windowed[DOWNLOAD]:
            window = sender.restart(down_window, (asked - down_used) / NS, rtt, job.size_down, job.number)
            seconds, self._down_window = sender.transfer(window, job.size_down, rate, rtt)
            down = seconds * NS
        loaded = asked + round(down)
        ready = loaded + round(overhead)
        computed = ready + round(compute)
        sending = computed + round(reply)
        if rate := self.windowed[UPLOAD]:
            window = sender.restart(up_window, (sending - up_used) / NS, rtt, job.size_up, job.number)
            seconds, self._up_window = sender.transfer(window, job.size_up, rate, rtt)
            up = seconds * NS
        self.marks += asked, loaded, ready, computed, sending, sending + round(up)

    def _window(self, stage: int, start: int) -> float:
        """The window of a transfer that begins at `start`."""
        job, before = self.job, self._before
        if stage == DOWNLOAD:
            return self._sender.restart(before[0], (start - before[1]) / NS, self._rtt, job.size_down, job.number)
        return self._sender.restart(before[2], (start - before[3]) / NS, self._rtt, job.size_up, job.number)

    def _leave(self, stage: int, window: float) -> None:
        if stage == DOWNLOAD:
            self._down_window = window
        else:
            self._up_window = window

    def _path_rate(self, stage: int, time: int) -> tuple[float, int]:
        """The bytes a second that a transfer would have alone at `time`, and until when."""
        value, until = curve.segment(time) if (curve := self.curves[stage]) else (1, NEVER)
        rate, link = value and self.windowed[stage] * value, self.links[stage]
        if link and link.varies:
            capacity, change = link.at(time)
            return min(rate, capacity), min(until, change)
        return min(rate, link.capacity) if link else rate, until

    def _follow(self, stage: int) -> None:
        """From the start of a transfer on, its curve is the link's as the sender follows it."""
        if (curve := self.curves[stage]) and not isinstance(curve, Followed):
            start, ceiling = self.marks[stage], self._before[4 if stage == DOWNLOAD else 5]
            curves = self.curves = list(self.curves)
            self._follows = True
            window = self._window(stage, start)
            curves[stage] = Followed(self._sender, curve, self.windowed[stage], self._rtt, start, window, ceiling)

    def _direct(self, stage: int, start: int) -> int | None:
        rate, until, link = self.windowed[stage], NEVER, self.links[stage]
        if self.curves[stage] or (link and (link.varies or link.capacity < rate)):
            self._follow(stage)
            rate, until = self._path_rate(stage, start)
        window, size = self._window(stage, start), self.job.size_down if stage == DOWNLOAD else self.job.size_up
        seconds, window = self._sender.transfer(window, size, rate or inf, self._rtt)
        self._leave(stage, window)
        ticks = seconds * NS
        end = start + round(ticks if ticks < NEVER else NEVER)
        return end if rate and end <= until and (not self.doomed or self._part(stage) == 1) else None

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

    def begin(self, stage: int) -> float:
        if not self.curves[stage]:
            return self.windowed[stage]
        self._follow(stage)
        return Flight.begin(self, stage)

    def send(self, stage: int, now: int, share: float = inf) -> None:
        link, rate, until = self.links[stage], self.windowed[stage], NEVER
        if not (link and rate):
            return Flight.send(self, stage, now)
        if self.curves[stage]:
            self._follow(stage)
            rate, until = self.rate(stage, now)
            until = self._lasts(link, now, until)
        left = self.left = self.left or self.amount(stage)
        burst = self._burst or self._as_one(stage, now, left, rate, share)
        if not burst or left <= self.held_back:
            burst = self._next_burst(stage, left, rate if rate < link.capacity else link.capacity, link.share, now)
        self._burst, self.waits_until, cap = burst, 0, burst[1] if burst[1] < rate else rate
        link.send(self.job.id, left - self.held_back, cap, now, until if until < self.death else self.death)

    def _as_one(self, stage: int, now: int, left: int, rate: float, share: float) -> tuple[float, float, int] | None:
        """One flow that can stand in for a transfer's bursts, if there is one."""
        if rate <= share:
            # Nobody is in its way, so it is an even flow that ends when its bursts would.
            end = self._direct(stage, now)
            return (0, left * NS / BYTE / (end - now or 1), 0) if end else None
        sender, size, window = self._sender, self._size(stage), self._window(stage, now)
        rtt = self._rtt
        largest, full = sender.largest(size, rtt) if sender.loss else sender.buffer, share * (rtt + QUEUE)
        if not share or window * _SOON < full or largest < full:
            return None
        seconds, window = sender.transfer(window, size, share, rtt)
        self._leave(stage, window)
        self._lag = round((seconds - size / share) * NS)
        cap = inf if sender.bbr else sender.squeezed(size, share, rtt)
        return 0, cap if cap * rtt < largest else largest / rtt, 0

    def _next_burst(self, stage: int, left: int, rate: float, share: float, now: int) -> tuple[float, float, int]:
        sender, size, rest = self._sender, self._size(stage), left / BYTE
        window = self._burst[0] if self._burst else self._window(stage, now)
        part, cap, period, after, path = sender.burst(window, size, rest, rate, self._rtt, share, self._queue)
        self.held_back = 0 if part >= rest else max(0, left - round(part * 1e6) * MICROBYTE)
        grown = sender.grown(self._window(stage, self.marks[stage]) if self._burst else window, size, path)
        self._leave(stage, grown if self._queue is None else min(grown, after))
        return after, cap, now + round(period * NS) if period else 0

    def sent(self, left: int, now: int) -> None:
        stage, sender = len(self.marks) - 1, self._sender
        if not (self._burst and (link := self.links[stage])):
            return Flight.sent(self, left, now)
        rate = self.rate(stage, now)[0] if self.curves[stage] else self.windowed[stage]
        self.left = left + self.held_back or None
        if not self.left:
            self._burst = self._queue = None
            now, self._lag = now + self._lag, 0
            if (share := link.share) < rate and (capacity := link.capacity) > share:
                # Among few flows, its own later packets mostly get through and reveal a loss.
                timeout = sender.timeout(self._size(stage), share, self._rtt, capacity / share)
                now += round(NS * timeout * (1 - share / capacity))
            self.marks.append(now if now < NEVER else NEVER)
            self.plan()
        elif not left:
            (window, cap, due), queue = self._burst, min(link.queue / NS, QUEUE)
            if self._queue is not None:
                self._queue = queue
            elif due:
                # The acknowledgements come late by as long as the burst has queued behind other transfers.
                due += round(queue * NS)
                self.waits_until = min(due, NEVER) if due > now else 0
                # Bursts that leave together delay each other, though none outlasts the others.
                met = max(queue, window / 2 * (1 / link.share - 1 / rate)) if link.share < rate else queue
                last = self._before[0 if stage == DOWNLOAD else 2]
                if threshold := sender.early_exit(window / 2, met, self._rtt, last):
                    self._burst, self._queue = (threshold, cap, due), queue

    def snapshot(self) -> list[Any]:
        return [self._burst, self._queue, self._lag, self._down_window, self._up_window, *super().snapshot()]

    def restore(self, state: list[Any]) -> None:
        super().restore(state[5:])
        for stage in range(min(len(self.marks), self.stages)):
            if self.windowed[stage]:
                self._follow(stage)
        self._burst, self._queue, self._lag, self._down_window, self._up_window = state[:5]

    def close(self, fate: Fate, time: int, has_power: bool, has_price: bool) -> None:
        Flight.close(self, fate, time, has_power, has_price)
        job = self.job
        if fate == "dropped" or not self._sender.kept:
            self._connections.pop(self._key, None)
        elif fate == "arrived" and job.size_down and job.size_up and not self._follows:
            loaded = self.marks[DOWNLOAD + 1]
            self._connections[self._key] = self._down_window, loaded, self._up_window, time, inf, inf
        else:
            down = self._used(DOWNLOAD, self._down_window, job.bytes_down, time) or self._before[:2]
            up = self._used(UPLOAD, self._up_window, job.bytes_up, time) or self._before[2:4]
            self._connections[self._key] = *down, *up, self._ceiling(DOWNLOAD, time), self._ceiling(UPLOAD, time)

    def _ceiling(self, stage: int, time: int) -> float:
        if isinstance(curve := self.curves[stage], Followed) and time > self.marks[stage]:
            return curve.ceiling(self._reached(stage + 1, time) or time)
        return self._before[4 if stage == DOWNLOAD else 5]

    def _used(self, stage: int, window: float, moved: float, time: int) -> tuple[float, int] | None:
        """A direction's state after a transfer that may have been cut short; None if it moved nothing."""
        if not moved:
            return None
        return min(window, self._window(stage, self.marks[stage]) + moved), self._reached(stage + 1, time) or time
