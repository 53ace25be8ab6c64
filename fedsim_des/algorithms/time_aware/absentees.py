"""How far `time_aware` believes the last gradient of a client that it can no longer reach."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from fedsim_des.algorithms.shared.variates import Variates
from fedsim_des.algorithms.time_aware.scheduler import Scheduler
from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation

ROOM = 2
"""A gradient is followed until, as a line, it has fallen this many times as far as the loss could. With more, a
network drifts further; with less, the model forgets classes that only the absentees hold."""
GRACE = 4
"""A client counts in full towards the step's size until the run is this many times as old as its last reply."""


@dataclass
class Standing:
    """Where a client stood at its last reply, and what is made of that now."""

    level: float
    """`c_i . z_i`, with z_i the point that the job was given."""
    loss: float
    round: int
    trust: float = 1.0
    """The factor on c_i."""
    presence: float = 1.0
    """The factor on its share, in the sum that c is divided by."""


@dataclass
class Absentees:
    """A stored gradient c_i is a linear term in the objective, along which the model would slide for ever. But a
    loss can only fall so far, so an absent client's c_i fades as the model uses that fall up.
    """

    excess: Vector
    """The part of the table's mean that is no longer believed."""
    asks_loss: bool
    """Whether jobs report their loss. That slows the engine, so a fleet that is always online does without."""
    share: float = 0.0
    """The part of the clients' shares that no longer counts."""
    lowest: float = math.inf
    """The lowest loss reported. It stands for the least that a loss can be, which need not be 0."""
    standings: dict[int, Standing] = field(default_factory=dict)
    queue: deque[int] = field(default_factory=deque)

    def renew(
        self, fed: Federation, variates: Variates, client: int, row: Vector, z: Vector, loss: float | None
    ) -> None:
        """Replace a client's c_i by one taken at z, and believe it in full."""
        if client in self.standings:
            self._weigh(fed, variates, client, 1.0, 1.0)
        else:
            self.queue.append(client)
        variates.put(fed, {client: row})
        self.standings[client] = Standing(float(np.dot(row, z)), -math.inf if loss is None else loss, fed.round + 1)
        if loss is not None:
            self.lowest = min(self.lowest, loss)

    def review(self, fed: Federation, variates: Variates, scheduler: Scheduler, z: Vector, count: int) -> None:
        """Weigh the next `count` clients anew, so that a round's cost does not grow with the fleet."""
        clients = [self.queue.popleft() for _ in range(min(count, len(self.queue)))]
        self.queue += clients
        for client, free, lost in zip(clients, fed.is_available(clients), scheduler.of("lost")[clients], strict=True):
            standing, row = self.standings[client], variates[client]
            if (free or client in scheduler.sent) and not lost and standing.trust == 1 == standing.presence:
                continue
            half_a_job = scheduler.of("reach")[client] * float(np.linalg.norm(row)) / 2
            room = max(ROOM * (standing.loss - self.lowest), half_a_job)
            fallen = standing.level - float(np.dot(row, z))
            trust = min(max(1 - fallen / room, 0.0), 1.0) ** 2 if room > 0 else 0.0
            recency = min(GRACE * standing.round / (fed.round + 1), 1.0) ** 2
            self._weigh(fed, variates, client, float(trust), float(max(trust, recency)))

    def _weigh(self, fed: Federation, variates: Variates, client: int, trust: float, presence: float) -> None:
        standing, share = self.standings[client], float(fed.shares[client])
        if trust != standing.trust:
            self.excess = self.excess + share * (standing.trust - trust) * variates[client]
        self.share += share * (standing.presence - presence)
        standing.trust, standing.presence = trust, presence
