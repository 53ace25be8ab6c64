"""Time slices on a Dask cluster that shares no disk with this machine."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle

from fedsim_des.core.errors import InputError
from fedsim_des.engine.arrays import check_device
from fedsim_des.study.executing.shipping import Modules, pack
from fedsim_des.study.executing.time_slice import TimeSlice, work
from fedsim_des.study.executing.workers import Report, Worker, WorkerDiedError
from fedsim_des.study.planning.plan import Plan
from fedsim_des.study.storing.fingerprint import versions
from fedsim_des.study.storing.parts import SliceResult

CONNECT_SECONDS = 10
_ONE_AT_A_TIME = threading.Lock()
"""A time slice seeds torch's global generator and limits BLAS, so two cannot share a worker process."""


@dataclass
class Parcel:
    """The plan with its data and the user's code. Each worker is sent it once and unpacks it once."""

    packed: bytes
    modules: Modules
    versions: dict[str, str]

    @cached_property
    def plan(self) -> Plan:
        if unlike := {name: version for name, version in _releases().items() if version != self.versions.get(name)}:
            ours = {name: self.versions.get(name) for name in unlike}
            raise InputError(f"a worker has {unlike}, and this machine {ours}; install the same versions on both")
        plan = cloudpickle.loads(self.packed)
        if plan.device != "cpu":
            check_device(plan.device)
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed, "modules": Modules(self.modules.sources), "versions": self.versions}


class ClusterWorker(Worker):
    """One place in the cluster's queue. Dask gives a lost worker's time slice to another by itself."""

    def __init__(self, client: Any, parcel: Any) -> None:
        self.client, self.parcel = client, parcel
        self.future: Any = None

    def work(self, time_slice: TimeSlice, report: Report) -> SliceResult:
        from distributed import KilledWorker

        self.future = self.client.submit(_work, self.parcel, cloudpickle.dumps(time_slice), pure=False)
        try:
            return cloudpickle.loads(self.future.result())
        except KilledWorker as error:
            raise WorkerDiedError(str(error)) from None

    def close(self) -> None:
        if self.future is not None:
            self.future.cancel()


@contextmanager
def cluster_workers(address: str, plan: Plan, groups: int) -> Iterator[list[Worker]]:
    try:
        import distributed
    except ImportError:
        raise InputError("--cluster needs Dask: install this package with its `cluster` extra") from None
    portable = plan.portable()
    try:
        packed = Parcel(*pack(portable), _releases())
    except Exception as error:
        raise InputError(f"your code or data cannot be sent to a worker ({error}); run without --cluster") from error
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with _connected(client, address):
        client.wait_for_workers(1)
        # As a task's result rather than scattered data, the scheduler can hand it out again after losing every worker.
        with _large_graph_allowed():
            parcel = client.submit(_keep, packed, pure=False)
        # Room for workers that a batch queue starts later.
        places = max(64, 2 * sum(client.nthreads().values()))
        yield [ClusterWorker(client, parcel) for _ in range(min(groups, places))]


@contextmanager
def _connected(client: Any, address: str) -> Iterator[None]:
    """Close the client afterwards. If its scheduler goes, Dask logs tracebacks and raises one of many errors."""
    from distributed.comm import CommClosedError

    def is_news(record: logging.LogRecord) -> bool:
        return client.status == "running"

    (logger := logging.getLogger("distributed.client")).addFilter(is_news)
    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise ConnectionError(f"lost the Dask scheduler at {address}") from None
    finally:
        client.close()
        logger.removeFilter(is_news)


def _releases() -> dict[str, str]:
    """Without the build, such as torch's `+cpu`: the machine that gives out the work needs no GPU."""
    return {name: version.partition("+")[0] for name, version in versions().items()}


def _large_graph_allowed() -> Any:
    import dask

    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})


def _keep(parcel: Parcel) -> Parcel:
    return parcel


def _work(parcel: Parcel, time_slice: bytes) -> bytes:
    with _ONE_AT_A_TIME, parcel.modules.importable():
        return cloudpickle.dumps(work(parcel.plan, cloudpickle.loads(time_slice)))
