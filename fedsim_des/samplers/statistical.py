"""Sampling by data share and gradient norm, and the bookkeeping that it shares with `adaptive`."""

from dataclasses import dataclass, field

import numpy as np

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.samplers import optimal
from fedsim_des.samplers.draws import ClientDistribution, Floats
from fedsim_des.samplers.record import ClientRecord
from fedsim_des.samplers.sampler import Sampler

Columns = dict[str, Floats | float]
RECORD_GROWTH, RECORDED_CLIENTS = 1.2, 10_000
"""The `sampling` table takes a new q when the rounds have grown by this factor, for at most so many clients."""


@dataclass
class Knowledge:
    """What the server has learnt, and the q that it draws from."""

    record: ClientRecord
    """Of `seconds` and `grad_norm`, and of `energy` and `money` where they are limited."""
    distribution: ClientDistribution | None = None
    piloting: bool = False
    """While this holds, `distribution` is a pilot's."""
    c: float = np.nan
    """The pilots' estimate; NaN if they gave none."""
    example: Reply | None = None
    """The first job, from which the oracle learns what a job's size is."""
    heard: int = 0
    solved_at: int = 0
    """The jobs heard of, in all and when q was last solved."""
    changed: bool = False
    """Whether the estimates have changed since then."""
    unrecorded: Columns = field(default_factory=dict)
    record_from: float = 0


class Statistical(Sampler, kind="statistical"):
    """Draws clients in proportion to `p_i G_i`: their data share times the largest gradient norm they have reported.

    A client that has not reported yet gets the median of the others' norms.
    """

    needs = ("grad_norm",)
    default_aggregation = "unbiased"

    replacement: bool = True
    """Draw independently. Otherwise, systematic sampling gives distinct clients with known inclusion probabilities."""

    def init(self, fed: Federation) -> Knowledge:
        return Knowledge(ClientRecord(fed.clients))

    def select(self, memory: Knowledge, fed: Federation, count: int) -> Selection:
        due = memory.changed and memory.heard - memory.solved_at > min(memory.solved_at, self.patience(fed))
        if memory.distribution is None or (due and not memory.piloting):
            memory.unrecorded = self.solve(memory, fed, count)
            memory.distribution = ClientDistribution.of(fed, np.asarray(memory.unrecorded["q"]))
            memory.solved_at, memory.changed = memory.heard, False
        if memory.unrecorded and fed.round >= memory.record_from:
            kept = np.flatnonzero(fed.shares)
            kept = kept[:: -(-len(kept) // RECORDED_CLIENTS)]
            columns = {name: np.broadcast_to(value, fed.clients)[kept] for name, value in memory.unrecorded.items()}
            fed.record("sampling", client=kept, share=fed.shares[kept], **columns)
            memory.unrecorded, memory.record_from = {}, RECORD_GROWTH * fed.round + 1
        return memory.distribution.draw(fed, count, self.replacement)

    def patience(self, fed: Federation) -> int:
        """The news that may pile up before q is solved again. Solving takes time in proportion to the fleet."""
        return fed.clients // 10

    def solve(self, memory: Knowledge, fed: Federation, count: int) -> Columns:
        """q, and what it came from, as columns of the `sampling` table."""
        norms = memory.record["grad_norm"].filled()
        q = optimal.closed_form(fed.shares * norms)
        return {"q": q, "job_time": memory.record.seconds.filled(), "grad_norm": norms}

    def observe(self, memory: Knowledge, reply: Reply) -> None:
        memory.record["grad_norm"].keep_largest(reply.client, reply.grad_norm)
        memory.record.seconds.average(reply.client, reply.duration)
        memory.heard, memory.changed = memory.heard + 1, True
