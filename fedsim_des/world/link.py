"""A capacity that transfers share max-min fairly.

All arithmetic is on integers, so the order of the events within an instant, and the moments at which the link is
looked at, change nothing. A transfer is held to its own cap or gets the fair share. Transfers with one cap form a
tier, which changes sides as a whole, and those on the fair share are timed by one common meter, so an event touches
only the tiers that the fair share passes.
"""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from typing import Any

import simpy

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER

RATE = 10**12
"""A rate of one byte a second."""
BYTE = RATE * NS
"""What that rate moves in a second."""


@dataclass(slots=True)
class _Tier:
    cap: int
    capped: bool = False
    offset: int = 0
    """Added to its meter, so that the reading does not jump when the tier changes sides."""
    goals: list[tuple[int, int]] = field(default_factory=list)
    """The reading at which each transfer is done, with its id, sorted."""
    then: tuple[int, int] = (-1, 0)
    """The number of the last `remember` that it has changed sides since, and its reading then."""


def _discard(items: list[Any], item: Any) -> None:
    del items[bisect_left(items, item)]


def _nearest(amount: int, rate: int) -> int:
    return (2 * amount + rate) // (2 * rate) if rate else NEVER


class SharedLink:
    """The server's ingress or egress, with one timer for all its transfers."""

    def __init__(self, env: simpy.Environment, capacity: float) -> None:
        self.capacity = capacity
        self.due = NEVER
        """The next tick at which a transfer ends or expires."""
        self.queue = 0
        """The ticks of work in the transfers that outlast this instant's ends, if they alone keep the link full."""
        self._env = env
        self._flows: dict[int, tuple[_Tier, int, int, simpy.Event]] = {}
        self._expiries: list[tuple[int, int]] = []
        self._tiers: dict[int, _Tier] = {}
        # Each of these pairs is indexed by `_Tier.capped`.
        self._caps: tuple[list[int], list[int]] = ([], [])
        self._heads: tuple[list[tuple[int, int]], list[tuple[int, int]]] = ([], [])
        self._whole = self._spare = round(capacity * RATE)
        self._sharers = self._demand = self._backlog = self._flowing = 0
        self._share = self._meter = 0
        self._time = int(env.now)
        self._changed = False
        self._then = 0, self._time, 0
        """The number, tick and meter of the last `remember`."""
        self._gone: dict[int, int] = {}

    @property
    def share(self) -> float:
        """The fair share in bytes a second, as last divided; unlimited if nobody was held to it."""
        return self._share / RATE or math.inf

    def send(self, flow: int, amount: int, cap: float, until: int) -> simpy.Event:
        """Move `amount` at up to `cap` bytes a second. The event gives what is left at its end, or at `until`."""
        self._catch_up()
        limit = round(min(cap, self.capacity) * RATE)
        if tier := self._tiers.get(limit):
            self._unlist(tier)
        else:
            tier = self._tiers[limit] = _Tier(limit, capped=bool(self._caps[True]) and limit < self._caps[True][-1])
        goal, event = self._reading(tier) + amount, self._env.event()
        insort(tier.goals, (goal, flow))
        insort(self._expiries, (until, flow))
        self._list(tier)
        self._demand += limit
        self._backlog += amount
        self._flows[flow] = tier, goal, until, event
        return event

    def left(self, flow: int) -> int | None:
        """What a transfer has yet to move; None if it is not on the link."""
        if flow not in self._flows:
            return None
        tier, goal, _, _ = self._flows[flow]
        return goal - self._reading(tier)

    def remember(self) -> None:
        """Keep this instant for `left_then`, at a cost that does not grow with the transfers."""
        now = int(self._env.now)
        self._then, self._gone = (self._then[0] + 1, now, self._meter + self._share * (now - self._time)), {}

    def left_then(self, flow: int) -> int | None:
        """What `left` gave at the last `remember`, for a transfer that has not been sent since."""
        if flow in self._flows:
            return self._flows[flow][1] - self._reading_then(self._flows[flow][0])
        return self._gone.pop(flow, None)

    def _reading_then(self, tier: _Tier) -> int:
        number, time, meter = self._then
        return tier.then[1] if tier.then[0] == number else tier.offset + (tier.cap * time if tier.capped else meter)

    def drop(self, flow: int) -> None:
        """Take a transfer off the link, if it is on it. Its event never happens."""
        if flow in self._flows:
            self._catch_up()
            self._remove(flow)

    def divide(self) -> None:
        """Share out the capacity anew, once all events of an instant are over."""
        if not self._changed:
            return
        free, capped = self._caps
        while capped and capped[-1] * self._sharers > self._spare:
            self._change_sides(self._tiers[capped[-1]])
        while free and free[0] * self._sharers <= self._spare:
            self._change_sides(self._tiers[free[0]])
        self._share = self._spare // self._sharers if self._sharers else 0
        self._flowing = self._whole - self._spare + self._share * self._sharers
        self._changed = False
        due = min(self._next_end()[0], self._expiries[0][0] if self._expiries else NEVER, NEVER)
        due = max(due, self._time + 1)
        if due != self.due and due < NEVER:
            self._env.timeout(due - self._time).callbacks.append(self._ring)
        self.due = due

    def _ring(self, timer: simpy.Event) -> None:
        if self._env.now == self.due:  # A timer that a later division replaced stays in SimPy's queue.
            self._catch_up()

    def _catch_up(self) -> None:
        """End what the old rates have finished, before anything at this instant changes them."""
        now = int(self._env.now)
        if now == self._time:
            return
        self._meter += self._share * (now - self._time)
        self._backlog -= self._flowing * (now - self._time)
        self._time = now
        if now < self.due:
            return
        while (head := self._next_end())[0] <= now:
            self._remove(self._tiers[head[1]].goals[0][1]).succeed(0)
        while self._expiries and self._expiries[0][0] <= now:
            flow = self._expiries[0][1]
            left = self.left(flow)
            self._remove(flow).succeed(left)
        self.queue = self._backlog // self._whole if self._demand >= self._whole > 0 else 0

    def _next_end(self) -> tuple[int, int]:
        """The tick of the next end, and the cap of its tier."""
        free, capped = self._heads
        shared = (self._time + _nearest(free[0][0] - self._meter, self._share), free[0][1]) if free else (NEVER, 0)
        return min(shared, capped[0]) if capped else shared

    def _reading(self, tier: _Tier) -> int:
        now = int(self._env.now)
        return tier.offset + (tier.cap * now if tier.capped else self._meter + self._share * (now - self._time))

    def _head(self, tier: _Tier) -> tuple[int, int]:
        """When its first transfer ends: a tick if it is capped, and else a reading of the common meter."""
        goal = tier.goals[0][0] - tier.offset
        return _nearest(goal, tier.cap) if tier.capped else goal, tier.cap

    def _list(self, tier: _Tier) -> None:
        insort(self._caps[tier.capped], tier.cap)
        insort(self._heads[tier.capped], self._head(tier))
        self._count(tier, len(tier.goals))

    def _unlist(self, tier: _Tier) -> None:
        _discard(self._caps[tier.capped], tier.cap)
        _discard(self._heads[tier.capped], self._head(tier))
        self._count(tier, -len(tier.goals))

    def _count(self, tier: _Tier, transfers: int) -> None:
        self._changed = True
        if tier.capped:
            self._spare -= tier.cap * transfers
        else:
            self._sharers += transfers

    def _change_sides(self, tier: _Tier) -> None:
        self._unlist(tier)
        reading, tier.then = self._reading(tier), (self._then[0], self._reading_then(tier))
        tier.capped = not tier.capped
        tier.offset += reading - self._reading(tier)
        self._list(tier)

    def _remove(self, flow: int) -> simpy.Event:
        tier, goal, until, event = self._flows.pop(flow)
        if self._then[0]:
            self._gone[flow] = goal - self._reading_then(tier)
        self._demand -= tier.cap
        self._backlog -= goal - self._reading(tier)
        self._unlist(tier)
        _discard(tier.goals, (goal, flow))
        _discard(self._expiries, (until, flow))
        if tier.goals:
            self._list(tier)
        else:
            del self._tiers[tier.cap]
        return event
