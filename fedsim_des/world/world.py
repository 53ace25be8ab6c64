"""The simulated world: jobs download, compute and upload on SimPy's clock."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np
import simpy

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.connections import Connections
from fedsim_des.world.curves import NEVER
from fedsim_des.world.fleet import Fleet, Server
from fedsim_des.world.flight import Flight
from fedsim_des.world.job import Fate, Job
from fedsim_des.world.launcher import Launcher
from fedsim_des.world.network import Network
from fedsim_des.world.presence import Presence
from fedsim_des.world.stages import STAGES

Usage = tuple[float, float | None, float | None]


class _Instant(NamedTuple):
    """What it takes to work out the totals of a past instant."""

    time: int
    last_job: int
    settled: tuple[float, float, float]
    retired: list[Flight]
    """The flights of that instant that are over."""
    unsent: dict[Flight, int | None]


class World:
    """One run's clock, clients and links. Times are clock ticks.

    `seed` keys the draws of jobs and the random changes in time, and `payload` is the bytes of a model-sized vector.
    """

    def __init__(self, fleet: Fleet, server: Server, seed: int, payload: float) -> None:
        self.fleet = fleet
        self.now = 0
        self.busy = np.zeros(fleet.clients, bool)
        """Whether each client has a job whose end the server has yet to learn."""
        self._env = simpy.Environment()
        network = self._network = Network(self._env, fleet, server, seed, self._off_link)
        self._links, self._connections = network.links, Connections()
        self._launchers = [Launcher(part, seed, payload, network, self._connections) for part in fleet.parts]
        self._firsts = [part.first for part in fleet.parts]
        self.always_online = not any(launcher.presence for launcher in self._launchers)
        self._detect_after = ticks(server.detect_after)
        self._numbers = np.zeros(fleet.clients, np.int64)
        self._views = self._numbers.data, self.busy.data
        """Single entries are quicker to reach through these than through NumPy."""
        self._flights: dict[int, Flight] = {}
        self._timed: set[Flight] = set()
        """The flights that wait for a timeout. That of a cancelled job stays in SimPy's queue, and does not count."""
        self._joining: dict[int, list[Flight]] = {}
        """The flights whose transfers begin in this instant, and depend on each other through their windows."""
        self._news: list[Job] = []
        self._bytes = self._energy = self._money = 0.0
        self._server_power, self._meters = server.power, [each.idle for each in self._launchers if each.idle]
        self._then: _Instant | None = None

    def start(self, jobs: Iterable[Job]) -> None:
        """Send jobs, now, to clients that are online and idle. Their ids rise."""
        numbers, busy = self._views
        for job in jobs:
            client = job.client = int(job.client)
            job.start = self.now
            if job.route != "backhaul":
                job.number = numbers[client]
                numbers[client] += 1
                busy[client] = True
            flight = self._flights[job.id] = self._launch(job)
            if len(flight.marks) > STAGES and flight.marks[-1] < flight.death and not flight.doomed:
                # Nothing can happen to it on the way, so its arrival is its only event.
                self._timed.add(flight)
                simpy.Timeout(self._env, flight.marks[-1] - self.now, flight).callbacks.append(self._arrive)
            else:
                self._go_on(flight, at_once=False)

    def cancel(self, job: Job) -> None:
        """End a job now and free its client. One that has died unnoticed stays `dropped`."""
        flight = self._flights[job.id]
        if job.fate is None:
            self._close(flight, "cancelled", self.now)
            for link in self._links:
                link.drop(job.id)
        self._timed.discard(flight)
        self._retire([job])

    def advance(self, until: int | None, or_still: bool = False) -> list[Job]:
        """Run to the next instant at which the server learns of some jobs' ends, and return those, arrivals first.

        With no such instant up to `until`, move the clock there. With no job that can ever end, and no `until` or
        `or_still`, leave the clock at the last event.
        """
        env, links, now, due = self._env, self._links, self.now, inf
        while True:
            while (then := env.peek()) == now:
                env.step()
            if links:
                due = self._divide()
            if news := self._news:
                self._news = []
                if len(news) > 1:
                    news.sort(key=lambda job: (job.fate != "arrived", job.id))
                self._retire(news)
                return news
            stop = until if until is not None and until < due else due
            if stop <= now or (not self._timed and due == inf and (until is None or or_still)):
                return []
            if stop < then:  # A link gets its timer only when it is next, since most events move its end.
                simpy.Timeout(env, (then := stop) - now)
            now = self.now = int(then)
            env.step()
            if now == due:
                for link in links:
                    if link.due == now:
                        link.ring()

    def _divide(self) -> float:
        """Share out the links once an instant's events are over. Gives the next tick at which one is due, if any."""
        if self._joining:
            joining, self._joining = self._joining, {}
            for stage, flights in joining.items():
                self._network.join(flights, stage, self.now)
        due = NEVER
        for link in self._links:
            link.divide()
            if link.due < due:
                due = link.due
        return due if due < NEVER else inf

    def online(self, clients: np.ndarray | None = None) -> np.ndarray:
        """Whether each of these clients, or each of all, is online now."""
        return self._online(np.arange(self.fleet.clients) if clients is None else np.asarray(clients), self.now)

    def next_online(self, clients: np.ndarray) -> int | None:
        """The first tick at which one of these offline clients comes online; None if none ever does."""
        times = (presence.next_online(own, self.now) for presence, _, own in self._by_group(np.asarray(clients)))
        first = min(times, default=NEVER)
        return first if first < NEVER else None

    def totals(self) -> Usage:
        """Bytes, joules and money so far, jobs in flight and idling included."""
        flights = (flight.usage(self.now, flight.unsent()) for flight in self._flights.values())
        return self._sum(self._settled(), flights)

    def remember(self) -> None:
        """Keep this instant for `remembered`, at a cost that does not grow with the jobs in flight."""
        self._then = _Instant(self.now, next(reversed(self._flights), -1), self._settled(), [], {})
        for link in self._links:
            link.remember()

    def remembered(self) -> Usage:
        """What `totals` gave at the last `remember`, bit for bit."""
        then = self._then
        assert then
        flights = sorted((*then.retired, *self._flights.values()), key=lambda flight: flight.job.id)
        flights = [flight for flight in flights if flight.job.id <= then.last_job]
        for flight in flights if self._links else ():
            self._keep_unsent(flight)
        return self._sum(then.settled, (flight.usage(then.time, then.unsent.get(flight)) for flight in flights))

    def _keep_unsent(self, flight: Flight) -> None:
        """Call this before a flight's place on a shared link changes."""
        if (then := self._then) and flight.job.id <= then.last_job and flight not in then.unsent:
            then.unsent[flight] = flight.unsent(remembered=True)

    def _settled(self) -> tuple[float, float, float]:
        """The totals without the jobs in flight."""
        energy = self._energy + (self._server_power or 0) * self.now / NS
        for meter in self._meters:
            energy += meter.joules(self.now)
        return self._bytes, energy, self._money

    def _sum(self, settled: tuple[float, float, float], flights: Iterable[tuple[float, float, float]]) -> Usage:
        moved, energy, money = settled
        for usage in flights:
            moved, energy, money = moved + usage[0], energy + usage[1], money + usage[2]
        has_power = self.fleet.has_power or self._server_power is not None
        return moved, energy if has_power else None, money if self.fleet.has_price else None

    def snapshot(self) -> dict[str, Any]:
        """The state, as plain data and the jobs in flight. What follows from the seed is left out."""
        served = np.flatnonzero(self._numbers)
        return {
            "now": self.now,
            "totals": (self._bytes, self._energy, self._money),
            "numbers": (served, self._numbers[served]),
            "meters": [meter.snapshot() for meter in self._meters],
            "connections": self._connections.snapshot(),
            "flights": [(flight.job, flight.snapshot()) for flight in self._flights.values()],
            "held": [self._network.snapshot(flight) for flight in self._flights.values() if self._network.has_tree],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a snapshot, in a world that has not been used."""
        self.advance(state["now"])
        self._bytes, self._energy, self._money = state["totals"]
        served, numbers = state["numbers"]
        self._numbers[served] = numbers
        for meter, stretch in zip(self._meters, state["meters"], strict=True):
            meter.restore(stretch)
        self._connections.restore(state["connections"])
        for job, saved in state["flights"]:
            flight = self._flights[job.id] = self._launch(job)
            flight.restore(saved)
            if job.route != "backhaul":
                self.busy[job.client] = True
            self._go_on(flight, at_once=False)
        for flight, held in zip(self._flights.values(), state["held"], strict=False):
            self._network.restore(flight, held)

    def _launch(self, job: Job) -> Flight:
        if job.route == "backhaul":
            return self._launchers[bisect_right(self._firsts, self.fleet.cell_part(job.client).first) - 1].relay(job)
        return self._launchers[bisect_right(self._firsts, job.client) - 1].launch(job)

    def _arrive(self, timeout: simpy.Event) -> None:
        flight: Any = timeout.value
        if flight in self._timed:
            self._timed.remove(flight)
            self._close(flight, "arrived", flight.marks[-1])
            self._news.append(flight.job)

    def _wake(self, timeout: simpy.Event) -> None:
        flight: Any = timeout.value
        if flight in self._timed:
            self._timed.remove(flight)
            self._go_on(flight)

    def _go_on(self, flight: Flight, at_once: bool = True) -> None:
        """Take a job to its next wait. Its flight has all that this needs, at any point of its life."""
        job, now = flight.job, self.now
        while True:
            known = flight.paused[0] if flight.paused else flight.waits_until or flight.marks[-1]
            due = (known if known < flight.death else flight.death) if job.end is None else job.end + self._detect_after
            if due > now or not at_once:
                if due < NEVER:
                    self._timed.add(flight)
                    simpy.Timeout(self._env, due - now if due > now else 0, flight).callbacks.append(self._wake)
                return
            if job.fate:
                break
            if known > due:
                self._close(flight, "dropped", due)
            elif flight.paused:
                flight.plan()
            elif (stage := len(flight.marks) - 1) < flight.stages:
                if self._then:
                    self._keep_unsent(flight)
                if now < flight.death:
                    if flight.left or not flight.windowed[stage]:
                        flight.send(stage, now)
                    else:
                        self._joining.setdefault(stage, []).append(flight)
                    return
                self._close(flight, "dropped", now)
            elif flight.doomed:
                self._close(flight, "dropped", due)
            else:
                self._close(flight, "arrived", due)
                break
        self._news.append(job)

    def _off_link(self, job: int, left: int) -> None:
        """A transfer leaves its shared links at its end, after each burst, and at each change of its rate."""
        flight = self._flights[job]
        if self._then:
            self._keep_unsent(flight)
        flight.sent(left, self.now)
        self._go_on(flight)

    def _close(self, flight: Flight, fate: Fate, time: int) -> None:
        flight.close(fate, time, self.fleet.has_power, self.fleet.has_price)
        if self._network.has_tree:
            self._network.close(flight)

    def _retire(self, jobs: list[Job]) -> None:
        then, busy = self._then, self._views[1]
        for job in jobs:
            flight = self._flights.pop(job.id)
            if then and job.id <= then.last_job:
                then.retired.append(flight)
            if job.route != "backhaul":
                busy[job.client] = False
            if job.cell is not None:
                self._network.leave(job.cell)
            self._bytes += job.bytes_down + job.bytes_up
            self._energy += job.energy or 0.0
            if flight.idle_power and job.end is not None:
                self._energy -= flight.idle_power * (job.end - job.start) / NS
            self._money += job.money or 0.0

    def _online(self, clients: np.ndarray, time: int) -> np.ndarray:
        if len(self._launchers) == 1 and (only := self._launchers[0].presence):
            return only.online(clients, time)
        online = np.ones(len(clients), bool)
        for presence, places, own in self._by_group(clients):
            online[places] = presence.online(own, time)
        return online

    def _by_group(self, clients: np.ndarray) -> Iterator[tuple[Presence, np.ndarray, np.ndarray]]:
        """For each group that comes and goes: where its members stand in `clients`, and their indices in the group."""
        for part, launcher in zip(self.fleet.parts, self._launchers, strict=True):
            if launcher.presence:
                places = np.flatnonzero((clients >= part.first) & (clients < part.first + part.count))
                if places.size:
                    yield launcher.presence, places, clients[places] - part.first


def online_counts(fleet: Fleet, seed: int, times: Iterable[int]) -> np.ndarray:
    """How many clients are online at each of these ticks."""
    world, everyone = World(fleet, Server(), seed, payload=1), np.arange(fleet.clients)
    return np.array([world._online(everyone, int(time)).sum() for time in times], np.int64)
