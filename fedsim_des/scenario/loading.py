"""Finding a scenario, following `extends`, applying overrides, and validating each point of its sweep."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import plain
from fedsim_des.core.usercode import locate, one_loading
from fedsim_des.scenario.document import Map, read_file, read_value
from fedsim_des.scenario.editing import as_map, assign, merge
from fedsim_des.scenario.messages import Origin
from fedsim_des.scenario.methods import method_options
from fedsim_des.scenario.packaged import packaged
from fedsim_des.scenario.schema import Scenario

Source = str | PathLike | Mapping[str, Any] | Scenario
Overrides = Mapping[str, Any] | Iterable[str]
MAX_POINTS = 10_000
MAX_EXTENDS = 16
_UNSWEPT = ("name", "description", "seeds", "sweep", "extends")


@dataclass(frozen=True)
class Point:
    """The scenario at one combination of its swept values."""

    values: dict[str, Any]
    """As in the tables' columns."""
    scenario: Scenario
    methods: dict[str, Map]
    origin: Origin

    @property
    def self_contained(self) -> list[str]:
        """The methods that bring their own data and model."""
        return [name for name, own in self.methods.items() if Algorithm.find(own["algorithm"]).self_contained]


@one_loading()
def load(source: Source, overrides: Overrides = ()) -> list[Point]:
    """Every point of a scenario, validated. Without a sweep there is one."""
    data, name = _read(source)
    for key, value, place in _overrides(overrides):
        data = assign(data, key, value, place)
    origin = Origin(data, name)
    with origin.located("sweep"):
        sweep = _checked_sweep(data.get("sweep") or {})
    data = Map(data)
    data["sweep"] = sweep
    columns = {key: _column(values) for key, values in sweep.items()}
    points = []
    for indices in itertools.product(*(range(len(values)) for values in sweep.values())):
        swept = data
        for (key, values), index in zip(sweep.items(), indices, strict=True):
            swept = assign(swept, key, values[index], getattr(values, "places", {}).get(index, "sweep"))
        origin = Origin(swept, name)
        with origin.located():
            scenario = Scenario.model_validate(swept)
        at = {key: column[index] for (key, column), index in zip(columns.items(), indices, strict=True)}
        points.append(Point(at, scenario, method_options(scenario, origin), origin))
    return points


def find(name: str | PathLike, relative_to: Path | None = None) -> Path:
    """The file that a path, or the name of a packaged scenario, stands for."""
    path = Path(name) if relative_to is None else locate(Path(name), relative_to)
    if path.is_file():
        return path
    names = packaged()
    if (bare := str(name).removesuffix(".yaml") if relative_to else str(name)) in names:
        return names[bare]
    for file in (Path(f"{path}{suffix}") for suffix in (".yaml", ".yml")):
        if file.is_file():
            raise InputError(f"no such scenario file: {path}. Did you mean '{name}{file.suffix}'?")
    if Path(name).suffix or len(Path(name).parts) > 1:
        raise InputError(f"no such scenario file: {path}")
    raise InputError(f"no such file, and an {unknown('packaged scenario', name, names)}")


def _read(source: Source) -> tuple[Map, str]:
    if not isinstance(source, str | PathLike):
        if not isinstance(source, Mapping | Scenario):
            raise InputError(f"a scenario is a path, a name, a dict or a Scenario, not a {type(source).__name__}")
        return _extended(as_map(source), Path.cwd(), []), ""
    path = find(source)
    data = read_file(path)
    data.setdefault("name", path.stem)
    return _extended(data, path.parent, [path.resolve()]), str(path)


def _extended(data: Map, folder: Path, chain: list[Path]) -> Map:
    if "extends" not in data:
        return data
    with Origin(data, "").located("extends"):
        if not isinstance(data["extends"], str | PathLike):
            raise InputError("should be one scenario's path or name")
        path = find(data["extends"], folder)
        if path.resolve() in chain or len(chain) > MAX_EXTENDS:
            raise InputError(f"scenarios extend each other in a circle, or more than {MAX_EXTENDS} deep")
    own = Map(data)
    del own["extends"]
    return merge(_extended(read_file(path), path.parent, [*chain, path.resolve()]), own)


def _overrides(overrides: Overrides) -> Iterable[tuple[str, Any, str]]:
    if isinstance(overrides, Mapping):
        yield from ((key, value, f"set {key}") for key, value in overrides.items())
        return
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set {text}: expected KEY=VALUE, such as stop.rounds=100")
        yield key.strip(), read_value(value, f"--set {key}"), f"--set {key}"


def _checked_sweep(sweep: Any) -> Mapping[str, list]:
    sweep = checked_grid(sweep)
    for key in sweep:
        if key.partition(".")[0] in _UNSWEPT:
            raise InputError("this key cannot be swept", (key,))
    if (size := math.prod(map(len, sweep.values()))) > MAX_POINTS:
        raise InputError(f"this sweep has {size:,} points, and the limit is {MAX_POINTS:,}")
    return sweep


def checked_grid(grid: Any) -> Map:
    """Dotted keys with lists of different values; anything else is refused."""
    if not isinstance(grid, Mapping):
        raise InputError("should map dotted keys to lists of values")
    grid = Map(grid)
    for key, values in grid.items():
        if isinstance(values, np.ndarray | range):
            values = grid[key] = np.asarray(values).tolist()
        if not isinstance(values, list | tuple) or not values:
            raise InputError("should be a list of values; write a nested key with dots, as in `lr.initial`", (key,))
        if len(set(_column(values))) < len(values):
            raise InputError("a value is repeated, or two functions have the same name", (key,))
    return grid


def _column(values: Iterable[Any]) -> list[Any]:
    """Swept values as one Parquet column can hold them: as they are if they are alike, otherwise as text."""
    values = [plain(value) for value in values]
    types = set(map(type, values))
    if types in ({int}, {bool}):
        return values
    if types <= {int, float}:
        return [float(value) for value in values]
    return [value if isinstance(value, str) else json.dumps(value) for value in values]
