"""Sending jobs and waiting for them, within the run's budgets. No numbers are computed here."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Descend, Gradient, Loss, Work
from fedsim_des.federation.budget import ROUNDING, Tariff, Totals
from fedsim_des.federation.ledger import Ledger, Rows
from fedsim_des.federation.records import Reply, RunEnded, Strategy
from fedsim_des.federation.setting import Setting
from fedsim_des.world.job import Job
from fedsim_des.world.world import World

Assignment = Work | Callable[[int], Work]
"""The same work for every client, or a function from a client to its work."""

FEW_IN_FLIGHT = 8
PATIENCE = 10_000
"""Fruitless attempts in one round, or rounds in one instant, after which a run counts as stalled."""


@dataclass
class Books:
    """All that an exchange must remember between rounds."""

    ledger: Ledger
    round: int = 0
    rewound: int = 0
    """Rounds whose updates the current model does not descend from."""
    flight: dict[int, Reply] = field(default_factory=dict)
    """Jobs whose end the server has not learnt, by id."""
    inbox: deque[Reply] = field(default_factory=deque)
    """Jobs that have ended and that the algorithm has yet to receive."""
    settled: list[Reply] = field(default_factory=list)
    """Jobs of this round whose outcome is decided."""
    fruitless: int = 0
    idle_rounds: int = 0
    last_spent: float = 0.0


class Exchange:
    def __init__(self, setting: Setting, world: World, seed: int, rows: Rows) -> None:
        self.setting, self.world, self.rows = setting, world, rows
        self.books = Books(Ledger(seed))
        self.budgets = setting.stop.budgets()
        self._tariff = Tariff(setting.costs, seed)
        self._horizon = None if setting.stop.time is None else ticks(setting.stop.time)
        self._metered = not self.budgets.keys().isdisjoint({"energy", "money", "bytes"})
        self._rows_unknown = not setting.has_data and any(part.group.times_samples for part in world.fleet.parts)

    def send(
        self,
        clients: list[int],
        rows: list[int],
        strategy: Strategy,
        work: Assignment,
        down: float | None,
        up: float | None,
        finish_by: int | None,
        buffers: NDArray[np.float64] | None,
    ) -> list[Reply]:
        """Make one contact with available clients, who hold `rows` samples each."""
        books, now, payload = self.books, self.world.now, self.setting.payload
        if self._metered or (self._horizon is not None and now >= self._horizon):
            self.check_budgets(self.totals(), ignore="cost")
        works = [work(client) for client in clients] if callable(work) else [work] * len(clients)
        passes = [each.passes(held) for each, held in zip(works, rows, strict=True)]
        if self._rows_unknown:
            self._check_sizes_known(clients, works, rows)
        if callable(work):
            sizes = [_sizes(each, payload, down, up) for each in works]
        else:
            sizes = [_sizes(work, payload, down, up)] * len(clients)
        first = books.ledger.jobs
        contact = books.ledger.open(
            self._tariff, self.setting.stop.cost, strategy, books.round + 1, now, [steps for steps, _ in passes]
        )
        jobs = [
            Job(id, client, steps, samples, size_down, size_up, finish_by, forward)
            for id, client, (steps, samples), (size_down, size_up, forward) in zip(count(first), clients, passes, sizes)
        ]
        replies = [Reply(job.client, each, job, contact, buffers) for job, each in zip(jobs, works, strict=True)]
        books.flight.update(enumerate(replies, first))
        self.world.start(jobs)
        return replies

    def advance(self, until: int | None) -> bool:
        """Let time pass until the server learns something (True), or until the tick `until` (False)."""
        books, horizon = self.books, self._horizon
        cut = horizon is not None and (until is None or until > horizon)
        jobs = self.world.advance(horizon if cut else until)
        if not jobs and cut:
            raise RunEnded("budget", "time budget spent")
        if not jobs and until is None:
            raise RunEnded("stalled", "the jobs in flight can never finish: a link or a device stays at rate zero")
        for job in jobs:
            reply = books.flight.pop(job.id)
            if reply.heard is not None:
                self._discard(reply)
                continue
            books.ledger.stop_waiting(reply, self.world.now, self.rows)
            books.inbox.append(reply)
        return bool(jobs)

    def sleep(self, until: int) -> None:
        while self.advance(until):
            pass

    def take(self) -> Reply:
        """The next job from the inbox. It counts as wasted unless the algorithm uses it."""
        books = self.books
        reply = books.inbox.popleft()
        books.settled.append(reply)
        if reply.job.fate == "arrived":
            reply.staleness, books.fruitless = books.round - reply.contact.round + 1, 0
        else:
            reply.outcome = "dropped"
            if not reply.contact.waiting:
                self.count_fruitless("every job is lost before it arrives")
        return reply

    def abandon(self, reply: Reply, cancel: bool) -> None:
        """Stop waiting for a job. Unless it is cancelled, it runs on and keeps its client busy."""
        self.books.ledger.stop_waiting(reply, self.world.now, self.rows)
        if cancel:
            self.world.cancel(reply.job)
            self._discard(self.books.flight.pop(reply.job.id))

    def cancel(self, client: int) -> None:
        """Give up a client's job, even one that has ended and waits in the inbox."""
        books = self.books
        reply = next((reply for reply in chain(books.flight.values(), books.inbox) if reply.client == client), None)
        if reply is None:
            raise ValueError(f"client {client} has no job to cancel")
        if reply.job.id in books.flight:
            self.abandon(reply, cancel=True)
        else:
            books.inbox.remove(reply)
            self._discard(reply)

    def count_fruitless(self, cause: str) -> None:
        self.books.fruitless += 1
        if self.books.fruitless >= PATIENCE:
            raise RunEnded("stalled", f"no reply in {PATIENCE:,} attempts: {cause}")

    def close_round(self) -> None:
        books = self.books
        for reply in books.settled:
            if reply.outcome == "unfinished":
                reply.outcome = "late"
        self._write_settled()
        books.round, books.fruitless = books.round + 1, 0

    def close_run(self) -> None:
        """Enter every job that the end of the run overtook. Those of the open round reached no model."""
        books = self.books
        overtaken = [reply for reply in (*books.settled, *books.inbox) if reply.outcome != "late"]
        books.settled += books.inbox
        for reply in books.flight.values():
            self.world.cancel(reply.job)
            if reply.heard is None:
                books.ledger.stop_waiting(reply, self.world.now, self.rows)
                books.settled.append(reply)
                overtaken.append(reply)
            else:
                self._discard(reply)
        for reply in overtaken:
            reply.outcome = "dropped" if reply.job.fate == "dropped" else "unfinished"
        books.flight.clear()
        books.inbox.clear()
        self._write_settled()

    def totals(self, quick: bool = False) -> Totals:
        """With `quick`, bytes, energy and money are NaN if many jobs are in flight and no budget needs them."""
        skip = quick and len(self.books.flight) > FEW_IN_FLIGHT and not self._metered
        moved, energy, money = (math.nan,) * 3 if skip else self.world.totals()
        ledger = self.books.ledger
        return Totals(self.books.round, self.world.now / NS, ledger.cost, ledger.local_cost, energy, money, moved)

    def remember_totals(self) -> None:
        """Keep this instant for `remembered_totals`, at a cost that does not grow with the jobs in flight."""
        ledger = self.books.ledger
        self._remembered = self.books.round, self.world.now / NS, ledger.cost, ledger.local_cost
        self.world.remember()

    def remembered_totals(self) -> Totals:
        """The exact totals at the last `remember_totals`. A snapshot does not hold them."""
        moved, energy, money = self.world.remembered()
        return Totals(*self._remembered, energy, money, moved)

    def check_budgets(self, totals: Totals, ignore: str = "") -> None:
        for name, limit in self.budgets.items():
            if name != ignore and getattr(totals, name) * (1 if name == "time" else ROUNDING) >= limit:
                raise RunEnded("budget", f"{name.removesuffix('s')} budget spent")

    def progress(self, totals: Totals) -> float:
        """The spent share of the budget that is nearest its end."""
        return max((getattr(totals, name) / limit for name, limit in self.budgets.items()), default=0.0)

    def check_progress(self, progress: float) -> None:
        """End a run whose rounds spend none of its budget, as it would go on for ever."""
        books = self.books
        books.idle_rounds = books.idle_rounds + 1 if self.budgets and progress == books.last_spent else 0
        books.last_spent = progress
        if books.idle_rounds >= PATIENCE + self.setting.clients:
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
        self.books.settled.append(reply)

    def _write_settled(self) -> None:
        books = self.books
        books.settled.sort(key=lambda reply: (reply.contact.id, reply.client))
        books.ledger.write_jobs(books.settled, self.rows)
        books.settled = []


def _sizes(work: Work, payload: float, down: float | None, up: float | None) -> tuple[float, float, bool]:
    """A job's bytes down and up, and whether it is forward passes alone."""
    vectors_down, vectors_up = _vectors(work)
    size_down = payload * (vectors_down if down is None else down)
    return size_down, payload * (vectors_up if up is None else up), isinstance(work, Loss)


def _vectors(work: Work) -> tuple[int, int]:
    """The model-sized vectors that this work needs sent down, and sends up."""
    if isinstance(work, Descend):
        return 1 + (work.shift is not None or work.recentre is not None), 1 + work.gradient_at_start
    return (len(work.points), len(work.points)) if isinstance(work, Gradient) else (1, 0)
