"""Whose turn it is in `time_aware`, and how long the server waits. It learns both from the jobs that it sends."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Selection
from fedsim_des.samplers.draws import Floats, successive

POOL = 256
"""A draw looks at this many available clients, so its cost does not grow with the fleet."""
CENSUS = 1024
"""The share of the data that is out of reach is taken from about this many clients, spread over the fleet."""
CURIOSITY = 100
"""The factor on the chance of a client that has never replied, as the server knows nothing of its data."""
PATIENCE = 5
"""A job is given up after this many times the time that it should take."""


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
class Turns:
    """Each client's measures, as means over its replies in which each halves the weight of those before."""

    measured: Floats
    """A row for each client, of zeros until it replies."""
    lost: Floats
    """The seconds spent on each client's jobs that never came, since its last reply."""
    totals: Floats
    heard_share: float = 0.0
    heard: int = 0
    away_share: float = 0.0
    """That of the clients who have never replied and are offline, as of the last census."""

    @classmethod
    def blank(cls, clients: int) -> "Turns":
        width = len(Measures._fields)
        return cls(np.zeros((clients, width)), np.zeros(clients), np.zeros(width))

    def of(self, clients: Ids | int) -> Measures:
        return Measures(*self.measured[clients].T)

    @property
    def typical(self) -> Measures:
        """Those of the clients that have replied, averaged by their shares."""
        return Measures(*np.maximum(self.totals / (self.heard_share or 1), LEAST).tolist())

    @property
    def share_in_reach(self) -> float:
        """That of the clients who have replied, or could be asked."""
        return max(1 - self.away_share, self.heard_share) or 1.0

    def take_census(self, fed: Federation, working: Iterable[int]) -> None:
        counted = np.arange(0, fed.clients, max(1, fed.clients // CENSUS))
        unheard = counted[self.of(counted).lag == 0]
        away = list(set(unheard[~fed.is_available(unheard)].tolist()).difference(working))
        self.away_share = float(fed.shares[away].sum() / (fed.shares[counted].sum() or 1))

    def note(self, fed: Federation, client: int, measures: Measures) -> None:
        old, new, share = self.measured[client], np.array(measures), float(fed.shares[client])
        if old.any():
            new = (old + new) / 2
        else:
            self.heard, self.heard_share = self.heard + 1, self.heard_share + share
        self.totals = self.totals + share * (new - old)
        self.measured[client], self.lost[client] = new, 0

    def draw(self, fed: Federation, count: int, by_time: bool, by_importance: bool) -> Selection:
        """Up to `count` available clients, with chances in proportion to `p_i G_i / sqrt(t_i)`."""
        pool = fed.random(max(POOL, 2 * count)).clients
        own, usual, chances = self.of(pool), self.typical, fed.shares[pool]
        chances = chances * np.where(own.lag, 1, CURIOSITY)
        if by_importance:
            # Half is spread evenly, so that no client is left out for good on an old measurement.
            chances = chances * (1 + own.importance / usual.importance)
        if by_time:
            seconds = np.where(own.lag, own.seconds, usual.seconds) + self.lost[pool]
            chances = chances / np.sqrt(seconds / usual.seconds + 1e-3)
        return Selection(pool[successive(fed.rng("turns"), chances, count)])

    def patience(self, clients: Ids) -> Floats:
        """How long to wait for each. It grows with every loss, so even the slowest client gets through in the end."""
        return PATIENCE * (np.maximum(self.of(clients).seconds, self.typical.seconds) + self.lost[clients])
