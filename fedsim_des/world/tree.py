"""Max-min fair sharing over a tree of links: the server's is the trunk, and each cell in use has a branch.

A branch finds its fair share as if it were alone, and a transfer's rate is the least of its own cap, that share and
the trunk's. So the trunk sees a branch as a few bundles: one for all who are held to the branch's share, and one for
each lower cap. A bundle's transfers move at one rate, and the trunk times the first of them. An event therefore
touches one branch, and a change of the trunk's share touches none.

Beside what has moved, the meters count the ticks for which each link has held a transfer back. One integer holds
all four counts, so that they add and subtract together.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count

import simpy

from fedsim_des.core.units import NS
from fedsim_des.world.capacities import Limit, narrowest
from fedsim_des.world.curves import NEVER
from fedsim_des.world.link import RATE, SharedLink, Tier, nearest, share_after
from fedsim_des.world.tcp import QUEUE

BOTTLENECKS = ("client", "cell", "backhaul", "server")
_TICK = {name: 1 << 64 * place for place, name in enumerate(BOTTLENECKS)}
_FASTEST, _UNLIMITED = 1e18, 1e30
"""The bytes a second of a transfer without a cap, and of a link without a limit."""


def bottleneck(held: int) -> str | None:
    """The link that has held a transfer back for longest."""
    return max(BOTTLENECKS, key=lambda name: held // _TICK[name] % 2**64) if held else None


@dataclass(slots=True, eq=False)
class _Class:
    """A branch's transfers with one cap."""

    cap: int
    bundle: "_Bundle"
    goals: list[tuple[int, int]] = field(default_factory=list)
    """The reading at which each transfer is done, with its id, sorted."""
    total: int = 0
    """The sum of the goals."""
    moved: int = 0
    held: int = 0
    """Added to its bundle's meters, so that they do not jump when it changes bundles."""
    then: tuple[int, int] = (-1, 0)
    """The number of the last `remember` that it has changed bundles since, and its reading then."""


@dataclass(slots=True, eq=False)
class _Bundle:
    """A branch's transfers that move at one rate. The trunk knows it by a negative key."""

    key: int
    cap: int = 0
    tick: int = _TICK["client"]
    """What a tick counts for, unless the trunk holds it back."""
    heads: list[tuple[int, int]] = field(default_factory=list)
    """The first goal of each class, as a reading of the bundle, with the class's cap; sorted."""
    count: int = 0
    total: int = 0
    moved: int = 0
    held: int = 0
    """Its meters, when it was last put on the trunk or taken off it."""
    then: tuple[int, int] = (-1, 0)

    def add(self, members: _Class, sign: int = 1) -> None:
        """Take in a class, or with a `sign` of -1 give it up."""
        if members.goals:
            head = members.goals[0][0] - members.moved, members.cap
            if sign > 0:
                insort(self.heads, head)
            else:
                del self.heads[bisect_left(self.heads, head)]
            self.count += sign * len(members.goals)
            self.total += sign * (members.total - len(members.goals) * members.moved)


@dataclass(slots=True)
class _Posting:
    """A bundle as it was put on the trunk."""

    branch: "Branch"
    bundle: _Bundle
    amount: int
    riders: int
    beyond: int
    """What its transfers have to move, beyond `amount` each."""
    tick: int
    time: int
    queued: int


class Trunk(SharedLink):
    """The server's ingress or egress, with one next event for all transfers of its branches. It may have no limit."""

    def __init__(self, env: simpy.Environment, limits: Sequence[Limit], on_end: Callable[[int, int], None]) -> None:
        capacity, self._until, _ = narrowest(limits, int(env.now))
        super().__init__(env, min(capacity, _UNLIMITED), on_end)
        self.limits, self.keys = limits, count(-1, -1)
        self.capacity = math.inf  # Caps are not cut to a capacity that may rise.
        self.branches: dict[int, Branch] = {}
        """That of each transfer."""
        self.stale: dict[_Bundle, Branch] = {}
        self.touched: dict[Branch, None] = {}
        """What has changed in this instant."""
        self._posted: dict[int, _Posting] = {}
        self._resizes: list[tuple[int, int, Branch]] = []
        self._transfers = 0

    def shares_with(self, joining: list[tuple["Branch", float]]) -> list[float]:
        """As `share_with`, for each of some transfers with their branches and caps."""
        self.catch_up()
        self._post()
        caps: dict[Branch, list[float]] = {}
        for branch, cap in joining:
            caps.setdefault(branch, []).append(cap)
        shares = {branch: branch.share_with(own) for branch, own in caps.items()}
        share = math.inf
        if self.limits:
            cut = [min(cap, shares[branch]) for branch, cap in joining]
            share = share_after(self._spare / RATE, self._sharers, cut, self._whole / RATE, self._transfers)
        return [min(share, shares[branch]) for branch, _ in joining]

    def drop(self, flow: int) -> None:
        if branch := self.branches.get(flow):
            self.catch_up()
            branch.remove(flow)
            branch.past.pop(flow)

    def divide(self) -> None:
        if self.touched:
            for branch in self.touched:
                branch.divide()
            self.touched = {}
            self._post()
            self._changed = True
        if self._changed:
            # Capacities are followed only while that can move something, so that a stalled run ends.
            self._resize = self._until if self._demand else NEVER
            if self._resizes and (self._whole or self._until < NEVER):
                self._resize = min(self._resize, self._resizes[0][0])
            super().divide()
            if self._transfers < 2:
                self.share = math.inf

    def catch_up(self) -> int:
        if (now := int(self._env.now)) != self._time:
            self._catch_up(now)
        return now

    def expire(self, flow: int, until: int, sign: int = 1) -> None:
        """Note when a transfer expires, or with a `sign` of -1 forget it."""
        if until < NEVER and sign > 0:
            insort(self._expiries, (until, flow))
        elif until < NEVER:
            del self._expiries[bisect_left(self._expiries, (until, flow))]

    def resize(self, branch: "Branch", old: int, new: int) -> None:
        """Move the tick at which a branch looks at its capacity again."""
        if old < NEVER:
            del self._resizes[bisect_left(self._resizes, (old, branch.shared.key))]
        if new < NEVER:
            insort(self._resizes, (new, branch.shared.key, branch))

    def moved(self, bundle: _Bundle) -> int:
        posting = self._posted.get(bundle.key)
        return bundle.moved + posting.amount - (self.left(bundle.key) or 0) if posting else bundle.moved

    def held(self, bundle: _Bundle) -> int:
        if not (posting := self._posted.get(bundle.key)):
            return bundle.held
        now = int(self._env.now)
        queued = self._queued(self._flows[bundle.key][0], now) - posting.queued
        return bundle.held + queued * _TICK["server"] + (now - posting.time - queued) * posting.tick

    def moved_then(self, members: _Class) -> int:
        """A class's reading at the last `remember`."""
        return (
            members.then[1] if members.then[0] == self._then[0] else members.moved + self._bundle_then(members.bundle)
        )

    def keep(self, members: _Class) -> None:
        """Call this before a class changes bundles."""
        members.then = self._then[0], self.moved_then(members)

    def keep_left(self, flow: int, members: _Class, goal: int) -> None:
        """Call this as a transfer leaves, so that `left_then` still knows it."""
        if self._then[0]:
            self._gone[flow] = goal - self.moved_then(members)

    def _bundle_then(self, bundle: _Bundle) -> int:
        if bundle.then[0] == self._then[0]:
            return bundle.then[1]
        posting = self._posted.get(bundle.key)
        return bundle.moved + posting.amount - (self.left_then(bundle.key) or 0) if posting else bundle.moved

    @staticmethod
    def _queued(tier: Tier, now: int) -> int:
        """A clock that runs while the tier is held to the fair share."""
        return tier.queued if tier.capped else tier.queued + now

    def _change_sides(self, tier: Tier) -> None:
        super()._change_sides(tier)
        tier.queued += self._time if tier.capped else -self._time

    def _post(self) -> None:
        """Put the changed bundles on the trunk anew. All come off first, so that their order does not matter."""
        stale, self.stale = self.stale, {}
        for bundle in stale:
            if bundle.key in self._posted:
                self._take_off(bundle)
        for bundle, branch in stale.items():
            if bundle.count:
                amount, riders = bundle.heads[0][0] - bundle.moved, bundle.count - 1
                self.send(bundle.key, amount, bundle.cap / RATE, self._time, NEVER)
                tier, beyond = self._flows[bundle.key][0], bundle.total - bundle.count * bundle.heads[0][0]
                when = self._time, self._queued(tier, self._time)
                self._posted[bundle.key] = _Posting(branch, bundle, amount, riders, beyond, bundle.tick, *when)
                self._ride(tier, riders, riders * amount + beyond)
                self._transfers += bundle.count

    def _take_off(self, bundle: _Bundle) -> None:
        bundle.then, bundle.held = (self._then[0], self._bundle_then(bundle)), self.held(bundle)
        tier, posting, left = self._flows[bundle.key][0], self._posted.pop(bundle.key), self._remove(bundle.key)
        self._gone.pop(bundle.key, None)
        self._ride(tier, -posting.riders, -posting.riders * left - posting.beyond)
        self._transfers -= posting.riders + 1
        bundle.moved += posting.amount - left

    def _ride(self, tier: Tier, riders: int, backlog: int) -> None:
        tier.riders += riders
        if tier.capped:
            self._spare -= riders * tier.cap
        else:
            self._sharers += riders
        self._demand += riders * tier.cap
        self._backlog += backlog

    def _catch_up(self, now: int) -> None:
        super()._catch_up(now)
        if now >= self._until:
            capacity, self._until, _ = narrowest(self.limits, now)
            self._spare += round(capacity * RATE) - self._whole
            self._whole, self._changed = round(capacity * RATE), True
        while self._resizes and self._resizes[0][0] <= now:
            self._resizes[0][2].look(now)

    def _end(self, now: int) -> None:
        ended: dict[Branch, None] = {}
        while (head := self._next_end())[0] <= now:
            tier = self._tiers[head[1]]
            posting = self._posted[tier.goals[0][1]]
            self._take_off(posting.bundle)
            done = posting.branch.finish(posting.bundle, tier.cap if tier.capped else self._share)
            self._ended += [(flow, 0) for flow in done]
            ended[posting.branch] = None
        while self._expiries and self._expiries[0][0] <= now:
            flow = self._expiries[0][1]
            ended[branch := self.branches[flow]] = None
            self._ended.append((flow, branch.remove(flow)))
        self._post()
        for branch in ended:
            branch.measure_queue()


class Branch:
    """One direction of the links between some transfers and a trunk. With no transfer on it, it remembers nothing."""

    def __init__(self, trunk: Trunk, limits: Sequence[Limit]) -> None:
        self.trunk, self._limits, self._path = trunk, limits, (*limits, *trunk.limits)
        self.varies = any(limit.curve for limit in self._path)
        self._least = 0.0 if self.varies else self.at(0)[0]
        self.shared = _Bundle(next(trunk.keys))
        self.past: dict[int, int] = {}
        """The ticks for which each job's transfer was held back, before it last came on."""
        self._flows: dict[int, tuple[_Class, int, int, int]] = {}
        self._classes: dict[int, _Class] = {}
        self._caps: tuple[list[int], list[int]] = ([], [])
        """Those of the classes on the fair share, and of the others."""
        self._whole = self._spare = self._demand = self._queue = 0
        self._until, self._resize, self._share, self._tick = 0, NEVER, math.inf, 0

    def at(self, time: int) -> tuple[float, int]:
        """The least capacity on the way, and until when."""
        return narrowest(self._path, time)[:2]

    @property
    def capacity(self) -> float:
        return self.at(self.trunk.catch_up())[0] if self.varies else self._least

    @property
    def share(self) -> float:
        return min(self._share, self.trunk.share)

    @property
    def queue(self) -> int:
        return max(self._queue, self.trunk.queue)

    def send(self, flow: int, amount: int, cap: float, now: int, until: int) -> None:
        trunk = self.trunk
        trunk.catch_up()
        self.look(now)
        limit = round(min(cap, _FASTEST) * RATE)
        if not (members := self._classes.get(limit)):
            lower = self._caps[True]
            capped = (bool(lower) and limit < lower[-1]) or not self._limits
            members = self._classes[limit] = _Class(limit, _Bundle(next(trunk.keys), limit) if capped else self.shared)
            insort(self._caps[capped], limit)
        bundle = members.bundle
        goal = members.moved + trunk.moved(bundle) + amount
        self._flows[flow] = members, goal, until, members.held + trunk.held(bundle)
        trunk.branches[flow] = self
        trunk.expire(flow, until)
        self._count(members, goal, flow, 1)

    def share_with(self, caps: list[float]) -> float:
        if not self._limits:
            return math.inf
        self.look(self.trunk.catch_up())
        return share_after(self._spare / RATE, self.shared.count, caps, self._whole / RATE, len(self._flows))

    def left(self, flow: int) -> int | None:
        if flow not in self._flows:
            return None
        members, goal, _, _ = self._flows[flow]
        return goal - members.moved - self.trunk.moved(members.bundle)

    def left_then(self, flow: int) -> int | None:
        if flow not in self._flows:
            return self.trunk.left_then(flow)
        members, goal, _, _ = self._flows[flow]
        return goal - self.trunk.moved_then(members)

    def held(self, flow: int) -> int:
        """For how long each link has held a job's transfer back so far."""
        held = self.past.get(flow, 0)
        if flow in self._flows:
            members, _, _, before = self._flows[flow]
            held += members.held + self.trunk.held(members.bundle) - before
        return held

    def look(self, now: int) -> None:
        """Take up the present capacity."""
        if now >= self._until:
            capacity, self._until, name = narrowest(self._limits, now)
            whole = round(min(capacity, _UNLIMITED) * RATE)
            self._whole, self._spare, self._tick = whole, self._spare + whole - self._whole, _TICK[name or "client"]
            self._look_at(NEVER)
            self.trunk.touched[self] = None

    def remove(self, flow: int) -> int:
        """Take a transfer off, and give what it has left."""
        trunk, left = self.trunk, self.left(flow)
        self.past[flow] = self.held(flow)
        members, goal, until, _ = self._flows.pop(flow)
        del trunk.branches[flow]
        trunk.keep_left(flow, members, goal)
        trunk.expire(flow, until, -1)
        self._count(members, goal, flow, -1)
        if not members.goals:
            caps = self._caps[members.bundle is not self.shared]
            del self._classes[members.cap], caps[bisect_left(caps, members.cap)]
        return left or 0

    def finish(self, bundle: _Bundle, rate: int) -> list[int]:
        """Take off the first transfer of a bundle that has moved at `rate`, and those that end in the same tick."""
        done: list[int] = []
        while bundle.heads and (not done or nearest(bundle.heads[0][0] - bundle.moved, rate) <= 0):
            done.append(self._classes[bundle.heads[0][1]].goals[0][1])
            self.remove(done[-1])
        return done

    def measure_queue(self) -> None:
        """The ticks of work that wait at this link, if they keep it full. A queue holds only so much."""
        self._queue = 0
        if self._demand >= self._whole > 0:
            backlog = 0
            for bundle in chain([self.shared], (self._classes[cap].bundle for cap in self._caps[True])):
                backlog += bundle.total - bundle.count * self.trunk.moved(bundle)
                self._queue = backlog // self._whole
                if self._queue >= QUEUE * NS:
                    break

    def divide(self) -> None:
        """Share out the capacity anew, as if the trunk had no limit."""
        (free, capped), shared = self._caps, self.shared
        while capped and capped[-1] * shared.count > self._spare:
            self._change_sides(self._classes[capped[-1]])
        while free and free[0] * shared.count <= self._spare:
            self._change_sides(self._classes[free[0]])
        share = self._spare // shared.count if shared.count else 0
        if (share, self._tick) != (shared.cap, shared.tick):
            shared.cap, shared.tick = share, self._tick
            self.trunk.stale[shared] = self
        self._share = share / RATE if share and len(self._flows) > 1 else math.inf
        self._look_at(self._until if self._demand else NEVER)

    def _look_at(self, time: int) -> None:
        if time != self._resize:
            self.trunk.resize(self, self._resize, time)
            self._resize = time

    def _count(self, members: _Class, goal: int, flow: int, sign: int) -> None:
        """Enter a transfer in its class, or with a `sign` of -1 strike it out."""
        bundle = members.bundle
        bundle.add(members, -1)
        if sign > 0:
            insort(members.goals, (goal, flow))
        else:
            del members.goals[bisect_left(members.goals, (goal, flow))]
        members.total += sign * goal
        bundle.add(members)
        self._demand += sign * members.cap
        if bundle is not self.shared:
            self._spare -= sign * members.cap
        self.trunk.stale[bundle], self.trunk.touched[self] = self, None

    def _change_sides(self, members: _Class) -> None:
        trunk, old = self.trunk, members.bundle
        capped = old is self.shared
        new = _Bundle(next(trunk.keys), members.cap) if capped else self.shared
        trunk.keep(members)
        old.add(members, -1)
        members.moved += trunk.moved(old) - trunk.moved(new)
        members.held += trunk.held(old) - trunk.held(new)
        members.bundle = new
        new.add(members)
        self._spare += (-1 if capped else 1) * len(members.goals) * members.cap
        del self._caps[not capped][bisect_left(self._caps[not capped], members.cap)]
        insort(self._caps[capped], members.cap)
        trunk.stale[old] = trunk.stale[new] = self
