"""Who can be contacted now, at a cost that follows the cohort rather than the fleet."""

from collections import deque
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from fedsim_des.federation.records import Ids
from fedsim_des.world.world import World


class Roster:
    """A client is available if it holds data, is online, and has no job that is running or has yet to be received."""

    def __init__(self, world: World, shares: NDArray[np.float64]) -> None:
        self.world, self.always_online = world, world.always_online
        self.holds_data = shares > 0
        self.members = np.flatnonzero(self.holds_data)
        self.awaited = np.zeros(len(shares), bool)
        """Whether `receive` has yet to give each client's job, which may have ended and wait in the inbox."""
        self._present, self._present_at = self.holds_data, -1

    def is_available(self, clients: Ids | None = None) -> NDArray[np.bool_]:
        if clients is None:
            return self._all_present() & ~(self.world.busy | self.awaited)
        world = self.world
        known = world.always_online or self._present_at == world.now
        present = self._present[clients] if known else self.holds_data[clients] & world.online(clients)
        return present & ~(world.busy[clients] | self.awaited[clients])

    def all_available(self, clients: list[int]) -> bool:
        if self.always_online and len(clients) == 1:  # Asynchronous methods ask so for each job.
            (client,) = clients
            return self.holds_data.item(client) and not (self.world.busy.item(client) or self.awaited.item(client))
        return bool(self.is_available(np.array(clients, np.int64)).all())

    def available(self) -> Ids:
        return np.flatnonzero(self.is_available())

    def any_available(self, busy: int) -> bool:
        if self.world.always_online:
            return busy < len(self.members)
        spread = self.members[:: max(1, len(self.members) // 256)]
        return bool(self.is_available(spread).any() or self.is_available().any())

    def draw(self, rng: np.random.Generator, count: int, replacement: bool) -> Ids:
        """Uniform draws from the available clients, in random order; all of them if there are too few."""
        members = self.members
        tries = 2 * count + 8
        while tries < len(members):
            places = rng.integers(len(members), size=tries)
            if count == 1 and self.always_online and self.all_available(first := [members.item(places.item(0))]):
                return np.array(first)
            candidates = members[places]
            found = candidates[self.is_available(candidates)].tolist()
            if not replacement:
                found = list(dict.fromkeys(found))
            if len(found) >= count:
                return np.array(found[:count])
            tries *= 4
        available = self.available()
        if replacement and len(available):
            return available[rng.integers(len(available), size=count)]
        return rng.permutation(available)[:count]

    def take_available(self, queue: deque[int], most: int) -> list[int]:
        """Take up to `most` available clients off a queue. Those passed over go to its end."""
        clients: list[int] = []
        skipped: list[int] = []
        while queue and len(clients) < most:
            # The longer the search has been, the further it looks ahead at once.
            ahead = np.fromiter(islice(queue, most + len(skipped)), np.int64)
            for free in self.is_available(ahead).tolist():
                if len(clients) < most:
                    (clients if free else skipped).append(queue.popleft())
        queue += skipped
        return clients

    def next_online(self, clients: Ids | None = None) -> int | None:
        """The tick at which the next of these clients, or of all, comes online; None if none ever does."""
        if self.world.always_online:
            return None
        if clients is None:
            offline = np.flatnonzero(self.holds_data & ~self._all_present())
        else:
            offline = clients[~self.world.online(clients)]
        return self.world.next_online(offline) if len(offline) else None

    def _all_present(self) -> NDArray[np.bool_]:
        """Who holds data and is online. That takes a pass over the fleet, so it is kept while the clock stands."""
        if not self.world.always_online and self._present_at != self.world.now:
            self._present, self._present_at = self.holds_data & self.world.online(), self.world.now
        return self._present
