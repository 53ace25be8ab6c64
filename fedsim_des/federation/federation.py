"""What an algorithm or a sampler can see and do: select, send, receive, combine."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Vector
from fedsim_des.federation.combiners import Sum
from fedsim_des.federation.exchange import Assignment, Order
from fedsim_des.federation.oracle import Oracle
from fedsim_des.federation.records import SEALED, Ids, Model, Reply, Selection, Strategy
from fedsim_des.federation.secure_round import Contact, SecureRound
from fedsim_des.federation.simulation import Simulation

Part = TypeVar("Part")


class Federation:
    """One run's server. Times are simulated seconds, and it shows only what a real server could know by now."""

    first_client = 0
    """The number in the fleet of its client 0. It differs only for an edge server."""

    def __init__(self, simulation: Simulation) -> None:
        self.setting, self.seed, self.clients = simulation.setting, simulation.seed, simulation.setting.clients
        self.samples = simulation.samples
        """Each client's training rows."""
        self.shares = simulation.shares
        """Each client's weight in the objective."""
        self.group_starts = [part.first for part in simulation.fleet.parts]
        """The first client of each group of the fleet. A server knows that as it knows a client's model of device."""
        self.combines_by_sum = isinstance(simulation.seams.combiner, Sum)
        """If so, a combination can be kept up to date by adding the changes of its terms."""
        self.oracle = Oracle(simulation)
        self._parts: dict[Any, Any] = {}
        self._simulation, self._exchange, self._roster = simulation, simulation.exchange, simulation.exchange.roster

    @property
    def model(self) -> Model:
        """The model after the last round."""
        return self._simulation.model

    @property
    def now(self) -> float:
        return self._exchange.now / NS

    @property
    def round(self) -> int:
        """The updates behind the current model, which schedules follow: all so far, unless `rewind` undid some."""
        return self._exchange.state.round - self._simulation.state.rewound

    @property
    def in_flight(self) -> int:
        """Jobs sent and not yet received."""
        state = self._exchange.state
        return len(state.flight) + len(state.inbox)

    @property
    def news_waiting(self) -> bool:
        """Whether a job that ended at this very instant is still to be received. Decisions come after those."""
        return self._exchange.news_waiting

    def part(self, kind: Callable[[Simulation], Part]) -> Part:
        """The run's one instance of a further part of the server, such as its edges. It is made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind(self._simulation)
        return self._parts[kind]

    def rng(self, purpose: str) -> np.random.Generator:
        """This round's generator for a purpose. Every method on this seed gets the same one."""
        return self._simulation.rng(purpose)

    def record(self, table: str, **columns: ArrayLike) -> None:
        """Add rows to a table of the method's own. Each column is a scalar or an array; round and time are added."""
        self._simulation.record(table, columns)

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
        return self._roster.always_online and not self.in_flight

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
        whom = None if clients is None else np.asarray(clients, dtype=np.int64)
        self._exchange.wait(whom, None if until is None else ticks(until))

    def send(
        self, selection: Selection, work: Assignment, *, down: float | None = None, up: float | None = None
    ) -> list[Reply]:
        """Start jobs on available clients without waiting for them, in as few contacts as capacity allows.

        `down` and `up` are each job's traffic in model-sized vectors; by default, what the work itself needs.
        """
        if self._simulation.seams.secure:
            raise InputError("`secure_aggregation` needs a cohort that is waited for: use `fed.ask` or `fed.gather`")
        clients, capacity = selection.distinct(), self.setting.capacity
        if not self._roster.all_available(clients):
            raise ValueError("a job was sent to a client that is busy, offline or empty: choose from fed.available()")
        self._roster.awaited[selection.clients] = True
        order, replies = Order(work, down, up, self.model.buffers), []
        for first in range(0, len(clients), capacity):
            replies += self._exchange.send(clients[first : first + capacity], selection.strategy, order)
        return replies

    def receive(self, or_online: bool = False, until: float | None = None) -> Reply | None:
        """Wait for the next job to end; see its `arrived`.

        None if the time `until` comes first or, with `or_online`, if someone comes online first.
        """
        inbox = self._exchange.state.inbox
        while not inbox:
            if or_online or not self._exchange.state.flight:
                self.wait(until=until)
                break
            if not self._exchange.advance(None if until is None else ticks(until)):
                break
        if not inbox:
            return None
        self._roster.awaited[inbox[0].client] = False
        return self._exchange.take()

    def cancel(self, client: int) -> Reply:
        """Give up a job that has not been received, and free its client. What it has spent stays spent."""
        return self._exchange.cancel(client)

    async def use(self, replies: list[Reply], ahead: bool = False) -> None:
        """Mark arrived replies as used in this round, and compute their numbers.

        `ahead` also computes the jobs in flight, unseen, so that replies that come one by one are still batched.
        """
        await self._simulation.use(replies, self._exchange.state.flight.values() if ahead else ())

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
        jobs = await self.gathered(selection, work, down=down, up=up, retry=retry)
        replies = [reply for reply in jobs if reply.usable]
        await self.use(replies)
        return replies

    async def gathered(self, selection: Selection, work: Assignment, **policy: Any) -> list[Reply]:
        """`gather`, for code that may also run on an edge server, where the other edges go on meanwhile."""
        return self.gather(selection, work, **policy)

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
        order = Order(work, down, up, self.model.buffers)
        sent: list[Reply] = []

        def contact(clients: list[int], strategy: Strategy, order: Order) -> list[Reply]:
            close = None if deadline is None else self._exchange.now + ticks(deadline)
            replies = self._exchange.send(clients, strategy, order, close if partial else None)
            self._exchange.collect(replies, close, first or len(replies), cancel=late == "cancel")
            return replies

        secure = self._simulation.seams.secure
        if secure and retry:
            secure.check_everyone_answers(self.setting, len(todo))
            retry = False
        while todo:
            most = secure.contact_size(len(todo), self.setting.capacity) if secure else self.setting.capacity
            clients = self._roster.take_available(todo, most)
            if not clients and not retry:
                break
            if not clients:
                self.wait(list(todo))
                continue
            if secure:
                replies = self._securely(clients, strategy, order, deadline, contact)
            else:
                replies = contact(clients, strategy, order)
            sent += replies
            if retry:
                todo += [reply.client for reply in replies if not reply.usable]
            # Whoever is left is a set that the server names, however it was first drawn.
            strategy = "delegate" if strategy == "delegate" else "arbitrary"
        return sorted(sent, key=lambda reply: reply.client)

    def aggregate(
        self, replies: Sequence[Reply], weights: Iterable[float], updates: Iterable[Vector] | None = None
    ) -> Vector:
        """The weighted sum of the replies' updates, or what the method's `combine` makes of them.

        `updates` stands in for each `reply.update`. The weights go to the jobs table.
        """
        weights = list(map(float, weights))
        effective: Iterable[float] = weights
        if not self._simulation.sums:
            updates = (reply.update for reply in replies) if updates is None else updates
            total, effective = self._simulation.combine(updates, weights, "update")
        elif updates is None:
            total = self._simulation.sealed_sum(replies, weights)
        else:
            raise InputError(SEALED)
        for reply, weight, real in zip(replies, weights, effective, strict=True):
            reply.weight, reply.effective_weight = weight, real
        return total

    def combine(self, vectors: Iterable[Vector], weights: Sequence[float], name: str) -> Vector:
        """`aggregate` for any other quantity that comes from clients. A combiner keeps a state for each `name`."""
        return self._simulation.combine(vectors, weights, name).vector

    def charge_sample(self, rate: float) -> None:
        """For the round policy: every available client has just been drawn, in secret, with this chance."""
        mechanism = self._simulation.mechanism
        assert mechanism
        mechanism.open_sample(rate, self.available() if mechanism.tracked > 1 else np.zeros(1, np.int64))

    def mix_buffers(self, share: float) -> None:
        """Let this round move the model's buffers only this share of the way to those of its replies."""
        self._simulation.state.buffer_mixing = share

    def discard(self, reply: Reply) -> None:
        """Take back the use of a reply whose numbers the method rejects. It counts as waste."""
        reply.outcome = "late"

    def count_failed_attempt(self, cause: str) -> None:
        """Note an attempt that brought no reply. Too many in one round end the run as `stalled`, for this cause."""
        self._exchange.count_failed_attempt(cause)

    def rewind(self, model: Model, round: int) -> None:
        """Go back to a model that was `round` updates old. The clock, the ledger and the tables' rounds run on."""
        self._simulation.rewind(model, round)

    def _securely(
        self, clients: list[int], strategy: Strategy, order: Order, deadline: float | None, contact: Contact
    ) -> list[Reply]:
        secure, sums = self._simulation.seams.secure, self._simulation.sums
        assert secure and sums  # noqa: PT018
        protocol = SecureRound(secure, self._exchange, clients, deadline, self.rng("neighbours"))
        while len(clients) < protocol.needed and len(self.available()) < protocol.needed:
            self.wait()  # The round is lost at once, and so would be the next.
        replies = protocol.run(strategy, order, contact)
        summed = Counter(reply.contact.id for reply in replies if reply.usable)
        sums.unmasked.update(summed)
        self.record("secure_sums", clients=len(clients), left=protocol.present.sum(), summed=summed.total())
        return replies
