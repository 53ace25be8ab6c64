"""A group's clients in one run: what each job of theirs has to do, and what it costs."""

import math
from collections.abc import Callable
from typing import Any

from fedsim_des.core.units import NS
from fedsim_des.world.curves import NEVER
from fedsim_des.world.draws import fold, uniform
from fedsim_des.world.fleet import Part
from fedsim_des.world.flight import STAGES, Flight
from fedsim_des.world.job import Job
from fedsim_des.world.link import SharedLink
from fedsim_des.world.profiles import Curves, Profile
from fedsim_des.world.values import unit

Links = tuple[SharedLink | None, ...]
"""For each stage, the server's link that it uses."""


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


class Devices:
    """Turns a job's declared size into the work of its stages."""

    def __init__(self, part: Part, seed: int, payload: float, links: Links) -> None:
        group = part.group
        self.first, self.links = part.first, links
        self.presence = part.presence(seed)
        self._delays = _Values(part, seed, "latency", "download", "compute", "speed", "upload")
        self._power = group.power and _Values(part, seed, "power_download", "power_compute", "power_upload")
        self._price = group.price and _Values(part, seed, "price_per_byte", "price_per_second")
        self._payload, self._compute_unit = payload, unit(group.compute)
        self._down_is_rate, self._up_is_rate = group.is_rate("download"), group.is_rate("upload")
        self._stragglers, self._straggler_key = group.stragglers, part.site("stragglers", seed).run_key()
        self._dropout, self._dropout_key = group.dropout, part.site("dropout", seed).run_key()
        curves = [_curves(part, name, seed) if name else None for name in ("", "download", "speed", "", "upload")]
        self._curves = curves if any(curves) else None
        self._steady = not (any(curves) or any(links))

    def launch(self, job: Job) -> Flight:
        """The flight of a job that has its number and start. It depends on nothing else that has happened."""
        index = job.client - self.first
        latency, down, compute, speed, up = self._delays.of(index, job.number)
        if self._compute_unit == "s/step":
            compute *= job.steps
        elif self._compute_unit == "s/sample":
            compute *= job.samples
        elif not job.steps:
            compute = 0.0
        if (slow := self._stragglers) and uniform(fold(self._straggler_key, job.client), job.number) < slow.probability:
            compute *= slow.slowdown
        work = [
            latency * NS,
            _ticks(job.size_down, down) if self._down_is_rate else job.size_down / self._payload * down * NS,
            _ticks(compute, speed),
            latency * NS,
            _ticks(job.size_up, up) if self._up_is_rate else job.size_up / self._payload * up * NS,
        ]
        flight = Flight(job, work, self.links)
        if self._curves:
            flight.curves = [curves and curves(index) for curves in self._curves]
        if self._dropout:
            self._doom(flight, fold(fold(self._dropout_key, job.client), job.number))
        if self._power:
            flight.power = self._power.of(index, job.number)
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
        elif uniform(key, 0) < self._dropout.probability:
            nominal = [min(flight.nominal(stage, flight.job.start), NEVER) for stage in range(STAGES)]
            rest, stage = uniform(key, 1) * sum(nominal), 0
            while rest > nominal[stage] and stage < STAGES - 1:
                rest -= nominal[stage]
                stage += 1
            flight.doomed, flight.stages = True, stage + 1
            flight.fraction = min(rest / nominal[stage], 1) if rest else 0.0


def _curves(part: Part, name: str, seed: int) -> Curves | None:
    value = getattr(part.group, name)
    return value.curves(part.site(f"{name} profile", seed)) if isinstance(value, Profile) else None


def _ticks(amount: float, rate: float) -> float:
    if rate:
        return amount / rate * NS
    return math.inf if amount else 0.0
