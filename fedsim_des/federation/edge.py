"""An edge server's view of the federation. The round logic and the samplers run on it as they do on the whole."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.units import ticks
from fedsim_des.core.work import Vector
from fedsim_des.federation.combiners import Sum
from fedsim_des.federation.exchange import Assignment, Order
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.interleaving import Wait
from fedsim_des.federation.oracle import Oracle
from fedsim_des.federation.records import Ids, Model, Reply, Selection
from fedsim_des.federation.roster import Roster
from fedsim_des.federation.simulation import Simulation
from fedsim_des.world.world import World

ATTEMPTS = 100
"""A sampler's failed polls in one round of the server, after which its edge sends what it has."""


class NobodyLeft(BaseException):
    """Ends an edge's rounds early. Waiting for one cell's clients to come back would hold up all the others."""


def _refused(cause: str) -> Any:
    def refuse(*args: Any, **options: Any) -> NoReturn:
        raise InputError(cause, ("sampler",))

    return refuse


class Edge(Federation):
    """The federation of one cell: its clients are numbered from 0, and their shares sum to 1.

    `cell` is None for a group without cells, whose rounds the server runs itself. `uncomputed` is shared by all edges.
    """

    def __init__(self, simulation: Simulation, members: range, cell: int | None, uncomputed: deque[Reply]) -> None:
        own = slice(members.start, members.stop)
        self.setting, self.seed, self.cell = simulation.setting, simulation.seed, cell
        self.first_client, self.clients, self.group_starts = members.start, len(members), [0]
        self.share = float(simulation.shares[own].sum())
        """The cell's weight in the objective."""
        self.samples, self.shares = simulation.samples[own], simulation.shares[own] / self.share
        self.updates = 0
        """Its rounds that have used a reply, since it got the server's model."""
        self.used: list[Reply] = []
        self._simulation, self._exchange, self._uncomputed = simulation, simulation.exchange, uncomputed
        self._roster = Roster(_Cell(self._exchange.world, own), self.shares)  # type: ignore[arg-type]
        self.combines_by_sum = isinstance(simulation.seams.combiner, Sum)
        self.oracle = _CellOracle(simulation, own)
        self._closed = self._failed_attempts = 0
        group = simulation.fleet.part_of(members.start).group
        self._aggregation_time = (group.cell or self.setting.server).aggregation_time

    def begin(self, model: Model) -> None:
        """Start from the server's model."""
        state = self._simulation.state
        state.model, self.updates, self.used, self._closed = model, 0, [], 0
        self._failed_attempts = 0
        state.streams.clear()

    async def close_round(self, x: Vector) -> None:
        """Make `x` the edge's model, which takes the cell's `aggregation_time` if the round used a reply."""
        simulation, channels, used = self._simulation, self._exchange.pipeline.state, self.used[self._closed :]
        simulation.state.model = Model(x.astype(self.model.x.dtype, copy=False), simulation.next_buffers(used))
        for reply in used:
            reply.result = None
        self.updates, self._closed = self.updates + bool(used), len(self.used)
        seconds, channels.server_seconds = self._aggregation_time * bool(used) + channels.server_seconds, 0.0
        if seconds:
            await Wait(self._exchange.now + ticks(seconds))

    @property
    def in_flight(self) -> int:
        return int(np.count_nonzero(self._roster.world.busy))

    def rng(self, purpose: str) -> np.random.Generator:
        streams = self._simulation.state.streams
        if purpose not in streams:
            streams[purpose] = stream(self.seed, "edge " + purpose, self.first_client, self._exchange.state.round)
        return streams[purpose]

    def record(self, table: str, **columns: ArrayLike) -> None:
        if "client" in columns:
            columns["client"] = np.add(columns["client"], self.first_client)
        super().record(table, **columns)

    def wait(self, clients: ArrayLike | None = None, until: float | None = None) -> NoReturn:
        raise NobodyLeft

    def count_failed_attempt(self, cause: str) -> None:
        self._failed_attempts += 1
        if self._failed_attempts >= ATTEMPTS:
            raise NobodyLeft

    async def gathered(  # type: ignore[override]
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
        if retry:
            self.gather()
        exchange, offset, todo = self._exchange, self.first_client, deque(selection.distinct())
        sent: list[Reply] = []
        own = (lambda client: work(client - offset)) if callable(work) else work
        order = Order(own, down, up, self.model.buffers, route="server" if self.cell is None else "edge")
        while clients := self._roster.take_available(todo, self.setting.capacity):
            close = None if deadline is None else exchange.now + ticks(deadline)
            strategy = "arbitrary" if sent and selection.strategy == "random" else selection.strategy
            replies = exchange.send([each + offset for each in clients], strategy, order, close if partial else None)
            if not (partial or self.setting.timing_only):  # The steps of partial work are not known ahead.
                self._uncomputed += replies
            replies[0].contact.wanted = first or len(replies)
            await Wait(close, replies=replies, exchange=exchange)
            exchange.give_up(replies, cancel=late == "cancel")
            sent += replies
        sent.sort(key=lambda reply: reply.client)
        return [_Renumbered(reply, reply.client - offset) for reply in sent]  # type: ignore[misc]

    async def use(self, replies: list[Reply], ahead: bool = False) -> None:
        """The first edge to need numbers has those of all edges' jobs computed, so that they come in bulk."""
        real = _real(replies)
        self.used += [reply for reply in real if reply.outcome != "used"]
        await self._simulation.use(real, self._drain())

    def aggregate(
        self, replies: Sequence[Reply], weights: Iterable[float], updates: Iterable[Vector] | None = None
    ) -> Vector:
        return super().aggregate(_real(replies), weights, updates)

    def _drain(self) -> Iterator[Reply]:
        while self._uncomputed:
            if (reply := self._uncomputed.popleft()).outcome == "unfinished":
                yield reply

    gather = send = receive = cancel = rewind = _refused(
        "edge servers share one clock, so their sampler can reach clients only through `await fed.ask` or "
        "`await fed.gathered`, without `retry`"
    )


class _CellOracle(Oracle):
    def __init__(self, simulation: Simulation, own: slice) -> None:
        self._samples = simulation.samples[own]

    group = mean = train_loss = rehearsal = _refused(
        "an edge server is not told its clients' true times or losses, so its sampler cannot ask `fed.oracle`"
    )


class _Cell:
    """What a roster asks of the world, for one cell."""

    def __init__(self, world: World, own: slice) -> None:
        self._world, self._first = world, own.start
        self.busy = world.busy[own]
        self.always_online = world.always_online or not world.fleet.part_of(own.start).group.availability

    @property
    def now(self) -> int:
        return self._world.now

    def online(self, clients: Ids | None = None) -> NDArray[np.bool_]:
        return self._world.online(self._first + (np.arange(len(self.busy)) if clients is None else clients))


@dataclass(slots=True, eq=False)
class _Renumbered:
    """A reply whose `client` is the number within its cell."""

    reply: Reply
    client: int

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "reply"), name)


def _real(replies: Sequence[Any]) -> list[Reply]:
    return [each.reply for each in replies]
