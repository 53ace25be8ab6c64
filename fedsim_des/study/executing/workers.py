"""Where time slices are done: in this process, or in worker processes on this machine."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from fedsim_des.study.executing.time_slice import TimeSlice, warm_up, work
from fedsim_des.study.planning.plan import Plan
from fedsim_des.study.storing.parts import SliceResult

Report = Callable[[float], None]


class WorkerDiedError(RuntimeError):
    """The worker ended before its time slice did. The time slice can be given out again."""


class Worker:
    """This process itself."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def prepare(self) -> None:
        """Return once it can take a time slice without delay, so that a short study never waits for a slow start."""

    def work(self, time_slice: TimeSlice, report: Report) -> SliceResult:
        return work(self.plan, time_slice, report)

    def close(self) -> None:
        """Stop at once, also in the middle of one."""


class ProcessWorker(Worker):
    """A child process, which is sent the plan once and replaced if it dies."""

    def __init__(self, packed_plan: bytes) -> None:
        self.packed_plan = packed_plan
        self.executor: Any = None
        self.closed = False
        self.lock = threading.Lock()

    def prepare(self) -> None:
        with suppress(WorkerDiedError):
            self._call(warm_up)

    def work(self, time_slice: TimeSlice, report: Report) -> SliceResult:
        return self._call(work, time_slice)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._stop()

    def _call(self, function: Callable, *arguments: object) -> SliceResult:
        from joblib.externals import loky

        try:
            with self.lock:
                if self.closed:
                    raise WorkerDiedError("the study is over")
                if fresh := self.executor is None:
                    self.executor = loky.ProcessPoolExecutor(1, initializer=_follow, initargs=(os.getpid(),))
                future = self.executor.submit(_serve, self.packed_plan if fresh else None, function, *arguments)
            return future.result()
        except (loky.process_executor.TerminatedWorkerError, loky.process_executor.ShutdownExecutorError) as error:
            with self.lock:
                self._stop()
            raise WorkerDiedError(str(error)) from None

    def _stop(self) -> None:
        if self.executor is not None:
            self.executor.shutdown(wait=True, kill_workers=True)
            self.executor = None


_plans: list[Plan] = []


def _serve(packed_plan: bytes | None, function: Callable, *arguments: object) -> object:
    if packed_plan is not None:
        _plans[:] = [cloudpickle.loads(packed_plan)]
    return function(_plans[0], *arguments)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it, even if it is killed outright."""
    from joblib.externals.loky import process_executor

    # loky would replace a worker that grows by 300 MB, so one with a data set would read it anew for each time slice.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
