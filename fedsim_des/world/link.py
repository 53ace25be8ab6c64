"""A capacity that transfers share max-min fairly.

All arithmetic is on integers, so the order of the events within an instant, and the moments at which the link is
looked at, change nothing. A transfer is held to its own cap or gets the fair share. Transfers with one cap form a
tier, which changes sides as a whole, and those on the fair share are timed by one common meter, so an event touches
only the tiers that the fair share passes.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field

import simpy

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER

RATE = 10**12
"""A rate of one byte a second."""
BYTE = RATE * NS
"""What that rate moves in a second."""
MICROBYTE = BYTE // 10**6


@dataclass(slots=True)
class Tier:
    cap: int
    capped: bool = False
    offset: int = 0
    """Added to its meter, so that the reading does not jump when the tier changes sides."""
    goals: list[tuple[int, int]] = field(default_factory=list)
    """The reading at which each transfer is done, with its id, sorted."""
    head: tuple[int, int] | None = None
    """The end of its first transfer, as a tick if it is capped and else as a reading of the meter; and its cap."""
    then: tuple[int, int] = (-1, 0)
    """The number of the last `remember` that it has changed sides since, and its reading then."""
    riders: int = 0
    queued: int = 0
    """On a trunk: the transfers beyond one for each goal, and the offset of a clock of the time on the fair share."""


def nearest(amount: int, rate: int) -> int:
    return (2 * amount + rate) // (2 * rate) if rate else NEVER


def share_after(spare: float, sharers: int, caps: list[float], capacity: float, flows: int) -> float:
    """At least the fair share, if transfers with these caps joined a link's `flows`; unlimited if they all fit."""
    sharers += len(caps)
    for cap in sorted(caps):
        if cap * sharers > spare:
            break
        spare, sharers = spare - cap, sharers - 1
    if not sharers:
        return math.inf
    even = capacity / (flows + len(caps))
    return spare / sharers if spare > even * sharers else even


class SharedLink:
    """The server's ingress or egress, with one next event for all its transfers.

    When a transfer ends or expires, `on_end` gets its id and what it has left.
    """

    varies = False
    """Whether its capacity changes in time."""

    def __init__(self, env: simpy.Environment, capacity: float, on_end: Callable[[int, int], None]) -> None:
        self.capacity = capacity
        self.share = math.inf
        """The fair share in bytes a second, as last divided; unlimited if nobody was held to it."""
        self.due = NEVER
        """The next tick at which a transfer ends or expires."""
        self.queue = 0
        """The ticks of work in the transfers that outlast this instant's ends, if they alone keep the link full."""
        self._env, self._on_end = env, on_end
        self._ended: list[tuple[int, int]] = []
        self._flows: dict[int, tuple[Tier, int, int]] = {}
        self._expiries: list[tuple[int, int]] = []
        self._tiers: dict[int, Tier] = {}
        # Each of these pairs is indexed by `Tier.capped`.
        self._caps: tuple[list[int], list[int]] = ([], [])
        self._heads: tuple[list[tuple[int, int]], list[tuple[int, int]]] = ([], [])
        self._whole = self._spare = round(capacity * RATE)
        self._sharers = self._demand = self._backlog = self._flowing = 0
        self._share = self._meter = 0
        self._time = int(env.now)
        self._changed = False
        self._resize = NEVER
        """The next tick at which a capacity changes."""
        self._then = 0, self._time, 0
        """The number, tick and meter of the last `remember`."""
        self._gone: dict[int, int] = {}

    def send(self, flow: int, amount: int, cap: float, now: int, until: int) -> None:
        """Move `amount` at up to `cap` bytes a second. The transfer expires at `until`."""
        if now != self._time:
            self._catch_up(now)
        limit = round(cap * RATE) if cap < self.capacity else self._whole
        if not (tier := self._tiers.get(limit)):
            capped = self._caps[True]
            tier = self._tiers[limit] = Tier(limit, bool(capped) and limit < capped[-1])
            insort(self._caps[tier.capped], limit)
        if tier.capped:
            goal = tier.offset + limit * now + amount
            self._spare -= limit
        else:
            goal = tier.offset + self._meter + amount
            self._sharers += 1
        insort(tier.goals, (goal, flow))
        if tier.goals[0][1] == flow:
            self._new_head(tier)
        if until < NEVER:
            insort(self._expiries, (until, flow))
        self._demand += limit
        self._backlog += amount
        self._flows[flow] = tier, goal, until
        self._changed = True

    def share_with(self, caps: list[float]) -> float:
        return share_after(self._spare / RATE, self._sharers, caps, self.capacity, len(self._flows))

    def at(self, time: int) -> tuple[float, int]:
        """The capacity at a tick, and until when."""
        return self.capacity, NEVER

    def left(self, flow: int) -> int | None:
        """What a transfer has yet to move; None if it is not on the link."""
        if flow not in self._flows:
            return None
        tier, goal, _ = self._flows[flow]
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

    def _reading_then(self, tier: Tier) -> int:
        number, time, meter = self._then
        return tier.then[1] if tier.then[0] == number else tier.offset + (tier.cap * time if tier.capped else meter)

    def drop(self, flow: int) -> None:
        """Take a transfer off the link, if it is on it. Its end is never told."""
        if flow in self._flows:
            self._catch_up(int(self._env.now))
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
        self._share, unused = divmod(self._spare, self._sharers) if self._sharers else (0, self._spare)
        self.share = self._share / RATE or math.inf
        self._flowing = self._whole - unused
        self._changed = False
        due = self._next_end()[0]
        if self._expiries and self._expiries[0][0] < due:
            due = self._expiries[0][0]
        if self._resize < due:
            due = self._resize
        if due <= self._time:
            due = self._time + 1
        self.due = due if due < NEVER else NEVER

    def ring(self) -> None:
        """Tell what has ended. Call this at the tick `due`."""
        self._catch_up(self.due)
        ended, self._ended = self._ended, []
        for flow, left in ended:
            self._on_end(flow, left)

    def _catch_up(self, now: int) -> None:
        """End what the old rates have finished, before anything at this instant changes them."""
        if not (passed := now - self._time):
            return
        self._meter += self._share * passed
        self._backlog -= self._flowing * passed
        self._time = now
        if now >= self.due:
            self._end(now)
            self.queue = self._backlog // self._whole if self._demand >= self._whole > 0 else 0

    def _end(self, now: int) -> None:
        while (head := self._next_end())[0] <= now:
            self._remove(flow := self._tiers[head[1]].goals[0][1])
            self._ended.append((flow, 0))
        while self._expiries and self._expiries[0][0] <= now:
            flow = self._expiries[0][1]
            self._ended.append((flow, self._remove(flow)))

    def _next_end(self) -> tuple[int, int]:
        """The tick of the next end, and the cap of its tier."""
        free, capped = self._heads
        if not free:
            return capped[0] if capped else (NEVER, 0)
        shared = self._time + nearest(free[0][0] - self._meter, self._share), free[0][1]
        return capped[0] if capped and capped[0] < shared else shared

    def _reading(self, tier: Tier) -> int:
        now = int(self._env.now)
        return tier.offset + (tier.cap * now if tier.capped else self._meter + self._share * (now - self._time))

    def _new_head(self, tier: Tier) -> None:
        heads = self._heads[tier.capped]
        if tier.head:
            del heads[bisect_left(heads, tier.head)]
        if tier.goals:
            goal = tier.goals[0][0] - tier.offset
            tier.head = nearest(goal, tier.cap) if tier.capped else goal, tier.cap
            insort(heads, tier.head)

    def _change_sides(self, tier: Tier) -> None:
        assert tier.head
        caps, heads = self._caps[tier.capped], self._heads[tier.capped]
        del caps[bisect_left(caps, tier.cap)], heads[bisect_left(heads, tier.head)]
        if tier.then[0] != self._then[0]:
            tier.then = self._then[0], self._reading_then(tier)
        tier.head = None
        side = 1 if tier.capped else -1
        tier.offset += side * (tier.cap * self._time - self._meter)
        count = side * (len(tier.goals) + tier.riders)
        self._sharers += count
        self._spare += count * tier.cap
        tier.capped = not tier.capped
        insort(self._caps[tier.capped], tier.cap)
        self._new_head(tier)

    def _remove(self, flow: int) -> int:
        """Take a transfer off a link that has caught up, and give what it has left."""
        tier, goal, until = self._flows.pop(flow)
        if self._then[0]:
            self._gone[flow] = goal - self._reading_then(tier)
        if tier.capped:
            left = goal - tier.offset - tier.cap * self._time
            self._spare += tier.cap
        else:
            left = goal - tier.offset - self._meter
            self._sharers -= 1
        self._demand -= tier.cap
        self._backlog -= left
        self._changed = True
        if until < NEVER:
            del self._expiries[bisect_left(self._expiries, (until, flow))]
        del tier.goals[place := bisect_left(tier.goals, (goal, flow))]
        if not place:
            self._new_head(tier)
        if not tier.goals:
            caps = self._caps[tier.capped]
            del self._tiers[tier.cap], caps[bisect_left(caps, tier.cap)]
        return left
