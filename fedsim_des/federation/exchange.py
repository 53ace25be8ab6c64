"""Sending jobs and waiting for them, within the run's budgets. No numbers are computed here."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Buffers, Declared, Loss, Work
from fedsim_des.federation.budget import ROUNDING, Tariff, Totals
from fedsim_des.federation.ledger import Ledger, Rows
from fedsim_des.federation.pipeline import Pipeline, Traffic
from fedsim_des.federation.records import Ids, Reply, RunEnded, Strategy, Visit
from fedsim_des.federation.roster import Roster
from fedsim_des.federation.setting import Setting
from fedsim_des.world.job import Job, Route
from fedsim_des.world.world import World

Assignment = Work | Callable[[int], Work]
"""The same work for every client, or a function from a client to its work."""


class Order(NamedTuple):
    """What a contact's clients are to do."""

    work: Assignment
    down: float | None
    up: float | None
    """Each job's traffic in model-sized vectors; None is what the work itself needs."""
    buffers: Buffers
    extra: Traffic | None = None
    """What secure aggregation adds to each job."""
    protocol: bool = False
    route: Route = "server"


FEW_IN_FLIGHT = 8
PATIENCE = 10_000
"""Failed attempts in one round, or rounds in one instant, after which a run counts as stalled."""
STUCK = "the jobs in flight can never finish: a link or a device stays at rate zero"


@dataclass
class ExchangeState:
    """All that an exchange must remember between rounds."""

    ledger: Ledger
    round: int = 0
    flight: dict[int, Reply] = field(default_factory=dict)
    """Jobs whose end the server has not learnt, by id."""
    inbox: deque[Reply] = field(default_factory=deque)
    """Jobs that have ended and that the algorithm has yet to receive."""
    settled: list[Reply] = field(default_factory=list)
    """Jobs of this round whose outcome is decided."""
    visits: list[Visit] = field(default_factory=list)
    """The edge servers that have this round's model."""
    carried: deque[Job] = field(default_factory=deque)
    """Their transfers that have just ended."""
    failed_attempts: int = 0
    idle_rounds: int = 0
    last_spent: float = 0.0


class Exchange:
    def __init__(
        self,
        setting: Setting,
        world: World,
        pipeline: Pipeline,
        samples: Ids,
        shares: NDArray[np.float64],
        seed: int,
        rows: Rows,
    ) -> None:
        self.setting, self.world, self.pipeline, self.samples, self.rows = setting, world, pipeline, samples, rows
        self.roster = Roster(world, shares)
        self.state = ExchangeState(Ledger(seed))
        self.budgets = setting.stop.budgets()
        if pipeline.is_private:
            self.state.ledger.epsilon = 0.0
        else:
            self.budgets.pop("epsilon", None)
        self._tariff = Tariff(setting.costs, seed)
        self._horizon = None if setting.stop.time is None else ticks(setting.stop.time)
        self._metered = not self.budgets.keys().isdisjoint({"energy", "money", "bytes"})
        self._rows_unknown = not setting.has_data and any(part.group.times_samples for part in world.fleet.parts)

    @property
    def now(self) -> int:
        return self.world.now

    @property
    def news_waiting(self) -> bool:
        inbox = self.state.inbox
        return bool(inbox) and inbox[-1].heard == self.world.now

    def send(self, clients: list[int], strategy: Strategy, order: Order, finish_by: int | None = None) -> list[Reply]:
        """Make one contact with available clients."""
        state, now, (work, down, up, buffers, extra, protocol, route) = self.state, self.world.now, order
        self.check_may_send()
        works = [work(client) for client in clients] if callable(work) else [work] * len(clients)
        rows = list(map(self.samples.item, clients))
        passes = [each.passes(held) for each, held in zip(works, rows, strict=True)]
        if self._rows_unknown:
            self._check_sizes_known(clients, works, rows)
        first = state.ledger.jobs
        contact = state.ledger.open(
            self._tariff, self.setting.stop.cost, strategy, state.round + 1, now, [steps for steps, _ in passes]
        )
        jobs, replies, last, alike = [], [], None, not self.pipeline.has_channels
        for id, client, each, (steps, samples) in zip(count(first), clients, works, passes):
            if not (alike and each is last):
                size_down, size_up, seconds, download = self.pipeline.traffic(
                    client, each, buffers, down, up, state.round
                )
                if extra:
                    size_down, size_up = size_down + extra.bytes_down, size_up + extra.bytes_up
                    seconds += extra.seconds
                last, forward = each, each.forward if type(each) is Declared else type(each) is Loss
            job = Job(id, client, steps, samples, size_down, size_up, finish_by, forward, seconds, protocol, route)
            jobs.append(job)
            replies.append(Reply(client, each, job, contact, buffers, download))
        state.flight.update(enumerate(replies, first))
        self.world.start(jobs)
        return replies

    def check_may_send(self) -> None:
        if self._metered or (self._horizon is not None and self.world.now >= self._horizon):
            self.check_budgets(self.totals(), ignore="cost")

    def carry(self, visit: Visit, down: float, up: float) -> Job:
        """Start a transfer between the server and an edge. It is no contact, and has no price."""
        assert visit.cell is not None
        ledger = self.state.ledger
        job = Job(ledger.jobs, visit.cell, 0, 0, down, up, route="backhaul", number=2 * self.state.round + bool(up))
        ledger.jobs += 1
        visit.transfers.append(job)
        self.world.start([job])
        return job

    def end_visit(self, visit: Visit) -> None:
        """Stop waiting for an edge."""
        visit.end = self.world.now
        if visit.transfers and visit.transfers[-1].fate is None:
            self.world.cancel(visit.transfers[-1])

    def collect(self, replies: list[Reply], close: int | None, wanted: int, cancel: bool) -> None:
        """Wait for one contact's jobs, until the tick `close` or until `wanted` have arrived. The rest are late."""
        contact, inbox = replies[0].contact, self.state.inbox
        others: list[Reply] = []
        contact.wanted = wanted
        try:
            while contact.wanted > 0 and contact.waiting and self.advance(close):
                while inbox:
                    if inbox[0].contact is not contact:
                        others.append(inbox.popleft())
                    else:
                        self.take()
        finally:  # The run may end meanwhile, and its tables still need these jobs.
            inbox += others
        if contact.waiting:
            self.give_up(replies, cancel)

    def give_up(self, replies: list[Reply], cancel: bool) -> None:
        """Those of these jobs that are still waited for are late."""
        for reply in replies:
            if reply.heard is None:
                reply.outcome = "late"
                self.abandon(reply, cancel)

    def mark_used(self, replies: list[Reply]) -> list[Reply]:
        """Gives those that were not used before."""
        fresh = []
        for reply in replies:
            if reply.job.fate != "arrived" or reply.staleness is None:
                raise ValueError("only a reply that has arrived and been received can be used")
            if reply.outcome != "used":
                reply.outcome = "used"
                fresh.append(reply)
        return fresh

    def snapshot(self) -> tuple[ExchangeState, dict[str, Any]]:
        return self.state, self.world.snapshot()

    def restore(self, snapshot: tuple[ExchangeState, dict[str, Any]]) -> None:
        self.state, world = snapshot
        self.world.restore(world)
        awaited = [*self.state.inbox, *(reply for reply in self.state.flight.values() if reply.heard is None)]
        self.roster.awaited[[reply.client for reply in awaited]] = True
        self.remember_totals()

    def advance(self, until: int | None, or_still: bool = False) -> bool:
        """Let time pass until the server learns something (True), or until the tick `until` (False).

        With `or_still`, it is also False as soon as nothing in flight can ever end.
        """
        state, horizon = self.state, self._horizon
        cut = horizon is not None and (until is None or until > horizon)
        jobs = self.world.advance(horizon if cut else until, or_still)
        if not jobs and or_still and self.world.now != horizon:
            return False
        if not jobs and cut:
            raise RunEnded("budget", "time budget spent")
        if not jobs and until is None:
            raise RunEnded("stalled", STUCK)
        for job in jobs:
            if (reply := state.flight.pop(job.id, None)) is None:
                state.carried.append(job)
            elif reply.heard is not None:
                self._discard(reply)
            else:
                state.ledger.stop_waiting(reply, self.world.now, self.rows)
                state.inbox.append(reply)
        return bool(jobs)

    def wait(self, clients: Ids | None, until: int | None) -> None:
        """Let time pass until a job ends, one of `clients` or of all comes online, or the tick `until`."""
        online = self.roster.next_online(clients)
        if online is None and not self.state.flight and until is None:
            cause = (
                "it has yet to receive the replies that have come"
                if self.state.inbox
                else "no other client will come online"
            )
            raise RunEnded("stalled", f"the method finds nobody to contact, and {cause}")
        self.advance(online if until is None else min(until, online or until))

    def sleep(self, until: int) -> None:
        while self.advance(until):
            pass

    def take(self) -> Reply:
        """The next job from the inbox. It counts as wasted unless the algorithm uses it."""
        state = self.state
        reply = state.inbox.popleft()
        state.settled.append(reply)
        if reply.job.fate == "arrived":
            reply.staleness, state.failed_attempts = state.round - reply.contact.round + 1, 0
            reply.contact.wanted -= 1
            if reply.contact.wanted < 0:
                reply.outcome = "late"
            if reply.download:
                self.pipeline.acknowledge(reply)
        else:
            reply.outcome = "dropped"
            if not (reply.contact.waiting or state.visits):  # Edges make a bounded number of attempts.
                self.count_failed_attempt("every job is lost before it arrives")
        return reply

    def abandon(self, reply: Reply, cancel: bool) -> None:
        """Stop waiting for a job. Unless it is cancelled, it runs on and keeps its client busy."""
        self.state.ledger.stop_waiting(reply, self.world.now, self.rows)
        if cancel:
            self.world.cancel(reply.job)
            self._discard(self.state.flight.pop(reply.job.id))

    def cancel(self, client: int) -> Reply:
        """Give up a client's job, even one that has ended and waits in the inbox."""
        state = self.state
        reply = next((reply for reply in chain(state.flight.values(), state.inbox) if reply.client == client), None)
        if reply is None:
            raise ValueError(f"client {client} has no job to cancel")
        if reply.job.id in state.flight:
            self.abandon(reply, cancel=True)
        else:
            state.inbox.remove(reply)
            self._discard(reply)
        self.roster.awaited[client] = False
        return reply

    def count_failed_attempt(self, cause: str) -> None:
        self.state.failed_attempts += 1
        if self.state.failed_attempts >= PATIENCE:
            raise RunEnded("stalled", f"no reply in {PATIENCE:,} attempts: {cause}")

    def close_round(self) -> None:
        state = self.state
        for reply in state.settled:
            if reply.outcome == "unfinished":
                reply.outcome = "late"
        self._write_settled()
        state.round, state.failed_attempts = state.round + 1, 0

    def close_run(self) -> None:
        """Enter every job that the end of the run overtook. Those of the open round reached no model."""
        state = self.state
        overtaken = [reply for reply in (*state.settled, *state.inbox) if reply.outcome != "late"]
        state.settled += state.inbox
        for reply in state.flight.values():
            self.world.cancel(reply.job)
            if reply.heard is None:
                state.ledger.stop_waiting(reply, self.world.now, self.rows)
                state.settled.append(reply)
                overtaken.append(reply)
            else:
                self._discard(reply)
        for reply in overtaken:
            reply.outcome = "dropped" if reply.job.fate == "dropped" else "unfinished"
        for visit in state.visits:
            if visit.end is None:
                self.end_visit(visit)
            elif visit.outcome == "used":
                visit.outcome = "unfinished"
        state.flight.clear()
        state.inbox.clear()
        self._write_settled()

    def totals(self, quick: bool = False) -> Totals:
        """With `quick`, bytes, energy and money are NaN if many jobs are in flight and no budget needs them."""
        skip = quick and len(self.state.flight) > FEW_IN_FLIGHT and not self._metered
        moved, energy, money = (math.nan,) * 3 if skip else self.world.totals()
        ledger = self.state.ledger
        round, time = self.state.round, self.world.now / NS
        return Totals(round, time, ledger.cost, ledger.local_cost, energy, money, moved, ledger.epsilon)

    def remember_totals(self) -> None:
        """Keep this instant for `remembered_totals`, at a cost that does not grow with the jobs in flight."""
        ledger = self.state.ledger
        self._remembered = self.state.round, self.world.now / NS, ledger.cost, ledger.local_cost, ledger.epsilon
        self.world.remember()

    def remembered_totals(self) -> Totals:
        """The exact totals at the last `remember_totals`. A snapshot does not hold them."""
        moved, energy, money = self.world.remembered()
        round, time, cost, local_cost, epsilon = self._remembered
        return Totals(round, time, cost, local_cost, energy, money, moved, epsilon)

    def check_budgets(self, totals: Totals, ignore: str = "") -> None:
        for name, limit in self.budgets.items():
            if name != ignore and getattr(totals, name) * (1 if name == "time" else ROUNDING) >= limit:
                raise RunEnded("budget", f"{name.removesuffix('s')} budget spent")

    def progress(self, totals: Totals) -> float:
        """The spent share of the budget that is nearest its end."""
        return max((getattr(totals, name) / limit for name, limit in self.budgets.items()), default=0.0)

    def check_progress(self, progress: float) -> None:
        """End a run whose rounds spend none of its budget, as it would go on for ever."""
        state = self.state
        state.idle_rounds = state.idle_rounds + 1 if self.budgets and progress == state.last_spent else 0
        state.last_spent = progress
        if state.idle_rounds >= PATIENCE + self.setting.clients:
            raise RunEnded("stalled", f"{PATIENCE:,} rounds in a row spent no {' or '.join(self.budgets)}")

    def _check_sizes_known(self, clients: list[int], works: list[Work], rows: list[int]) -> None:
        """Without data `rows` is a stand-in, so no job's time may depend on it."""
        for client, work, held in zip(clients, works, rows, strict=True):
            if work.passes(held) != work.passes(2 * held) and self.world.fleet.part_of(client).group.times_samples:
                raise InputError(
                    "compute time is per sample, and this method's jobs read all of a client's rows: "
                    "give a `problem` to set their number, or a `compute` per step or per job"
                )

    def _discard(self, reply: Reply) -> None:
        reply.outcome = "dropped" if reply.job.fate == "dropped" else "late"
        self.state.settled.append(reply)

    def _write_settled(self) -> None:
        state = self.state
        state.settled.sort(key=lambda reply: (reply.contact.id, reply.client))
        state.ledger.write_jobs(state.settled, self.rows)
        state.settled = []
        if state.visits:
            state.ledger.write_visits(state.visits, state.round + 1, self.rows, self.setting.sized)
            state.visits = []
