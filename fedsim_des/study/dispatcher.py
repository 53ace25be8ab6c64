"""Shares a study's groups among workers, and commits what they bring back."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from fedsim_des.study.executing.time_slice import TimeSlice, crashed
from fedsim_des.study.executing.workers import Worker, WorkerDiedError
from fedsim_des.study.planning.plan import Case
from fedsim_des.study.storing.folder import FolderWriter, Progress
from fedsim_des.study.storing.parts import SliceResult

FIRST_SLICE = 3.0
LONG_SLICE = 60.0
"""Seconds. Time slices grow from the first to this, so that a long run has few parts and a short one loses little."""
OVERHEAD = 0.02
"""The share of the time that saving and restoring may take; time slices grow further to keep to it."""
SAVED_BYTES_A_SECOND = 2e8
"""A guess, for the first checkpoint; later ones go by the time that the last one took."""
ATTEMPTS = 3


def _next_shift(worked: float, overhead: float) -> float:
    return max(FIRST_SLICE, min(LONG_SLICE, worked / 4), min(10 * LONG_SLICE, overhead / OVERHEAD))


Listener = Callable[[Case, pa.Table], None]
"""Is given each new part of `metrics`."""


def runs_done(folder: FolderWriter, todo: list[Progress]) -> int:
    return sum(len(group.seeds) for group in folder.groups) - sum(len(state.group.seeds) for state in todo)


class Dispatcher:
    def __init__(
        self,
        folder: FolderWriter,
        todo: list[Progress],
        cores: int,
        show: Callable[[float, float], None],
        listeners: Sequence[Listener],
    ) -> None:
        self.folder, self.cores, self.show, self.listeners = folder, cores, show, listeners
        self.queue = deque(todo)
        self.runs_done = float(runs_done(folder, todo))
        self.active: dict[str, float] = {}
        self.resumed = {state.group.id for state in todo if state.parts}
        self.done_before = self.runs_done
        """By earlier commands. A resumed group's share is known from its first report, as the budget may have grown."""
        self.unfinished = len(todo)
        self.failure: BaseException | None = None
        self.changed = threading.Condition()

    def run(self, own: Worker | None, others: list[Worker]) -> None:
        """Work in this thread with `own`, and attend to each of `others` from a thread that mostly sleeps."""
        threads = [threading.Thread(target=self._attend, args=(worker,), daemon=True) for worker in others]
        interval = sys.getswitchinterval()
        # A worker is idle while its thread waits for the interpreter, which it does at every file it writes.
        sys.setswitchinterval(min(interval, 2e-4))
        try:
            for thread in threads:
                thread.start()
            if own:
                self._attend(own)
            with self.changed:
                while self.unfinished and not self.failure:
                    self.changed.wait(0.5)
        except BaseException as error:
            self._fail(error)
        finally:
            sys.setswitchinterval(interval)
            for worker in others:
                worker.close()
            for thread in threads:
                thread.join()
        if self.failure:
            raise self.failure

    def _attend(self, worker: Worker) -> None:
        try:
            worker.prepare()
            while state := self._next():
                self._finish(worker, state)
        except BaseException as error:
            self._fail(error)

    def _next(self) -> Progress | None:
        with self.changed:
            return self.queue.popleft() if self.queue and not self.failure else None

    def _fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()

    def _finish(self, worker: Worker, state: Progress) -> None:
        case, worked = self.folder.plan.cases[state.group.case], 0.0
        seconds = _next_shift(worked, len(state.group.seeds) * case.state_bytes / SAVED_BYTES_A_SECOND)
        while not self.failure:
            # Threads only share out an engine's blocks, so spare cores can go to the last groups at any time.
            done = self._work(
                worker, TimeSlice(state.group, state.snapshot, seconds, max(1, self.cores // self.unfinished))
            )
            began = time.perf_counter()
            self.folder.commit(state, done)
            if self.listeners and "metrics" in done.parts:
                rows = pq.ParquetFile(pa.BufferReader(done.parts["metrics"])).read(use_threads=False)
                with self.changed:
                    for listener in self.listeners:
                        listener(case, rows)
            if done.snapshot is None:
                with self.changed:
                    self.active.pop(state.group.id, None)
                    self.runs_done += len(state.group.seeds)
                    self.unfinished -= 1
                    self.show(self.runs_done + sum(self.active.values()), self.done_before)
                    self.changed.notify_all()
                return
            self._report(state.group.id, done.progress)
            overhead = done.setup_seconds + time.perf_counter() - began
            worked += done.seconds
            seconds = _next_shift(worked, overhead)

    def _work(self, worker: Worker, time_slice: TimeSlice) -> SliceResult:
        for _ in range(ATTEMPTS):
            try:
                return worker.work(time_slice, lambda progress: self._report(time_slice.group.id, progress))
            except WorkerDiedError as error:
                cause = error
                if self.failure:
                    raise
        return crashed(time_slice.group, f"{ATTEMPTS} workers in a row died on these seeds: {cause}")

    def _report(self, group: str, progress: float) -> None:
        if self.failure:
            raise self.failure
        with self.changed:
            self.active[group] = progress
            if group in self.resumed:
                self.resumed.remove(group)
                self.done_before += progress
            self.show(self.runs_done + sum(self.active.values()), self.done_before)
