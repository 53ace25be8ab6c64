"""What an algorithm or a sampler can see and do: select, send, receive."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim_des.core.streams import stream
from fedsim_des.core.tables import COLUMNS
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Descend, Gradient, Result, Vector
from fedsim_des.engine.task import Task
from fedsim_des.federation.exchange import Assignment, Exchange
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import Ids, Reply, RunEnded, Selection, Strategy
from fedsim_des.federation.requests import Compute
from fedsim_des.federation.roster import Roster
from fedsim_des.federation.setting import Setting
from fedsim_des.problems.instance import Instance
from fedsim_des.world.fleet import Fleet
from fedsim_des.world.world import World

UNKNOWN_ROWS = 10**9
"""A client's sample count when there is no data, so that every minibatch is whole."""


@dataclass(frozen=True)
class Model:
    """The server's model. In a timing-only run `x` has length zero, so the same arithmetic costs nothing."""

    x: Vector
    buffers: NDArray[np.float64] | None = None


class Federation:
    """One run's server. Times are simulated seconds, and it shows only what a real server could know by now."""

    def __init__(
        self, setting: Setting, fleet: Fleet, instance: Instance | None, model: Model, seed: int, rows: Rows
    ) -> None:
        self.setting, self.seed, self.clients = setting, seed, setting.clients
        self.model = model
        """The model after the last round."""
        self.samples: Ids = instance.samples if instance else np.full(self.clients, UNKNOWN_ROWS)
        """Each client's training rows."""
        self.shares: NDArray[np.float64] = instance.shares if instance else np.full(self.clients, 1 / self.clients)
        """Each client's weight in the objective."""
        self.oracle = fleet
        """The true delays. A method may read them only under an option that says so."""
        self.instance = instance
        self.exchange = Exchange(setting, World(fleet, setting.server, seed, setting.payload), seed, rows)
        self._world = self.exchange.world
        self._roster = Roster(self._world, self.shares)
        self._streams: dict[str, np.random.Generator] = {}

    @property
    def now(self) -> float:
        return self._world.now / NS

    @property
    def round(self) -> int:
        """The updates behind the current model, which schedules follow: all so far, unless `rewind` undid some."""
        return self.exchange.books.round - self.exchange.books.rewound

    @property
    def in_flight(self) -> int:
        """Jobs sent and not yet received."""
        return len(self.exchange.books.flight) + len(self.exchange.books.inbox)

    @property
    def news_waiting(self) -> bool:
        """Whether a job that ended at this very instant is still to be received. Decisions come after those."""
        inbox = self.exchange.books.inbox
        return bool(inbox) and inbox[-1].heard == self._world.now

    def rng(self, purpose: str) -> np.random.Generator:
        """This round's generator for a purpose. Every method on this seed gets the same one."""
        if purpose not in self._streams:
            self._streams[purpose] = stream(self.seed, "server " + purpose, self.exchange.books.round)
        return self._streams[purpose]

    def record(self, table: str, **columns: ArrayLike) -> None:
        """Add rows to a table of the method's own. Each column is a scalar or an array; round and time are added."""
        if not (table.isascii() and table.isidentifier()) or table.lower() in (*COLUMNS, *_FOLDERS):
            raise ValueError(f"'{table}' cannot name a table: use letters, digits and _, and not a built-in name")
        block = {"seed": self.seed, "round": self.exchange.books.round, "time": self.now}
        self.exchange.rows.extra[table].append(block | {name: np.array(value) for name, value in columns.items()})

    def available(self) -> Ids:
        """The clients that hold data and are online, and have no job that runs or has yet to be received."""
        return self._roster.available()

    def is_available(self, clients: ArrayLike | None = None) -> NDArray[np.bool_]:
        """Whether each of these clients, or each of all, is available."""
        return self._roster.is_available(None if clients is None else np.asarray(clients, dtype=np.int64))

    def any_available(self) -> bool:
        return self._roster.any_available(self.in_flight)

    @property
    def all_available(self) -> bool:
        """A quick test that every client with data is available. False only means that some may not be."""
        return self._world.always_online and not self.in_flight

    def everyone(self) -> Selection:
        """All clients that hold data, available or not."""
        return Selection(self._roster.members, np.broadcast_to(1.0, len(self._roster.members)))

    def random(self, count: int, replacement: bool = False) -> Selection:
        """A uniform draw from the available clients: all of them if they are too few, after a wait if none."""
        while not len(clients := self._roster.draw(self.rng("sampling"), count, replacement)):
            self.wait()
        return Selection(clients, strategy="random")

    def delegate(self, client: int) -> Selection:
        return Selection(np.array([client]), strategy="delegate")

    def wait(self, clients: ArrayLike | None = None, until: float | None = None) -> None:
        """Let time pass until a job ends, one of `clients` (by default, anyone) comes online, or the time `until`."""
        online = self._roster.next_online(None if clients is None else np.asarray(clients, dtype=np.int64))
        if online is None and not self.exchange.books.flight and until is None:
            cause = (
                "it has yet to receive the replies that have come"
                if self.in_flight
                else "no other client will come online"
            )
            raise RunEnded("stalled", f"the method finds nobody to contact, and {cause}")
        self.exchange.advance(online if until is None else min(ticks(until), online or ticks(until)))

    def send(
        self, selection: Selection, work: Assignment, *, down: float | None = None, up: float | None = None
    ) -> list[Reply]:
        """Start jobs on available clients without waiting for them, in as few contacts as capacity allows.

        `down` and `up` are each job's traffic in model-sized vectors; by default, what the work itself needs.
        """
        clients, capacity = selection.distinct(), self.setting.capacity
        if not self._roster.is_available(selection.clients).all():
            raise ValueError("a job was sent to a client that is busy, offline or empty: choose from fed.available()")
        self._roster.awaited[selection.clients] = True
        return [
            reply
            for first in range(0, len(clients), capacity)
            for reply in self._contact(clients[first : first + capacity], selection.strategy, work, down, up, None)
        ]

    def receive(self, or_online: bool = False, until: float | None = None) -> Reply | None:
        """Wait for the next job to end; see its `arrived`.

        None if the time `until` comes first or, with `or_online`, if someone comes online first.
        """
        inbox = self.exchange.books.inbox
        while not inbox:
            if or_online or not self.exchange.books.flight:
                self.wait(until=until)
                break
            if not self.exchange.advance(None if until is None else ticks(until)):
                break
        if not inbox:
            return None
        self._roster.awaited[inbox[0].client] = False
        return self.exchange.take()

    def cancel(self, client: int) -> None:
        """Give up a job that has not been received, and free its client. What it has spent stays spent."""
        self.exchange.cancel(client)
        self._roster.awaited[client] = False

    async def use(self, replies: list[Reply], ahead: bool = False) -> None:
        """Mark arrived replies as used in this round, and compute their numbers.

        `ahead` also computes the jobs in flight, unseen, so that replies that come one by one are still batched.
        """
        for reply in replies:
            if reply.job.fate != "arrived" or reply.staleness is None:
                raise ValueError("only a reply that has arrived and been received can be used")
            reply.outcome = "used"
        todo = [reply for reply in replies if reply.result is None]
        if self.setting.timing_only:
            nothing = self.model.x
            for reply in todo:
                count = len(reply.work.points) if isinstance(reply.work, Gradient) else 1
                reply.result = Result(nothing, (nothing,) * count)
        elif todo:
            if ahead:
                todo += [reply for reply in self.exchange.books.flight.values() if reply.result is None]
            for reply, result in zip(todo, await Compute([self._task(reply) for reply in todo]), strict=True):
                reply.result = result

    async def ask(
        self,
        selection: Selection,
        work: Assignment,
        *,
        down: float | None = None,
        up: float | None = None,
        retry: bool = False,
    ) -> list[Reply]:
        """Send work, wait for all of it, and return the replies that arrived, with their numbers, in client order.

        With `retry`, wait for clients that are offline and contact lost ones again, charged, until all have replied.
        """
        replies = [reply for reply in self.gather(selection, work, down=down, up=up, retry=retry) if reply.arrived]
        await self.use(replies)
        return replies

    def gather(
        self,
        selection: Selection,
        work: Assignment,
        *,
        down: float | None = None,
        up: float | None = None,
        retry: bool = False,
        deadline: float | None = None,
        first: int | None = None,
        late: Literal["cancel", "finish"] = "cancel",
        partial: bool = False,
    ) -> list[Reply]:
        """The waiting of `ask`, with no numbers yet: every job sent, in client order.

        Each contact closes on its slowest job, after `deadline` seconds, or on its `first` so many arrivals. A job
        that missed the close has the outcome `late` or `dropped`; one that made it is `usable`.
        """
        todo, strategy = deque(selection.distinct()), selection.strategy
        sent: list[Reply] = []
        while todo:
            clients = self._next_contact(todo)
            if not clients and not retry:
                break
            if not clients:
                self.wait(list(todo))
                continue
            close = None if deadline is None else self._world.now + ticks(deadline)
            replies = self._contact(clients, strategy, work, down, up, close if partial else None)
            self._collect(replies, close, first or len(replies), cancel=late == "cancel")
            sent += replies
            if retry:
                todo += [reply.client for reply in replies if not reply.usable]
            # Whoever is left is a set that the server names, however it was first drawn.
            strategy = "delegate" if strategy == "delegate" else "arbitrary"
        return sorted(sent, key=lambda reply: reply.client)

    def close_round(self, x: Vector) -> None:
        """Make `x` the server's model. The study calls this after each step."""
        used = [reply for reply in self.exchange.books.settled if reply.outcome == "used"]
        if used and self.setting.server.aggregation_time:
            self.exchange.sleep(self._world.now + ticks(self.setting.server.aggregation_time))
        buffers = self.model.buffers
        # Running statistics are averaged convexly, outside any importance weight or server optimiser.
        if buffers is not None and (trained := [reply for reply in used if reply.numbers.buffers is not None]):
            shares = self.shares[[reply.client for reply in trained]]
            buffers = np.average([reply.numbers.buffers for reply in trained], axis=0, weights=shares)
        self.model = Model(x, buffers)
        self.exchange.close_round()
        self._streams.clear()

    def rewind(self, model: Model, round: int) -> None:
        """Go back to a model that was `round` updates old. The clock, the ledger and the tables' rounds run on."""
        self.model, self.exchange.books.rewound = model, self.exchange.books.round - round

    def snapshot(self) -> tuple[Any, ...]:
        """All that `restore` needs. It is only valid between rounds."""
        return self.model, self.exchange.books, self._world.snapshot(), self._streams

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.model, self.exchange.books, world, self._streams = snapshot
        self._world.restore(world)
        books = self.exchange.books
        awaited = [*books.inbox, *(reply for reply in books.flight.values() if reply.heard is None)]
        self._roster.awaited[[reply.client for reply in awaited]] = True

    def _next_contact(self, todo: deque[int]) -> list[int]:
        """Take as many available clients off the queue as one contact can reach."""
        clients: list[int] = []
        skipped: list[int] = []
        capacity = self.setting.capacity
        while todo and len(clients) < capacity:
            # The longer the search has been, the further it looks ahead at once.
            ahead = np.fromiter(islice(todo, capacity + len(skipped)), np.int64)
            for free in self._roster.is_available(ahead).tolist():
                if len(clients) < capacity:
                    (clients if free else skipped).append(todo.popleft())
        todo += skipped
        return clients

    def _contact(
        self,
        clients: list[int],
        strategy: Strategy,
        work: Assignment,
        down: float | None,
        up: float | None,
        finish_by: int | None,
    ) -> list[Reply]:
        rows = self.samples[clients].tolist()
        return self.exchange.send(clients, rows, strategy, work, down, up, finish_by, self.model.buffers)

    def _collect(self, replies: list[Reply], close: int | None, wanted: int, cancel: bool) -> None:
        exchange, contact = self.exchange, replies[0].contact
        inbox = exchange.books.inbox
        others: list[Reply] = []
        try:
            while wanted > 0 and contact.waiting and exchange.advance(close):
                while inbox:
                    if inbox[0].contact is not contact:
                        others.append(inbox.popleft())
                    elif (reply := exchange.take()).outcome == "unfinished":
                        wanted -= 1
                        if wanted < 0:
                            reply.outcome = "late"
        finally:  # The run may end meanwhile, and its tables still need these jobs.
            inbox += others
        if contact.waiting:
            for reply in replies:
                if reply.heard is None:
                    reply.outcome = "late"
                    exchange.abandon(reply, cancel)

    def _task(self, reply: Reply) -> Task:
        assert self.instance is not None
        work, job = reply.work, reply.job
        if job.finish_by is not None and isinstance(work, Descend):
            other_calls = work.passes(self.samples[job.client])[0] - work.steps
            work = replace(work, steps=max(0, int(job.steps - other_calls)))
        return Task(self.instance, self.seed, job.client, job.number, work, reply.buffers)


_FOLDERS = ("models", "checkpoints", "trials", "tuning", "export")
