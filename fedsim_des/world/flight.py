"""A job on its way through its six stages: latency, download, overhead, compute, latency, upload."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER, Curve
from fedsim_des.world.job import Fate, Job
from fedsim_des.world.link import BYTE, MICROBYTE, SharedLink
from fedsim_des.world.stages import COMPUTE, DOWNLOAD, STAGES, UPLOAD, quotient
from fedsim_des.world.tree import Branch

Links = Sequence[SharedLink | Branch | None]
"""For each stage, the shared links that it crosses."""
NO_WINDOWS = (0,) * STAGES


class Flight:
    """All that the world knows of a job.

    A stage that shares no link depends on no other job, so its end is worked out ahead, by integrating over its
    curve. Nothing of that reaches the job's record before its time.
    """

    fraction = 1.0
    steps: int | None = None
    """What partial work cuts it to."""
    power: Sequence[float] | None = None
    idle_power = 0.0
    """What its client would draw without it."""
    price: Sequence[float] | None = None

    def __init__(self, job: Job, work: list[float], links: Links, curves: Sequence[Curve | None]) -> None:
        # What every event reads has no default in the class, which would make it slower to look up.
        self.job, self.links, self.curves = job, links, curves
        self.work = work
        """The ticks that each stage takes where its curve is 1."""
        self.marks = [job.start]
        """The start, and the end of each stage as far as that is known."""
        self.windowed: Sequence[float] = NO_WINDOWS
        """The rate of each stage that waits for a transport's windows, and 0 for the others."""
        self.death = NEVER
        """When its client fails or goes offline."""
        self.stages, self.doomed = STAGES, False
        """Whether it dies when it has done `fraction` of the last of its `stages`."""
        self.left: int | None = None
        """What remained of its transfer when it was last off the shared link."""
        self.held_back = self.waits_until = 0
        """How much of that is not on the link yet, and the tick at which the transfer comes back to it."""
        self.paused: tuple[int, float] | None = None
        """How far ahead a long stage has been worked out, and the work left then."""

    def plan(self, steady: bool = False) -> None:
        """Extend the marks up to a shared link or a pause. `steady` promises no curve and no such link."""
        marks, time = self.marks, self.marks[-1]
        if steady and not self.doomed and self.job.finish_by is None and sum(self.work) < NEVER:
            self._plan_steady()
            return
        for stage in range(len(marks) - 1, self.stages):
            if time >= NEVER:
                return
            if stage == COMPUTE and self.job.finish_by is not None and not self.paused:
                self._cut_steps(time, self.job.finish_by)
            if self.windowed[stage]:
                if not (self.links[stage] or self.paused) and (end := self._direct(stage, time)) is not None:
                    marks.append(time := end)
                    continue
            elif not (self.links[stage] or self.curves[stage] or (self.doomed and stage == self.stages - 1)):
                marks.append(time := time + round(ticks if (ticks := self.work[stage]) < NEVER else NEVER))
                continue
            if self.shares(stage):
                return
            part = self._part(stage)
            time, left = self._reach(stage, *(self.paused or (time, part and part * self.work[stage])))
            self.paused = (time, left) if left else None
            if left:
                return
            marks.append(time)

    def _plan_steady(self) -> None:
        latency, down, overhead, compute, _, up = map(round, self.work)
        asked = self.marks[0] + latency
        ready = asked + down + overhead
        sending = ready + compute + latency
        self.marks += asked, asked + down, ready, ready + compute, sending, sending + up

    def _direct(self, stage: int, start: int) -> int | None:
        """The end of a `windowed` stage on a lone link, if a closed form gives it."""
        return None

    def _curve(self, stage: int) -> Curve | None:
        """What a stage's work is integrated over."""
        return self.curves[stage]

    def snapshot(self) -> list[Any]:
        # What a transfer has left is too large an integer for most formats.
        return [list(self.marks), str(self.unsent() or 0), str(self.held_back), self.waits_until]

    def restore(self, state: list[Any]) -> None:
        """Take over from a saved flight of the same job."""
        marks, left, held_back, self.waits_until = state
        while not self.job.fate and len(self.marks) < len(marks):
            if not self.paused:
                self.marks.append(marks[len(self.marks)])
            self.plan()
        self.left, self.held_back = int(left) or None, int(held_back)

    def shares(self, stage: int) -> bool:
        """Whether a stage has bytes to move over a shared link."""
        size = self.job.size_down if stage == DOWNLOAD else self.job.size_up
        moves = self.amount(stage) > 0 if self.doomed or size < 1 else True
        return moves and self.links[stage] is not None and self.work[stage] < math.inf

    def amount(self, stage: int) -> int:
        """What a transfer moves, in the shared link's units."""
        size = self.job.size_down if stage == DOWNLOAD else self.job.size_up
        return round((size * self._part(stage) if self.doomed else size) * 10**6) * MICROBYTE

    def begin(self, stage: int) -> float:
        """The bytes a second that the client's own link allows a transfer as it begins."""
        return self.rate(stage, self.marks[stage])[0]

    def send(self, stage: int, now: int, share: float = math.inf) -> None:
        """Put a transfer, or its next part, on the shared link. `share` is what that has for a first part."""
        link, (cap, until) = self.links[stage], self.rate(stage, now)
        assert link
        self.left = self.left or self.amount(stage)
        if until < NEVER:
            until = self._lasts(link, now, until)
        link.send(self.job.id, self.left, cap, now, min(until, self.death))

    @staticmethod
    def _lasts(link: SharedLink | Branch, now: int, until: int) -> int:
        """Behind a link that is down for good, following the client's own would keep a stalled run going."""
        return NEVER if link.at(now) == (0, NEVER) else until

    def sent(self, left: int, now: int) -> None:
        """Note what remains of that part, now that it is off the link."""
        self.left = left or None
        if not left:
            self.marks.append(now)
            self.plan()

    def rate(self, stage: int, time: int) -> tuple[float, int]:
        """The bytes a second that the client's own link allows at `time`, and until when."""
        if not self.work[stage]:
            return math.inf, NEVER
        value, until = curve.segment(time) if (curve := self.curves[stage]) else (1, NEVER)
        return self._size(stage) * NS / self.work[stage] * value, until

    def nominal(self, stage: int, time: int, start: int) -> float:
        """The ticks that a stage takes from `start` with its links to itself, were the rate at `time` to last."""
        ticks, curve, link = self.work[stage], self.curves[stage], self.links[stage]
        if curve and ticks:
            value = curve.segment(time)[0]
            ticks = ticks / value if value else math.inf
        return max(ticks, quotient(self._size(stage), link.at(time)[0]) * NS) if link else ticks

    def _size(self, stage: int) -> float:
        return self.job.size_down if stage == DOWNLOAD else self.job.size_up

    def _part(self, stage: int) -> float:
        return self.fraction if stage == self.stages - 1 else 1.0

    def _reach(self, stage: int, start: int, work: float) -> tuple[int, float]:
        curve = self._curve(stage)
        if curve and 0 < work < math.inf:
            return curve.reach(start, work)
        return start + round(min(work, NEVER)), 0

    def _cut_steps(self, start: int, finish_by: int) -> None:
        """Before each step, the client asks if it could still deliver in time, were its present rates to last."""
        steps, work = self.job.steps, self.work[COMPUTE]
        if steps <= 1 or not work:
            return

        latency = round(min(self.work[UPLOAD - 1], NEVER))

        def spare(time: int, computing: float) -> int:
            """The ticks for computing from `time`, given the upload that would follow so many."""
            upload = self.nominal(UPLOAD, time, time + round(min(computing, NEVER)) + latency)
            return finish_by - time - latency - round(min(upload, NEVER))

        def late(time: int, computing: float) -> bool:
            return round(min(computing, NEVER)) > spare(time, computing)

        if self.curves[COMPUTE] or self.curves[UPLOAD] or ((link := self.links[UPLOAD]) and link.varies):
            done, time = 1, start
            while done < steps:
                left = work / steps
                while left and time < finish_by:
                    time, left = self._reach(COMPUTE, time, left)
                if time >= finish_by or late(time, self.nominal(COMPUTE, time, time) / steps):
                    break
                done += 1
        else:
            done = min(steps, max(1, math.floor((spare(start, 0) + 0.49) / work * steps)))
            if self.windowed[UPLOAD] and late(start, work * (done / steps)):  # Its window shrinks while it computes.
                done = 1 + bisect_left(range(2, done), True, key=lambda count: late(start, work * (count / steps)))
        self.steps, self.work[COMPUTE] = done, work * (done / steps)

    def unsent(self, remembered: bool = False) -> int | None:
        """What remains of the transfer in hand on a shared link, or did when the link was told to remember.

        None if it has not begun.
        """
        stage = len(self.marks) - 1
        link = self.links[stage] if stage < self.stages else None
        left = (link.left_then if remembered else link.left)(self.job.id) if link else None
        return self.left if left is None else left + self.held_back

    def _moved(self, stage: int, time: int, unsent: int | None) -> float:
        marks, size = self.marks, self._size(stage)
        if stage >= min(len(marks), self.stages) or time < marks[stage]:
            return 0.0
        if stage + 1 < len(marks) and marks[stage + 1] <= time:
            return size * self._part(stage)
        if self.links[stage] and self.shares(stage):
            if unsent is None:  # It has yet to begin, or waits for a timeout after its last byte.
                return size * self._part(stage) if time > marks[stage] else 0.0
            return (self.amount(stage) - unsent) / BYTE
        curve = self._curve(stage)
        done = curve.work(marks[stage], time) if curve else time - marks[stage]
        return size * min(done / self.work[stage], 1)

    def _reached(self, mark: int, time: int) -> int | None:
        """A mark that the job has truly passed by `time`."""
        passed = mark < len(self.marks) and self.marks[mark] <= time and not (self.doomed and mark == self.stages)
        return self.marks[mark] if passed else None

    def usage(self, time: int, unsent: int | None) -> tuple[float, float, float]:
        """Its bytes, its joules beyond idling, and its money, up to `time`.

        For a past time, `unsent` is what `unsent` gave then.
        """
        job = self.job
        if job.end is not None and job.end <= time:
            joules = (job.energy or 0.0) - self.idle_power * (job.end - job.start) / NS
            return job.bytes_down + job.bytes_up, joules, job.money or 0.0
        moved = self._moved(DOWNLOAD, time, unsent) + self._moved(UPLOAD, time, unsent)
        return moved, self._energy(time) - self.idle_power * (time - job.start) / NS, self._money(time, moved)

    def _energy(self, time: int) -> float:
        if not self.power:
            return 0.0
        marks, (down, compute, up) = self.marks, self.power
        loaded = min(marks[DOWNLOAD + 1], time) if len(marks) > DOWNLOAD + 1 else time
        computed = min(marks[COMPUTE + 1], time) if len(marks) > COMPUTE + 1 else time
        return (down * (loaded - marks[0]) + compute * (computed - loaded) + up * (time - computed)) / NS

    def _money(self, time: int, moved: float) -> float:
        return self.price[0] * moved + self.price[1] * (time - self.job.start) / NS if self.price else 0.0

    def close(self, fate: Fate, time: int, has_power: bool, has_price: bool) -> None:
        """Write the job's record."""
        job = self.job
        job.fate, job.end = fate, time
        if fate == "arrived":
            job.download_end, job.compute_end = self.marks[DOWNLOAD + 1], self.marks[COMPUTE + 1]
            job.bytes_down, job.bytes_up = job.size_down, job.size_up
        else:
            job.download_end, job.compute_end = self._reached(DOWNLOAD + 1, time), self._reached(COMPUTE + 1, time)
            unsent = self.unsent()
            job.bytes_down, job.bytes_up = self._moved(DOWNLOAD, time, unsent), self._moved(UPLOAD, time, unsent)
        if self.steps is not None and job.compute_end is not None:
            job.steps, job.samples = self.steps, job.samples * self.steps // job.steps
        if has_power:
            job.energy = self._energy(time)
        if has_price:
            job.money = self._money(time, job.bytes_down + job.bytes_up)
