"""A scenario, checked whole: every sweep point, every method, every setting to be tuned."""

import io
import warnings
from dataclasses import dataclass, replace
from typing import Any

import psutil
from ruamel.yaml import YAML

from fedsim_des.core.errors import InputError, InputWarning
from fedsim_des.core.options import plain
from fedsim_des.scenario.loading import Point
from fedsim_des.scenario.schema import Scenario
from fedsim_des.study.setup import prepare
from fedsim_des.study.tuning import Search, searches

PROCESS_BYTES = 512 * 2**20
"""What a worker takes besides its data: Python, its libraries and the engine's caches."""
CLIENT_BYTES = 200


@dataclass(frozen=True)
class Study:
    points: list[Point]
    searches: list[Search]
    worker_bytes: int
    """An estimate of the memory that one worker needs."""

    @classmethod
    def of(cls, points: list[Point], timing_only: bool = False) -> "Study":
        found, most = [], 0
        for point in points:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", InputWarning)
                setup = prepare(point, timing_only)
            notes = [str(warning.message) for warning in caught if warning.category is InputWarning]
            for search in searches(point, replace(setup, notes=(*setup.notes, *notes))):
                with point.origin.located("methods", search.name):
                    most = max(most, _estimate_memory(search))
                found.append(search)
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


def _estimate_memory(search: Search) -> int:
    setup, setting = search.setup, search.setup.setting
    vectors = max(method.vectors_held(setting) for _, method in search.candidates) + 8
    vector_bytes = 0 if setting.timing_only else vectors * setting.parameters * setting.parameter_bytes
    seeds = search.arm(0).group_size(len(setup.scenario.seeds))
    # A checkpoint holds the vectors a second time.
    run_bytes = 2 * vector_bytes + CLIENT_BYTES * setting.clients
    needed = PROCESS_BYTES + setup.data_bytes * (seeds if setup.data_per_seed else 1) + seeds * run_bytes
    if needed > (total := psutil.virtual_memory().total):
        held = f"{vectors:,} vectors of {setting.parameters:,} parameters"
        advice = "lower `cohort` or `clients`, or choose a smaller `problem.model`"
        advice = f"it holds {held}: {advice}" if vector_bytes > setup.data_bytes else "use fewer `problem.data.samples`"
        raise InputError(f"needs about {needed / 2**30:,.1f} GiB, and this machine has {total / 2**30:.1f}; {advice}")
    return needed


def _yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(data, text)
    return text.getvalue()
