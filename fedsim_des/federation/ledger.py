"""One run's accounts: the one place where a contact is priced and where rows of the tables are made."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim_des.core.tables import BACKHAUL
from fedsim_des.core.units import NS
from fedsim_des.federation.budget import ROUNDING, Tariff
from fedsim_des.federation.records import Contact, Reply, RunEnded, Strategy, Visit


@dataclass
class Rows:
    """Rows not yet written. The runs of a group share one, so the order does not depend on when it is emptied."""

    standard: dict[str, list[tuple]] = field(default_factory=lambda: defaultdict(list))
    """The seed, then the columns of `core.tables` in order."""
    extra: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    """Tables that a method adds: blocks of rows, each a mapping from column to a scalar or an array."""


@dataclass
class Ledger:
    seed: int
    contacts: int = 0
    jobs: int = 0
    cost: float = 0.0
    local_cost: int = 0
    busy_ticks: int = 0
    samples_used: int = 0
    epsilon: float | None = None

    def open(
        self, tariff: Tariff, budget: float | None, strategy: Strategy, round: int, now: int, steps: list[int]
    ) -> Contact:
        """Charge a contact whose jobs take `steps` gradient calls each."""
        price, factor = tariff.price(strategy, now)
        if budget is not None and self.cost + price > budget * ROUNDING:
            raise RunEnded("budget", "cost budget spent")
        size = len(steps)
        contact = Contact(self.contacts, round, strategy, now, price, factor, size, size, size, max(steps))
        self.contacts += 1
        self.jobs += size
        self.cost += price
        self.local_cost += contact.booked_steps
        return contact

    def stop_waiting(self, reply: Reply, now: int, rows: Rows) -> None:
        """Note that the server has this job's reply, or no longer expects one. The last closes the contact."""
        reply.heard = now
        contact = reply.contact
        contact.waiting -= 1
        if reply.job.steps > contact.most_steps:
            contact.most_steps = reply.job.steps
        if not contact.waiting:
            self.local_cost += contact.most_steps - contact.booked_steps
            when = (contact.round, contact.strategy, contact.start / NS, now / NS)
            rows.standard["contacts"].append(
                (self.seed, contact.id, *when, contact.cost, contact.price_factor, contact.clients, reply.client)
            )

    def write_visits(self, visits: list[Visit], round: int, rows: Rows, sized: bool) -> None:
        """Enter a round's rows of the table `backhaul`. Bytes are missing unless vectors are `sized`."""

        def column(name: str) -> Any:
            return np.array([getattr(visit, name) for visit in visits], float)

        outcomes = np.array([visit.outcome for visit in visits])
        block = {"seed": self.seed, "round": round, "cell": column("cell")}
        block |= {name: column(name) / NS for name in ("start", "download_end", "compute_end", "end")}
        block |= {"outcome": outcomes, "edge_rounds": column("edge_rounds").astype(np.int64)}
        block |= {name: np.where(outcomes == "used", column(name), 0.0) for name in ("weight", "effective_weight")}
        for name in ("bytes_down", "bytes_up"):
            moved = [sum(getattr(job, name) for job in visit.transfers) for visit in visits]
            block[name] = np.array(moved, float) if sized else np.nan
        rows.extra[BACKHAUL].append(block)

    def write_jobs(self, replies: list[Reply], rows: Rows) -> None:
        """Enter jobs whose outcome is final."""
        append = rows.standard["jobs"].append
        for reply in replies:
            job, used = reply.job, reply.outcome == "used"
            effective = reply.weight if reply.effective_weight is None else reply.effective_weight
            assert job.end is not None
            self.busy_ticks += job.end - job.start
            self.samples_used += job.samples * used
            append(
                (
                    self.seed,
                    reply.contact.id,
                    reply.contact.round,
                    job.client,
                    job.start / NS,
                    None if job.download_end is None else job.download_end / NS,
                    None if job.compute_end is None else job.compute_end / NS,
                    job.end / NS,
                    reply.outcome,
                    reply.staleness if used else None,
                    reply.weight if used else 0.0,
                    effective if used else 0.0,
                    job.steps,
                    job.bytes_down,
                    job.bytes_up,
                    job.energy,
                    job.money,
                    job.cell,
                    *job.bottlenecks,
                )
            )
