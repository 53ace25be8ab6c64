"""What a result folder says about the study in it, and how that differs from the study now asked for."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from fedsim_des.analysis.treatment import unequal_treatment
from fedsim_des.core.options import plain
from fedsim_des.core.tables import FORMAT_VERSION, swept_value
from fedsim_des.study.planning.plan import Case, Plan
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.storing.fingerprint import hashes, versions

Manifest = dict[str, Any]
_NO_EFFECT_ON_A_RUN = ("name", "description", "seeds", "defaults", "methods", "sweep", "tune")


def describe(plan: Plan) -> Manifest:
    first = plan.setups[0]
    points = {id(setup): _point(setup) for setup in plan.setups}
    for case in plan.cases.values():
        points[id(case.setup)]["methods"][case.name] = _method(case)
    holders = [holder for point in points.values() for holder in (point, *point["methods"].values())]
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": first.scenario.name,
        "timing_only": first.setting.timing_only,
        "exact_targets": True,
        "device": plan.device,
        "engine": plan.engine,
        "seeds": plan.seeds,
        "sweep": list(first.values),
        "points": list(points.values()),
        "notes": list(dict.fromkeys(note for case in plan.cases.values() for note in case.notes)),
        "versions": versions(),
        "hashes": {name: digest for holder in holders for name, digest in holder["hashes"].items()},
        "columns": plan.extra_columns,
    }
    return json.loads(json.dumps(manifest))


def retyped(old: Manifest, new: Manifest) -> Manifest:
    """`old` with its swept values as `new` writes them: 1 becomes 1.0 once 0.5 is swept too, and '1' beside 'full'."""
    if any(old.get(key) != new[key] for key in ("format_version", "sweep")):
        return old
    cells = {cell for point in new["points"] for cell in point["values"].items()}
    numbers = {(key, number): value for key, value in cells if isinstance(number := swept_value(value), int | float)}
    values = [{key: numbers.get((key, value), value) for key, value in p["values"].items()} for p in old["points"]]
    return old | {"points": [point | {"values": own} for point, own in zip(old["points"], values, strict=True)]}


def differences(old: Manifest, new: Manifest) -> Iterator[str]:
    """Why the runs in a folder are not runs of the new study. More seeds, methods or sweep values are no reason."""
    for key in ("format_version", "timing_only", "device", "engine", "versions", "sweep"):
        yield from _changes(key, old.get(key), new[key])
    if old.get("sweep") != new["sweep"]:
        return
    if dropped := sorted(set(old["seeds"]) - set(new["seeds"])):
        yield f"it also holds seeds {_short(dropped)}"
    points = {json.dumps(point["values"]): point for point in new["points"]}
    for point in old["points"]:
        if (now := points.get(json.dumps(point["values"]))) is None:
            yield f"it also holds the sweep point {point['values']}"
        else:
            yield from _point_differences(point, now)
    yield from _changes("columns", old.get("columns"), new["columns"])


def _point_differences(old: Manifest, new: Manifest) -> Iterator[str]:
    yield from _changes("", old["definition"], new["definition"])
    yield from _edits(old, new)
    for name, method in old["methods"].items():
        if name not in new["methods"]:
            yield f"it also holds the method '{name}'"
            continue
        now = new["methods"][name]
        yield from _changes(f"methods.{name}", method["tuning"], now["tuning"])
        # The same search on the same trials finds the same setting, so this can be asked before it has run.
        if not now["tuning"]:
            yield from _changes(f"methods.{name}", method["definition"], now["definition"])
            yield from _edits(method, now)


def _point(setup: Setup) -> Manifest:
    scenario, costs, target = setup.scenario, setup.setting.costs, setup.scenario.target
    definition = {key: value for key, value in scenario if key not in _NO_EFFECT_ON_A_RUN}
    return {
        "values": setup.values,
        "target": target and target.model_dump() | {"above": target.rises},
        "stop": scenario.stop.budgets(),
        "costs": {strategy: costs.base(strategy) for strategy in ("arbitrary", "random", "delegate")},
        **setup.names,
        "definition": plain(definition),
        "hashes": hashes(definition) | ({"the model's frozen base": setup.base_name} if setup.base_name else {}),
        "methods": {},
    }


def treatment_notes(cases: Iterable[Case]) -> list[str]:
    """Where the methods of a sweep point are not treated alike, as the summary will say."""
    points: dict[int, Manifest] = {}
    for case in cases:
        points.setdefault(id(case.setup), {})[case.name] = _treatment(case)
    return list(dict.fromkeys(note for methods in points.values() for note in unequal_treatment(methods)))


def _treatment(case: Case) -> Manifest:
    """A method's rules, its search, and the keys of `defaults` that its algorithm does not take."""
    # A method passes over these only where a choice of its own, such as `local_epochs`, takes their place.
    replaced = {"cohort", "over_selection", "local_steps", "local_epochs", "beta"} & type(
        case.method
    ).model_fields.keys()
    taken = {"algorithm", "tune", *replaced, *case.method.model_fields_set}
    ignored = [key for key in case.setup.scenario.defaults if key not in taken]
    if case.method.is_baseline:  # The keys that it passes over are those of federating.
        return case.method.describe() | {"tuning": case.tuning, "ignored_defaults": [], "baseline": True}
    return case.method.describe() | {"tuning": case.tuning, "ignored_defaults": ignored}


def _method(case: Case) -> Manifest:
    return _treatment(case) | {"definition": plain(case.method), "hashes": hashes(case.method)}


def _changes(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{key}.{index}", *pair)
    elif old != new:
        yield f"{key} was {_short(old)} and is now {_short(new)}"


def _edits(old: Manifest, new: Manifest) -> Iterator[str]:
    for name in old["hashes"] | new["hashes"]:
        if old["hashes"].get(name) != new["hashes"].get(name):
            yield f"{name} has changed"


def _short(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) < 80 else text[:77] + "..."
