"""A fleet's instance: the clients that one seed draws from the scenario's groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedsim_des.core.errors import InputError
from fedsim_des.core.operations import Operations
from fedsim_des.core.units import NS, parse_quantity
from fedsim_des.world.capacities import server_limits
from fedsim_des.world.cells import LATENCY, Cells
from fedsim_des.world.distributions import Drawn
from fedsim_des.world.draws import Site
from fedsim_des.world.groups import Alone, FleetSpec, Group, Server
from fedsim_des.world.levels import Key, Source
from fedsim_des.world.presence import Presence
from fedsim_des.world.profiles import Profile
from fedsim_des.world.stages import COMPUTE, DELAYS, DOWNLOAD, OVERHEAD, UPLOAD, Stages, quotients
from fedsim_des.world.values import Value, draw

__all__ = ["Fleet", "FleetSpec", "Group", "Server"]

LINKS = {"download": DOWNLOAD, "upload": UPLOAD}


@dataclass(frozen=True)
class Part:
    """The clients of one group."""

    group: Group
    name: str
    first: int
    count: int
    seed: int
    stages: Stages
    client_names: Sequence[Any] | None = None
    cells: Cells | None = None
    _lasting: dict[str, Drawn] = field(default_factory=dict)

    def site(self, purpose: str, run_seed: int | None = None) -> Site:
        run_seed = self.seed if run_seed is None else run_seed
        return Site(purpose, self.first, self.count, self.seed, run_seed, self.client_names)

    def presence(self, run_seed: int) -> Presence | None:
        model = self.group.availability
        if model is None or model.lasting:
            return self._lasting_presence
        return model.presence(self.site("availability", run_seed))

    @cached_property
    def _lasting_presence(self) -> Presence | None:
        model = self.group.availability
        return model.presence(self.site("availability")) if model else None

    def divides(self, name: str) -> bool:
        """Whether a larger value of this key makes a job shorter."""
        return name == "speed" or (name in ("compute", *LINKS) and self.group.is_rate(name))

    def base(self, name: str, value: Value | Profile, run_seed: int | None = None) -> Drawn:
        """A key's values, before any profile multiplies them."""
        if isinstance(value, Profile):
            value = parse_quantity(1, "", bare="") if value.base is None else value.base
        drawn = self._lasting.get(name) or draw(value, self.site(name, run_seed), self.divides(name))
        if not drawn.per_job:
            self._lasting[name] = drawn
        return drawn

    def typical(self, name: str, value: Value | Profile) -> np.ndarray:
        """A key's typical values, with those of its profile."""
        base = self.base(name, value).typical
        if not isinstance(value, Profile):
            return base
        means = value.means(self.site(f"{name} profile"))
        return base * means if self.divides(name) else quotients(base, means)

    def columns(self, typical: dict[str, np.ndarray]) -> dict[str, Any]:
        """The typical values under the names of the `clients` table, which tell their units."""
        columns: dict[str, Any] = {}
        optional = {"overhead": self.group.overhead, "power_idle": getattr(self.group.watts, "idle", 0)}
        unused = [name for name, value in optional.items() if value == 0]
        for name, values in typical.items():
            if name == "compute" and self.group.follows_model:
                _, per_step, per_sample = self.stages.units[0]
                if self.divides(name):
                    columns |= {"compute_rate": values, "compute_per_sample": quotients(per_sample, values)}
                else:
                    columns |= {"compute_per_step": per_step, "compute_per_sample": per_sample}
            elif name == "compute":
                columns[name + {"s/step": "_per_step", "s/sample": "_per_sample"}.get(self.group.compute_unit, "")] = (
                    values
                )
            elif name not in unused:
                columns[f"{name}_rate" if name in LINKS and self.divides(name) else name] = values
        return columns


class Fleet:
    """The clients that one seed draws. It never changes, so the runs of all methods share it."""

    def __init__(
        self,
        groups: tuple[Group, ...],
        clients: int,
        seed: int,
        client_names: Sequence[Any] | None = None,
        operations: Operations | None = None,
    ) -> None:
        self.clients, self.seed = clients, seed
        self.cells = 0
        """How many cells it has."""
        self.parts: list[Part] = []
        self.notes: list[str] = []
        """What the user should know, such as the records of a trace that were left out."""
        self._typical: list[dict[str, np.ndarray]] = []
        counts = _counts(groups, clients)
        for index, (group, first) in enumerate(zip(groups, accumulate(counts, initial=0), strict=False)):
            name = group.name or ("all" if len(groups) == 1 else f"group{index}")
            if counts[index] and group.follows_model and operations is None:
                key = "device" if group.compute is None else "compute"
                raise InputError(
                    "this makes compute time follow the model, so it needs a `problem`, even timing-only; "
                    "without one, give `compute` a time, such as 20ms/step",
                    (*_key(groups, index), key),
                )
            if counts[index]:
                cells = Cells(group.cell, self.cells, counts[index], seed) if group.cell else None
                self.cells += cells.count if cells else 0
                part = Part(group, name, first, counts[index], seed, Stages(group, operations), client_names, cells)
                self._add(part, _key(groups, index))
            else:
                self.notes.append(f"group '{name}' has no clients")
        self.notes = list(dict.fromkeys(self.notes))
        present = [part.group for part in self.parts]
        self.has_power = any(group.watts for group in present)
        self.notes += [
            f"group '{part.name}' has no `power`, nor has its device in the catalogue, so its energy counts as zero"
            for part in self.parts
            if self.has_power and part.group.device and not part.group.watts
        ]
        self.has_price = any(group.price for group in present)
        self.shares_links = any(group.cell and group.cell.has_limit for group in present)
        """Whether some clients share a cell's or a backhaul's capacity."""
        self.needs_payload = (
            self.shares_links
            or any(group.is_rate(link) for group in present for link in LINKS)
            or any(np.any(typical.get("price_per_byte", 0)) for typical in self._typical)
        )

    def _add(self, part: Part, key: Key) -> None:
        typical = {}
        for path, value in part.group.values().items():
            with _at(*key, *path):
                typical["_".join(path)] = part.typical("_".join(path), value)
                self._mention(value, getattr(value, "base", None))
        with _at(*key, "availability"):
            self._mention(part.group.availability)
            part.presence(part.seed)
        if cells := part.cells:
            for path, shared in cells.spec.values().items():
                with _at(*key, "cell", *path):
                    _ = cells.latency if path == LATENCY else cells.capacities(path, part.seed)
                    self._mention(shared, getattr(shared, "base", None))
        self.parts.append(part)
        self._typical.append(typical)

    def check(self, server: Server) -> None:
        """Read what the server's links follow, so that a fault in a trace is found before any run."""
        for key in ("ingress", "egress"):
            with _at("server", key):
                server_limits(value := getattr(server, key), key, self.seed, self.seed)
                self._mention(value, getattr(value, "base", None))
        self.notes = list(dict.fromkeys(self.notes))

    def _mention(self, *values: object) -> None:
        self.notes += [note for value in values if isinstance(value, Source) for note in value.notes()]

    def part_of(self, client: int) -> Part:
        return next(part for part in self.parts if client < part.first + part.count)

    def cell_of(self, client: int) -> int:
        """A client's cell, or -1 if its group has none."""
        part = self.part_of(client)
        return part.cells.first + (client - part.first) // part.cells.size if part.cells else -1

    def cell_part(self, cell: int) -> Part:
        return next(part for part in self.parts if part.cells and cell < part.cells.first + part.cells.count)

    def members(self, cell: int) -> range:
        """A cell's clients."""
        part = self.cell_part(cell)
        assert part.cells
        start = part.first + (cell - part.cells.first) * part.cells.size
        return range(start, min(start + part.cells.size, part.first + part.count))

    def columns(self) -> dict[str, np.ndarray]:
        """Each client's group and typical values, in seconds, bytes and watts; NaN where a group has no such value."""
        names = np.array([part.name for part in self.parts], object)
        columns = {"group": np.repeat(names, [part.count for part in self.parts])}
        for part, typical in zip(self.parts, self._typical, strict=True):
            cell = {"cell": part.cells.first + np.arange(part.count) // part.cells.size} if part.cells else {}
            for name, values in (cell | part.columns(typical)).items():
                column = columns.setdefault(name, np.full(self.clients, np.nan))
                column[part.first : part.first + part.count] = values
        if any(attacks := [part.group.attack is not None for part in self.parts]):
            columns["attacker"] = np.repeat(np.array(attacks, float), [part.count for part in self.parts])
        return columns

    def nominal_times(
        self, steps: ArrayLike, samples: ArrayLike, size_down: ArrayLike, size_up: ArrayLike, payload: ArrayLike
    ) -> np.ndarray:
        """Each client's mean seconds for a job, with the shared links to itself. Each argument may be per client."""
        job = steps, samples, size_down, size_up, payload
        return np.concatenate([sum(phases.values()) for _, phases, _ in self._nominal(*job)])

    def nominal_energy(self, *job: ArrayLike) -> np.ndarray:
        """Each client's joules for a job, given as to `nominal_times`."""
        return np.concatenate(
            [
                sum(_product(typical.get(f"power_{phase}", 0), time) for phase, time in phases.items())
                for typical, phases, _ in self._nominal(*job)
            ]
        )

    def nominal_money(self, *job: ArrayLike) -> np.ndarray:
        """Each client's price for a job, given as to `nominal_times`."""
        return np.concatenate(
            [
                typical.get("price_per_byte", 0) * size
                + _product(typical.get("price_per_second", 0), sum(phases.values()))
                for typical, phases, size in self._nominal(*job)
            ]
        )

    def step_times(self, batch: int) -> list[np.ndarray]:
        """For each group, its clients' typical seconds for a training step on this many samples."""
        return [
            part.stages.work([typical[name] for name in DELAYS], 1, batch, False, 0, 0, 1, 1, quotients)[COMPUTE] / NS
            for part, typical in zip(self.parts, self._typical, strict=True)
        ]

    def timed_clients(self) -> int:
        """How many clients' jobs take any time."""
        times = [sum(phases.values()) for _, phases, _ in self._nominal(1, 1, 1, 1, 1, ideal=True)]
        return int(np.count_nonzero(np.concatenate(times)))

    def _nominal(
        self, *job: ArrayLike, ideal: bool = False
    ) -> Iterator[tuple[dict[str, np.ndarray], dict[str, Any], np.ndarray]]:
        """For each group: its typical values, the seconds of each phase of the job, and the job's bytes."""
        for part, typical in zip(self.parts, self._typical, strict=True):
            own = slice(part.first, part.first + part.count)
            steps, samples, down, up, payload = (np.broadcast_to(each, self.clients)[own] for each in job)
            slow, sender = part.group.stragglers, None if ideal else part.group.transport.sender()
            stretch = 1 + slow.probability * (slow.slowdown - 1) if slow else 1
            delays = [typical[name] for name in DELAYS]
            work = part.stages.work(delays, steps, samples, False, down, up, payload, stretch, quotients)
            phases = {"compute": (work[OVERHEAD] + work[COMPUTE]) / NS}
            cells, latency = part.cells, typical["latency"]
            latency = latency + cells.by_client(cells.latency) if cells else latency
            for (link, stage), size in zip(LINKS.items(), (down, up), strict=True):
                moving, rate = work[stage] / NS, typical[link] if part.group.is_rate(link) else None
                if cells and np.isfinite(shared := cells.by_client(cells.typical[stage])).any():
                    moving = np.maximum(moving, quotients(size, shared))
                    left_out = shared if getattr(part.group, link) == 0 else None
                    rate = left_out if rate is None else np.minimum(rate, shared)
                if sender and rate is not None and (sender.loss or latency.any()):
                    moving = np.vectorize(cache(sender.typical), [float])(size, rate, 2 * latency)
                phases[link] = latency + moving
            yield typical, phases, down + up


def _product(factor: Any, time: Any) -> np.ndarray:
    """A factor of zero gives zero, even for an endless time."""
    return np.where(factor == 0, 0.0, time) * factor


@contextmanager
def _at(*key: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error), (*key, *error.key)) from error


def _key(groups: tuple[Group, ...], index: int) -> Key:
    return ("fleet",) if isinstance(groups, Alone) else ("fleet", index)


def _counts(groups: tuple[Group, ...], clients: int) -> list[int]:
    for index, group in enumerate(groups):
        if group.name is not None and group.name in (earlier.name for earlier in groups[:index]):
            raise InputError(f"two groups are named '{group.name}'", (*_key(groups, index), "name"))
    sizes = [group.count or (group.share or 0) * clients for group in groups]
    open_ended = [index for index, group in enumerate(groups) if group.count is None and group.share is None]
    if len(open_ended) > 1:
        raise InputError("needs a 'count' or a 'share': only one group can take the rest", _key(groups, open_ended[1]))
    rest = clients - sum(sizes)
    if open_ended and rest > 0:
        sizes[open_ended[0]] = rest
    elif abs(rest) > min(0.49, 0.005 * clients):
        last = max(index for index in range(len(groups)) if index not in open_ended)
        raise InputError(
            f"the groups' counts and shares come to {sum(sizes):g} clients, but the scenario has {clients}",
            (*_key(groups, last), "share" if groups[last].count is None else "count"),
        )
    counts = [int(size + 1e-9) for size in sizes]
    by_remainder = sorted(
        range(len(sizes)), key=lambda index: (groups[index].count is not None, counts[index] - sizes[index])
    )
    for index in by_remainder[: clients - sum(counts)]:
        counts[index] += 1
    return counts
