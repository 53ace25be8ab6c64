"""Who is online when, as a function of time. Clients are given by their index in their group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedsim_des.world.curves import NEVER
from fedsim_des.world.draws import Site, fold
from fedsim_des.world.processes import MarkovChain

_FEW = 48
"""Up to this many clients, plain Python beats NumPy."""
Changes = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Batches of clients, ticks, and whether the client is online from that tick."""


class Presence(Protocol):
    """A client is online from the first tick of a stay, and offline from its end."""

    @property
    def together(self) -> bool:
        """Whether all its clients are known to come and go at the same ticks."""

    def online(self, clients: np.ndarray, time: int) -> np.ndarray:
        """Whether each client is online."""

    def next_online(self, clients: np.ndarray, time: int) -> int:
        """The first tick at which one of these offline clients comes online, or `NEVER`."""

    def leaves(self, client: int, time: int) -> int:
        """When this online client goes offline."""

    def changes(self, clients: np.ndarray, start: int, end: int) -> Changes:
        """Their comings and goings after `start` and up to `end`. Some may leave a client as it was."""


def _follow(
    clients: np.ndarray, start: int, end: int, look_up: Callable[..., tuple[np.ndarray, np.ndarray]]
) -> Changes:
    """`look_up` says whether each client is online at a tick of its own, and how long until that changes."""
    times = np.full(len(clients), start)
    while len(clients):
        online, wait = look_up(clients, times)
        soon = wait <= end - times
        clients, times = clients[soon], times[soon] + wait[soon]
        yield clients, times, ~online[soon]


def merge(stays: np.ndarray, gap: int) -> np.ndarray:
    """Rows of start and end, sorted, with those joined that overlap or lie at most `gap` apart."""
    stays = stays[np.argsort(stays[:, 0])]
    reach = np.maximum.accumulate(stays[:, 1])
    apart = np.flatnonzero(stays[1:, 0] - reach[:-1] > gap)
    return np.column_stack([stays[np.append(0, apart + 1), 0], reach[np.append(apart, -1)]]) if len(stays) else stays


class Calendars:
    """The stays online of many devices, in flat arrays. A period of `NEVER` means that they do not repeat."""

    def __init__(self, stays: Sequence[np.ndarray], periods: Sequence[int], gap: int = 0) -> None:
        rows = [self._switches(*device, gap) for device in zip(stays, periods, strict=True)]
        self.periods = np.array(periods, np.int64)
        self._at_zero = np.array([at_zero for at_zero, _ in rows])
        # Each row closes with the first switch of its next period, so every moment has a next switch.
        lengths = np.array([len(switches) for _, switches in rows])
        self._first = np.cumsum(lengths) - lengths
        self._switch = np.concatenate([switches for _, switches in rows])
        # Ranks stand in for ticks, so that a row and a time fit one sortable integer.
        self._ticks, ranks = np.unique(self._switch, return_inverse=True)
        self._keys = np.repeat(np.arange(len(rows)), lengths) * len(self._ticks) + ranks

    @staticmethod
    def _switches(stays: np.ndarray, period: int, gap: int) -> tuple[bool, np.ndarray]:
        stays = np.minimum(stays, period)
        stays = stays[stays[:, 1] > stays[:, 0]]
        if period < NEVER:
            stays = np.concatenate([stays - period, stays, stays + period])
        edges = merge(stays, gap).ravel()
        inside = edges[(edges > 0) & (edges <= period)]
        again = inside[0] + period if len(inside) and period < NEVER else NEVER
        return bool((edges <= 0).sum() % 2), np.append(inside, again)

    def look_up(self, rows: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row is online, and how long until that changes. It takes one row as well as an array."""
        within = time % self.periods[rows]
        index = self._keys.searchsorted(rows * len(self._ticks) + self._ticks.searchsorted(within, "right"))
        switch = self._switch[index]
        return self._at_zero[rows] != (index - self._first[rows]) % 2, switch - within * (switch < NEVER)


@dataclass(frozen=True)
class Scheduled:
    """Each client follows one row of the calendars, `offset` ticks ahead of the clock."""

    calendars: Calendars
    rows: np.ndarray
    offset: int = 0

    @property
    def together(self) -> bool:
        return len(self.calendars.periods) == 1

    def changes(self, clients: np.ndarray, start: int, end: int) -> Changes:
        return _follow(clients, start, end, lambda own, at: self.calendars.look_up(self.rows[own], at + self.offset))

    def online(self, clients: np.ndarray, time: int) -> np.ndarray:
        return self.calendars.look_up(self.rows[clients], time + self.offset)[0]

    def next_online(self, clients: np.ndarray, time: int) -> int:
        return time + int(self.calendars.look_up(self.rows[clients], time + self.offset)[1].min())

    def leaves(self, client: int, time: int) -> int:
        return time + int(self.calendars.look_up(self.rows[client], time + self.offset)[1])


@dataclass(frozen=True)
class Daily:
    """Each client is online for `length` ticks of every period, from its own `begins`."""

    begins: np.ndarray
    length: int
    period: int
    together = False

    def changes(self, clients: np.ndarray, start: int, end: int) -> Changes:
        def look_up(own: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            since = (times - self.begins[own]) % self.period
            return since < self.length, np.where(since < self.length, self.length, self.period) - since

        return _follow(clients, start, end, look_up) if 0 < self.length < self.period else iter(())

    def online(self, clients: np.ndarray, time: int) -> np.ndarray:
        return (time - self.begins[clients]) % self.period < self.length

    def next_online(self, clients: np.ndarray, time: int) -> int:
        return time + int(((self.begins[clients] - time) % self.period).min()) if self.length else NEVER

    def leaves(self, client: int, time: int) -> int:
        since = (time - self.begins.item(client)) % self.period
        return time + self.length - since if self.length < self.period else NEVER


class Switching:
    """Each client is online while a two-state chain is in its first state: its own chain, or the group's.

    The stay that was last looked up on each chain is kept, since a server asks about the same clients again and again.
    """

    def __init__(self, chain: MarkovChain, site: Site, own: bool) -> None:
        self._chain, self._key, self._first, self._own = chain, site.run_key(), site.first, own
        chains, self.together = site.count if own else 1, not own
        self._online = np.zeros(chains, bool)
        self._since, self._until = np.zeros((2, chains), np.int64)

    def online(self, clients: np.ndarray, time: int) -> np.ndarray:
        return self._online[self._current(clients, time)]

    def next_online(self, clients: np.ndarray, time: int) -> int:
        return int(self._until[self._current(clients, time)].min())

    def leaves(self, client: int, time: int) -> int:
        chain = client * self._own
        if not self._since.item(chain) <= time < self._until.item(chain):
            self._look_up(chain, time)
        return self._until.item(chain)

    def changes(self, clients: np.ndarray, start: int, end: int) -> Changes:
        keys = fold(self._key, self._first + (clients * self._own).astype(np.uint64))
        for state, proposals in enumerate(self._chain.proposals):
            who, times = proposals.between(keys, start, end)
            yield clients[who], times, np.full(len(who), state == 0)

    def _current(self, clients: np.ndarray, time: int) -> np.ndarray:
        """These clients' chains, with their stays brought to `time`."""
        chains = clients * self._own
        stale = chains[(time < self._since[chains]) | (self._until[chains] <= time)]
        if self._own and len(stale) > _FEW:
            self._look_up_many(stale, time)
        else:
            for chain in (stale if self._own else stale[:1]).tolist():
                self._look_up(chain, time)
        return chains

    def _look_up(self, chain: int, time: int) -> None:
        state, self._until[chain] = self._chain.stay(fold(self._key, self._first + chain), time)
        self._online[chain], self._since[chain] = state == 0, time

    def _look_up_many(self, chains: np.ndarray, time: int) -> None:
        keys, (comes, goes) = fold(self._key, self._first + chains.astype(np.uint64)), self._chain.proposals
        online = self._online[chains] = comes.latest(keys, time) > goes.latest(keys, time)
        self._since[chains] = time
        self._until[chains[online]] = goes.soonest(keys[online], time)
        self._until[chains[~online]] = comes.soonest(keys[~online], time)
