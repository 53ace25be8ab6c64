"""Whose turn it is in `time_aware`, and how long the server waits. It learns both from the jobs that it sends."""

from dataclasses import dataclass, field

import numpy as np

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Selection
from fedsim_des.samplers.draws import Floats, successive

POOL = 256
"""A draw looks at this many available clients, so its cost does not grow with the fleet."""
CURIOSITY = 100
"""The factor on the chance of a client that has never replied, as the server knows nothing of its data."""
PATIENCE = 5
"""A job is given up after this many times the time that it should take."""
TINY = 1e-30


@dataclass
class Turns:
    """Each client's time, importance and lag: means of its replies in which each halves the weight of those before."""

    measured: Floats
    """A row for each client, of zeros until it replies."""
    lost: Floats
    """The seconds spent on each client's jobs that never came, since its last reply."""
    totals: Floats = field(default_factory=lambda: np.zeros(3))
    heard_share: float = 0.0
    heard: int = 0

    @classmethod
    def blank(cls, clients: int) -> "Turns":
        return cls(np.zeros((clients, 3)), np.zeros(clients))

    @property
    def typical(self) -> Floats:
        """The time, importance and lag of the clients that have replied, averaged by their shares."""
        return np.maximum(self.totals / (self.heard_share or 1), TINY)

    def note(self, fed: Federation, client: int, seconds: float, importance: float, lag: int) -> None:
        """Learn from a reply. Its `lag` counts the replies that came while it was out, and itself."""
        old, new, share = self.measured[client], np.array([seconds, importance, lag]), float(fed.shares[client])
        if old.any():
            new = (old + new) / 2
        else:
            self.heard, self.heard_share = self.heard + 1, self.heard_share + share
        self.totals = self.totals + share * (new - old)
        self.measured[client], self.lost[client] = new, 0

    def draw(self, fed: Federation, count: int, by_time: bool, by_importance: bool) -> Selection:
        """Up to `count` available clients, with chances in proportion to `p_i G_i / sqrt(t_i)`."""
        pool = fed.random(max(POOL, 2 * count)).clients
        (seconds, importance, lag), (usual_seconds, usual_importance, _) = self.measured[pool].T, self.typical
        chances = fed.shares[pool]
        if by_importance:
            # Half is spread evenly, so that no client is left out for good on an old measurement.
            chances = chances * np.where(lag > 0, 1 + importance / usual_importance, CURIOSITY)
        if by_time:
            seconds = np.where(lag > 0, seconds, usual_seconds) + self.lost[pool]
            chances = chances / np.sqrt(seconds / usual_seconds + 1e-3)
        return Selection(pool[successive(fed.rng("turns"), chances, count)])

    def patience(self, clients: Ids) -> Floats:
        """How long to wait for each. It grows with every loss, so even the slowest client gets through in the end."""
        return PATIENCE * (np.maximum(self.measured[clients, 0], self.typical[0]) + self.lost[clients])
