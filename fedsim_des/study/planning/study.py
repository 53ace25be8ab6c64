"""A scenario, checked whole: every sweep point, every method, every setting to be tuned."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from fedsim_des.core.errors import InputError, collected_notes
from fedsim_des.core.options import own_components, plain
from fedsim_des.core.usercode import seeded_globals
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import Model, RunEnded
from fedsim_des.federation.simulation import Simulation
from fedsim_des.scenario.loading import Point
from fedsim_des.scenario.schema import Scenario
from fedsim_des.study.planning.memory import Footprint
from fedsim_des.study.planning.setup import prepare
from fedsim_des.study.planning.tuning import Search, searches


@dataclass(frozen=True)
class Study:
    points: list[Point]
    searches: list[Search]
    worker_bytes: int
    """An estimate of the memory that one worker needs."""

    @classmethod
    def of(cls, points: list[Point], timing_only: bool = False, device: str = "cpu") -> "Study":
        found, most = [], 0
        for point in points:
            with collected_notes() as notes:
                setup = prepare(point, timing_only)
            footprint = Footprint.of(setup)
            for search in searches(point, replace(setup, notes=(*setup.notes, *notes))):
                with point.origin.located("methods", search.name):
                    most = max(most, footprint.worker_bytes(search, device))
                    _try_out(search)
                found.append(search)
        _check_sweep_matters(points, found)
        return cls(points, found, most)

    @property
    def scenario(self) -> Scenario:
        """The first point. Its name and its seeds are those of all."""
        return self.points[0].scenario

    def text(self) -> str:
        """The scenario with every default filled in, as YAML that runs the same study again."""
        scenario = self.scenario
        data: dict[str, Any] = {key: value for key, value in plain(scenario).items() if value not in ({}, "")}
        data["clients"] = data.get("clients") or self.searches[0].setup.setting.clients
        if any(search.grid for search in self.searches):
            return _yaml(data)
        del data["tune"]
        # A swept key must still find its place, so a sweep keeps `defaults` and `methods` as they were written.
        if not scenario.sweep:
            data.pop("defaults", None)
            data["methods"] = {str(search.name): plain(search.candidates[0][1]) for search in self.searches}
        return _yaml(data)


def _check_sweep_matters(points: list[Point], found: list[Search]) -> None:
    """Runs that are the same must not be labelled as different."""
    seen: dict[str, Point] = {}
    for index, point in enumerate(points if len(points) > 1 else ()):
        own = found[index * len(point.methods) : (index + 1) * len(point.methods)]
        shared = {key: value for key, value in point.scenario if key not in ("defaults", "methods", "sweep")}
        twin = seen.setdefault(repr(plain([shared, [search.candidates for search in own]])), point)
        if keys := [key for key, value in point.values.items() if value != twin.values[key]]:
            cause = f"{twin.values[keys[0]]} and {point.values[keys[0]]} give the same runs"
            with point.origin.located("sweep", keys[0]):
                raise InputError(f"{cause}: does every method set this key itself, or tune it?")


def _try_out(search: Search) -> None:
    method, setup, seed = search.candidates[0][1], search.setup, search.setup.scenario.seeds[0]
    if not own_components(method):
        return
    world = setup.fleet(seed), setup.instance(seed), Model(np.zeros(setup.setting.layout.size))
    fed = Federation(Simulation(setup.setting, method.seams(), *world, seed, Rows()))
    try:
        with seeded_globals(seed, "trial draw"):
            method.try_out(fed)
    except InputError:
        raise
    except (Exception, RunEnded):
        return  # Code that fails is left to its run, which reports the traceback.


def _yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(data, text)
    return text.getvalue()
