"""Whose turn it is in `time_aware`, and how long the server waits. It learns both from the jobs that it sends."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.samplers.draws import Floats, successive
from fedsim_des.samplers.record import ClientRecord

POOL = 256
"""A draw looks at this many available clients, so its cost does not grow with the fleet."""
CENSUS = 1024
"""The share of the data that is out of reach is taken from about this many clients, spread over the fleet."""
CURIOSITY = 100
"""The factor on the chance of a client that has never replied, as the server knows nothing of its data."""
PATIENCE = 5
"""A job is given up after this many times the time that it should take."""
LATEST = 1e9
"""A job that would be given up later than this many seconds is never given up."""


class Measures(NamedTuple):
    """What a reply tells of its client."""

    seconds: float
    importance: float
    """G_i: how far the client's gradient was from what the server remembered."""
    lag: float
    """The replies that came while the job was out, itself included."""
    reach: float
    """How far the client moves in a job without a correction."""
    pull: float
    """The length of its correction c_i, times its steps."""


LEAST = Measures(seconds=1e-3, importance=1e-30, lag=1, reach=0, pull=1e-30)
"""Floors on the typical measures: some are divided by, and a wait of zero would never grow."""


@dataclass
class Sent:
    """A job in flight."""

    origin: Vector
    """The point from which its move is measured."""
    time: float
    replies: int
    """How many replies had been applied when it went out."""


@dataclass
class Scheduler:
    record: ClientRecord
    """Of the `Measures`, as means over a client's replies in which each halves the weight of those before; and of
    `lost`, the seconds spent since its last reply on jobs that never came."""
    totals: Floats = field(default_factory=lambda: np.zeros(len(Measures._fields)))
    sent: dict[int, Sent] = field(default_factory=dict)
    heard_share: float = 0.0
    heard: int = 0
    away_share: float = 0.0
    """That of the clients who have never replied and are offline, as of the last census."""

    def of(self, name: str) -> Floats:
        """One quantity for all clients; zero for those that have not replied."""
        return self.record[name].values

    @property
    def typical(self) -> Measures:
        """Those of the clients that have replied, averaged by their shares."""
        return Measures(*np.maximum(self.totals / (self.heard_share or 1), LEAST).tolist())

    @property
    def share_in_reach(self) -> float:
        """That of the clients who have replied, or could be asked."""
        return max(1 - self.away_share, self.heard_share) or 1.0

    def take_census(self, fed: Federation) -> None:
        counted = np.arange(0, fed.clients, max(1, fed.clients // CENSUS))
        unheard = counted[self.of("lag")[counted] == 0]
        away = list(set(unheard[~fed.is_available(unheard)].tolist()).difference(self.sent))
        self.away_share = float(fed.shares[away].sum() / (fed.shares[counted].sum() or 1))

    def note(self, fed: Federation, client: int, measures: Measures) -> None:
        share = float(fed.shares[client])
        if not self.record.seconds.weights[client]:
            self.heard, self.heard_share = self.heard + 1, self.heard_share + share
        changes = [self.record[name].move(client, value, 0.5) for name, value in measures._asdict().items()]
        self.totals = self.totals + share * np.array(changes)
        self.of("lost")[client] = 0

    def note_lost(self, fed: Federation, reply: Reply) -> None:
        self.of("lost")[reply.client] += fed.now - self.sent.pop(reply.client).time

    async def draw(self, fed: Federation, by_time: bool, by_importance: bool, count: int) -> Selection:
        """Up to `count` available clients, with chances in proportion to `p_i G_i / sqrt(t_i)`."""
        pool, usual = fed.random(max(POOL, 2 * count)).clients, self.typical
        known = self.of("lag")[pool]
        chances = fed.shares[pool] * np.where(known, 1, CURIOSITY)
        if by_importance:
            # Half is spread evenly, so that no client is left out for good on an old measurement.
            chances = chances * (1 + self.of("importance")[pool] / usual.importance)
        if by_time:
            seconds = np.where(known, self.of("seconds")[pool], usual.seconds) + self.of("lost")[pool]
            chances = chances / np.sqrt(seconds / usual.seconds + 1e-3)
        lost, given_up = self.of("lost"), (PATIENCE - 1) * usual.seconds
        # Each wait for a dead link is longer than the last, so such clients would come to hold every place.
        if 2 * sum(lost[client] > given_up for client in self.sent) >= len(self.sent) + count:
            chances = chances * np.where(lost[pool] > given_up, 1e-9, 1)
        return Selection(pool[successive(fed.rng("turns"), chances, count)])

    def first_overdue(self, after: int) -> tuple[int, float] | None:
        """The client whose job is next to be given up, and when; none until `after` clients have replied.

        The wait grows with every loss, so even the slowest client gets through in the end.
        """
        if not (self.sent and self.heard >= after):
            return None
        clients = np.array(list(self.sent))
        expected = np.maximum(self.of("seconds")[clients], self.typical.seconds) + self.of("lost")[clients]
        due = PATIENCE * expected + [sent.time for sent in self.sent.values()]
        return (int(clients[due.argmin()]), float(due.min())) if due.min() < LATEST else None
