"""Rounds from one speed tier at a time (after TiFL, Chai et al. 2020), with the marginals of independent draws."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Reply, Selection
from fedsim_des.samplers import optimal
from fedsim_des.samplers.draws import Floats
from fedsim_des.samplers.record import ClientRecord
from fedsim_des.samplers.sampler import Sampler

TIERS = (1, 2, 3, 4, 6, 8)
"""The numbers of tiers that it chooses from. With more, tiers whose data differ would wait too long for a turn."""
AGREEMENT = 0.5
"""The assumed squared norm of the mean gradient, in units of its limit `(sum p_i G_i)^2`."""
EVEN = 0.1
"""The part of the mean gradient norm that is added to each client's, so that none is left out for good."""


@dataclass
class TieredMemory:
    """What the server has learnt, and the clients from fastest to slowest with their q."""

    record: ClientRecord
    clients: Ids
    q: Floats
    tiers: int = 1
    heard: int = 0
    sorted_at: int = 0


class Tiered(Sampler, kind="tiered"):
    """Slow clients share their rounds, so that few rounds wait for one.

    It sorts the clients by their measured time, lays `q_i ~ p_i G_i / sqrt(t_i)` end to end, and cuts that line into
    tiers of equal mass. A round takes evenly spaced points, at a random offset, in one random tier. A client is then
    listed `cohort q_i` times on average, as with independent draws, so inverse probabilities are unbiased.
    """

    needs = ("grad_norm",)
    default_aggregation = "unbiased"

    tiers: int | None = Field(None, ge=1, le=1000)
    """How many tiers. By default, the number up to 8 that minimises the bound on the time to a target."""

    def init(self, fed: Federation) -> TieredMemory:
        clients = np.flatnonzero(fed.shares)
        return TieredMemory(ClientRecord(fed.clients), clients, fed.shares[clients])

    def select(self, memory: TieredMemory, fed: Federation, count: int) -> Selection:
        # Sorting takes time in proportion to the fleet, so a large fleet waits for more news.
        if memory.heard - memory.sorted_at > min(memory.sorted_at, fed.clients // 20):
            self._sort(memory, fed, count)
        clients, q = memory.clients, memory.q
        if not fed.all_available:
            free = fed.is_available()[clients]
            clients, q = clients[free], q[free]
        rng = fed.rng("sampling")
        listed = draw(q, count, memory.tiers, int(rng.integers(memory.tiers)), rng.random())
        return Selection(clients[listed], count * q[listed] / q.sum())

    def observe(self, memory: TieredMemory, reply: Reply) -> None:
        memory.record["grad_norm"].average(reply.client, reply.grad_norm)
        memory.record.seconds.average(reply.client, reply.duration)
        memory.heard += 1

    def missed(self, memory: TieredMemory, reply: Reply) -> None:
        if memory.record.outwaited(reply):
            memory.record.seconds.average(reply.client, reply.duration)
            memory.heard += 1

    def _sort(self, memory: TieredMemory, fed: Federation, count: int) -> None:
        norms, times = memory.record["grad_norm"].filled(), memory.record.seconds.filled()
        clients = memory.clients = memory.clients[np.argsort(times[memory.clients], kind="stable")]
        importance = (fed.shares * (norms + EVEN * (fed.shares @ norms)))[clients]
        # A client far faster than the rest would take all draws, and leave the others enormous weights.
        times = np.maximum(times[clients], 0.1 * (fed.shares @ times))
        q = memory.q = optimal.closed_form(importance, times)
        memory.tiers = self.tiers or min(TIERS, key=lambda tiers: bound(q, times, importance, count, tiers))
        memory.record.forget((memory.heard - memory.sorted_at) / len(clients) / 2)
        memory.sorted_at = memory.heard


def draw(q: Floats, count: int, tiers: int, tier: int, offset: float) -> Ids:
    """The positions in q under `count` evenly spaced points of one tier; `offset` is from 0 to 1."""
    ends = np.cumsum(q)
    points = (tier + (np.arange(count) + offset) / count) / tiers
    return np.minimum(np.searchsorted(ends, points * ends[-1], side="right"), len(q) - 1)


def bound(q: Floats, times: Floats, importance: Floats, count: int, tiers: int) -> float:
    """A round's time, times its update's second moment. More tiers shorten it, but list a large client often."""
    seconds = np.mean([times[draw(q, count, tiers, tier, 0.5)[-1]] for tier in range(tiers)])
    listings = np.clip(count * tiers * q, 1, count)
    return float(seconds * (optimal.variance(q / listings, importance) / count + AGREEMENT * importance.sum() ** 2))
