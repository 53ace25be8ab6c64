"""A group's clients in one run: what each job of theirs has to do, and what it costs."""

import math
from collections.abc import Callable
from typing import Any

from fedsim_des.core.units import NS
from fedsim_des.world.cells import KEYS
from fedsim_des.world.connections import Connections, TcpFlight
from fedsim_des.world.curves import NEVER, Product
from fedsim_des.world.draws import fold, uniform
from fedsim_des.world.fleet import LINKS, Part
from fedsim_des.world.flight import Flight
from fedsim_des.world.idle import IdleMeter
from fedsim_des.world.job import Job
from fedsim_des.world.network import Network
from fedsim_des.world.profiles import Curves, Profile
from fedsim_des.world.stages import DELAYS, DOWNLOAD, STAGES, UPLOAD

_NO_CURVES = (None,) * STAGES
_OVERHEAD = DELAYS.index("overhead")


class _Values:
    """Some keys' values for a job. Only the keys that differ between clients or jobs are looked up."""

    def __init__(self, part: Part, seed: int, *names: str) -> None:
        values = {"_".join(path): value for path, value in part.group.values().items()}
        self._constants = [0.0] * len(names)
        self._per_client: list[tuple[int, Callable[[int], Any]]] = []
        self._per_job: list[tuple[int, Callable[[int, int], float]]] = []
        for place, name in enumerate(names):
            drawn = part.base(name, values[name], seed)
            if drawn.per_job:
                self._per_job.append((place, drawn.per_job))
            elif drawn.typical.strides == (0,):
                self._constants[place] = drawn.typical.item(0)
            else:
                self._per_client.append((place, drawn.typical.item))

    def of(self, index: int, number: int) -> list[float]:
        values = self._constants.copy()
        for place, own in self._per_client:
            values[place] = own(index)
        for place, draw in self._per_job:
            values[place] = draw(index, number)
        return values


class Launcher:
    """Turns a job of one group into a flight."""

    def __init__(self, part: Part, seed: int, payload: float, network: Network, connections: Connections) -> None:
        group = part.group
        self.first, self._network, self._cells = part.first, network, part.cells
        if cells := part.cells:
            self._limits = {stage: [cells.capacities(key, seed) for key in keys] for stage, keys in KEYS.items()}
        links = self._links = network.direct
        self.presence = part.presence(seed)
        self._work, self._payload = part.stages.work, payload
        self._delays = _Values(part, seed, *DELAYS)
        self._power = group.watts and _Values(part, seed, "power_download", "power_compute", "power_upload")
        watts = part.base("power_idle", group.watts.idle, seed).typical if group.watts else None
        self._idle_watts = watts if watts is not None and watts.any() else None
        self.idle = None if self._idle_watts is None else IdleMeter(self._idle_watts, self.presence)
        self._price = group.price and _Values(part, seed, "price_per_byte", "price_per_second")
        self._stragglers, self._straggler_key = group.stragglers, part.site("stragglers", seed).run_key()
        self._dropout, self._dropout_key = group.dropout, part.site("dropout", seed).run_key()
        names = (), ("download",), (), ("speed", "compute"), (), ("upload",)
        curves = [_curves(part, seed, *own) for own in names]
        self._curves = curves if any(curves) else None
        self._steady = not (any(curves) or any(links) or cells)
        self._down_is_rate, self._up_is_rate = map(group.is_rate, LINKS)
        # A link that is left out is the shared ones' alone, if those have a limit.
        self._no_down, self._no_up = (getattr(group, name) == 0 for name in LINKS)
        self._sender, self._connections = group.transport.sender(), connections
        self._sized = self._down_is_rate or self._up_is_rate

    def launch(self, job: Job) -> Flight:
        """The flight of a job that has its number and start. Of the past, it depends only on its connection."""
        index = job.client - self.first
        delays, slowdown = self._delays.of(index, job.number), 1.0
        if (slow := self._stragglers) and uniform(fold(self._straggler_key, job.client), job.number) < slow.probability:
            slowdown = slow.slowdown
        links = self._links
        if cells := self._cells:
            job.cell = cells.first + index // cells.size
            links = self._network.enter(job, cells, self._limits)
            if job.route == "server":
                delays[0] += cells.latency.item(index // cells.size)
        delays[_OVERHEAD] = job.handling if job.protocol else delays[_OVERHEAD] + job.handling
        work = self._work(
            delays, job.steps, job.samples, job.forward, job.size_down, job.size_up, self._payload, slowdown
        )
        curves = [curves and curves(index) for curves in self._curves] if self._curves else _NO_CURVES
        down = delays[1] if self._down_is_rate else math.inf if self._no_down and links[DOWNLOAD] else 0
        up = delays[5] if self._up_is_rate else math.inf if self._no_up and links[UPLOAD] else 0
        if (sender := self._sender) and (work[0] or sender.loss) and (self._sized or down or up):
            flight: Flight = TcpFlight(job, work, links, curves, sender, [0, down, 0, 0, 0, up], self._connections)
        else:
            flight = Flight(job, work, links, curves)
        if self._dropout:
            self._doom(flight, fold(fold(self._dropout_key, job.client), job.number))
        if self._power:
            flight.power = self._power.of(index, job.number)
            if self._idle_watts is not None:
                flight.idle_power = self._idle_watts.item(index)
        if self._price:
            flight.price = self._price.of(index, job.number)
        flight.plan(self._steady)
        if self.presence:
            flight.death = min(flight.death, self.presence.leaves(index, job.start))
        return flight

    def relay(self, job: Job) -> Flight:
        """The flight of an edge server's own job, over its backhaul."""
        cells, sender, job.cell = self._cells, self._sender, job.client
        assert cells
        links, latency = self._network.enter(job, cells, self._limits), cells.latency.item(job.cell - cells.first) * NS
        work = [latency if job.size_down else 0, 0, job.handling * NS, 0, latency if job.size_up else 0, 0]
        rates = [0.0] * STAGES
        for stage, size in ((DOWNLOAD, job.size_down), (UPLOAD, job.size_up)):
            rates[stage] = math.inf if size and links[stage] else 0
        if sender and latency and any(rates):
            flight: Flight = TcpFlight(job, work, links, _NO_CURVES, sender, rates, self._connections)
        else:
            flight = Flight(job, work, links, _NO_CURVES)
        flight.plan()
        return flight

    def _doom(self, flight: Flight, key: int) -> None:
        assert self._dropout
        if mean := self._dropout.mean_time_to_failure:
            flight.death = flight.job.start + round(min(-mean * NS * math.log(uniform(key, 0)), NEVER))
        elif not flight.job.protocol and uniform(key, 0) < self._dropout.probability:
            start, nominal = flight.job.start, [0.0] * STAGES
            for stage in range(STAGES):
                nominal[stage] = min(flight.nominal(stage, start, start + round(sum(nominal))), NEVER)
            rest, stage = uniform(key, 1) * sum(nominal), 0
            while rest > nominal[stage] and stage < STAGES - 1:
                rest -= nominal[stage]
                stage += 1
            flight.doomed, flight.stages = True, stage + 1
            flight.fraction = min(rest / nominal[stage], 1) if rest else 0.0


def _curves(part: Part, seed: int, *names: str) -> Curves | None:
    """The product of those of these keys that follow a profile."""
    values = {name: getattr(part.group, name) for name in names}
    found = [
        value.curves(part.site(f"{name} profile", seed)) for name, value in values.items() if isinstance(value, Profile)
    ]
    if len(found) < 2:
        return found[0] if found else None
    return lambda index: Product(found[0](index), found[1](index))
