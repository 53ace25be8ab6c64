"""A group's clients in one run: what each job of theirs has to do, and what it costs."""

import math
from collections.abc import Callable
from typing import Any

from fedsim_des.core.units import NS
from fedsim_des.world.connections import Connections, TcpFlight
from fedsim_des.world.curves import NEVER, Product
from fedsim_des.world.draws import fold, uniform
from fedsim_des.world.fleet import LINKS, Part
from fedsim_des.world.flight import Flight
from fedsim_des.world.idle import IdleMeter
from fedsim_des.world.job import Job
from fedsim_des.world.link import SharedLink
from fedsim_des.world.profiles import Curves, Profile
from fedsim_des.world.stages import DELAYS, STAGES

Links = tuple[SharedLink | None, ...]
"""For each stage, the server's link that it uses."""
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

    def __init__(self, part: Part, seed: int, payload: float, links: Links, connections: Connections) -> None:
        group = part.group
        self.first, self.links = part.first, links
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
        self._steady = not (any(curves) or any(links))
        self._down_is_rate, self._up_is_rate = map(group.is_rate, LINKS)
        # A link that is left out is the server's alone, if that has a limit.
        self._server_down, self._server_up = (
            math.inf if links[stage] and getattr(group, name) == 0 else 0 for name, stage in LINKS.items()
        )
        sized = self._down_is_rate or self._up_is_rate or self._server_down or self._server_up
        self._sender, self._connections = group.transport.sender() if sized else None, connections

    def launch(self, job: Job) -> Flight:
        """The flight of a job that has its number and start. Of the past, it depends only on its connection."""
        index = job.client - self.first
        delays, slowdown = self._delays.of(index, job.number), 1.0
        if (slow := self._stragglers) and uniform(fold(self._straggler_key, job.client), job.number) < slow.probability:
            slowdown = slow.slowdown
        delays[_OVERHEAD] = job.handling if job.protocol else delays[_OVERHEAD] + job.handling
        work = self._work(
            delays, job.steps, job.samples, job.forward, job.size_down, job.size_up, self._payload, slowdown
        )
        curves = [curves and curves(index) for curves in self._curves] if self._curves else _NO_CURVES
        if (sender := self._sender) and (work[0] or sender.loss):
            down = delays[1] if self._down_is_rate else self._server_down
            up = delays[5] if self._up_is_rate else self._server_up
            flight: Flight = TcpFlight(job, work, self.links, curves, sender, [0, down, 0, 0, 0, up], self._connections)
        else:
            flight = Flight(job, work, self.links, curves)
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
