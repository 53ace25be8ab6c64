"""Logging a real deployment's training jobs, in the form that `calibrate` reads.

A client cannot see when its reply arrives. So the mod `time_jobs` adds what the client knows to the reply, and the
server writes one log with each job's whole time. No clocks need to agree.
"""

import csv
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message
from flwr.common import FitIns, FitRes
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from fedsim_des.flower.counting import counting
from fedsim_des.flower.messages import category, effort, reported, settings, size

COLUMNS = ("client", "round", "steps", "samples", "bytes_down", "bytes_up", "compute_s", "total_s", "start_s")
POLL = 0.1
"""Seconds between two looks for replies, which is how exact `total_s` is."""
simulated = False
"""Whether the app runs on a simulated fleet, where all this does nothing, so that it can stay in the app."""
_MARK = "fedsim."


def time_jobs(message: Message, context: Context, call_next: Callable[[Message, Context], Message]) -> Message:
    """A mod for a `ClientApp`. Put it first, so that it covers the other mods."""
    if simulated or category(message) != "train":
        return call_next(message, context)
    down, config = size(message), settings(message, context.run_config)
    began = time.perf_counter()
    with counting() as count:
        reply = call_next(message, context)
    seconds = time.perf_counter() - began
    if reply.has_content():
        row = effort("train", config, reported(reply), count)._asdict()
        row |= {"client": context.node_config.get("partition-id"), "compute_s": seconds}
        row |= {"bytes_down": down, "bytes_up": size(reply)}
        # Of a legacy reply only its own records travel.
        record: Any = reply.content.setdefault(
            "fitres.metrics" if "fitres.metrics" in reply.content else _MARK, ConfigRecord()
        )
        record.update({_MARK + key: value for key, value in row.items() if value is not None})
    return reply


class _Log:
    def __init__(self, path: str | PathLike) -> None:
        self.path, self.lock, self.began = Path(path), threading.Lock(), time.perf_counter()
        self.names: dict[Any, Any] = {}
        """Each node's partition, once a reply has told it."""
        with self.path.open("x", newline="") as file:  # It must not replace an earlier run's.
            csv.writer(file).writerow(COLUMNS)

    def add(self, node: Any, round: int, sent: float, marks: Mapping[str, Any] | None) -> None:
        """A job that has just ended. One with no `marks` never came back."""
        row = {"client": self.names.get(node, node), "round": round, "start_s": sent - self.began}
        if marks is not None:
            row |= {key.removeprefix(_MARK): value for key, value in marks.items()}
            row["total_s"] = time.perf_counter() - sent
            self.names[node] = row["client"]
        with self.lock, self.path.open("a", newline="") as file:
            csv.DictWriter(file, COLUMNS).writerow(row)


def logged_grid(grid: Grid, path: str | PathLike) -> Grid:
    """The same grid, which logs the training jobs that go through it."""
    return grid if simulated else cast(Grid, _LoggedGrid(grid, path))


def logged_clients(path: str | PathLike) -> SimpleClientManager:
    """The same for a legacy `Strategy`: give this to the server as its `client_manager`."""
    return SimpleClientManager() if simulated else _LoggedClients(path)


class _LoggedGrid:
    def __init__(self, grid: Grid, path: str | PathLike) -> None:
        self._grid, self._log, self._round = grid, _Log(path), 0
        self._sent: dict[str, tuple[int, int, float]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch, began = list(messages), time.perf_counter()
        ids = list(self._grid.push_messages(batch))
        training = [message.metadata for message in batch if category(message) == "train"]
        self._round += bool(training)
        self._sent |= {each.message_id: (each.dst_node_id, self._round, began) for each in training}
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = list(self._grid.pull_messages(message_ids))
        for reply in replies:
            marks = reply.content.pop(_MARK, ConfigRecord()) if reply.has_content() else None
            self._enter(reply.metadata.reply_to_message_id, marks)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        waiting, replies = set(self.push_messages(messages)), list[Message]()
        until = time.perf_counter() + (math.inf if timeout is None else timeout)
        while waiting and time.perf_counter() < until:
            time.sleep(POLL)
            replies += (came := self.pull_messages(waiting))
            waiting -= {reply.metadata.reply_to_message_id for reply in came}
        for id in waiting:
            self._enter(id, None)
        return replies

    def _enter(self, id: str, marks: Any) -> None:
        if id in self._sent:
            self._log.add(*self._sent.pop(id), marks)


class _LoggedClients(SimpleClientManager):
    def __init__(self, path: str | PathLike) -> None:
        super().__init__()
        self._log = _Log(path)

    def register(self, client: ClientProxy) -> bool:
        fit = client.fit

        def logged(ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
            sent, marks = time.perf_counter(), None
            try:
                result = fit(ins, timeout, group_id)
                marks = {key: result.metrics.pop(key) for key in list(result.metrics) if key.startswith(_MARK)}
                return result
            finally:
                self._log.add(client.cid, group_id or 0, sent, marks)

        vars(client)["fit"] = logged
        return super().register(client)
