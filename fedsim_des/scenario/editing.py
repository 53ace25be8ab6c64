"""Changing a scenario's data before it is validated: `extends`, `--set`, sweep points and tuning trials."""

from collections.abc import Mapping
from typing import Any

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import Component, Options, is_name
from fedsim_des.scenario.document import Map, Seq


def merge(base: Any, over: Any, key: str = "") -> Any:
    """`over` laid on `base`. Mappings merge key by key, `null` removes a key, and another `kind` starts afresh."""
    if not isinstance(over, Mapping):
        return over
    merged = as_map(base)
    another_kind = any(name in over and over[name] != merged.get(name, over[name]) for name in ("kind", "algorithm"))
    another_target = key == "target" and not over.keys() <= {*merged, "sustain"}
    if (another_kind and key != "defaults") or another_target:
        merged = Map()
    for name, value in over.items():
        if value is None and name in merged:
            del merged[name]
        else:
            merged[name] = merge(merged.get(name), value, name)
    merged.places.update(getattr(over, "places", {}))
    return merged


def assign(scenario: Mapping, dotted: str, value: Any, place: str) -> Map:
    """A copy of the scenario with the value at a dotted key replaced. A list takes an index or a group's name."""
    parts = dotted.split(".")
    if not all(parts):
        raise InputError(f"{place}: '{dotted}' is not a key such as `stop.rounds`")
    if parts[0] == "methods" and len(parts) > 2 and isinstance(methods := scenario.get("methods"), Mapping):
        name, rest = _split_key(methods, parts[1:], "methods")
        if name not in methods:
            raise InputError(f"{place}: {unknown('method', name, methods)}")
        # Changing one option of an inherited component keeps its other options.
        inherited = as_map(scenario.get("defaults"))
        if len(rest) > 1 and rest[0] not in as_map(methods[name]) and rest[0] in inherited:
            scenario = _assign(scenario, ["methods", name, rest[0]], inherited[rest[0]], place, "")
    return _assign(scenario, parts, value, place, "")


def _assign(node: Any, parts: list[str], value: Any, place: str, parent: str) -> Any:
    if not parts:
        return value
    copy: Any
    key: Any
    if isinstance(node, list | tuple):
        copy, key, rest = Seq(node), _index(node, parts[0], place), parts[1:]
        child = copy[key]
    else:
        copy = as_map(node, "algorithm" if parent == "method" else "kind")
        key, rest = _split_key(copy, parts, parent)
        child = copy.get(key)
    if not rest or child is None:
        copy.places[key] = place
    copy[key] = _assign(child, rest, value, place, "method" if parent == "methods" else key)
    if copy[key] is None and child is not None:
        del copy[key]
    return copy


def _split_key(mapping: Mapping, parts: list[str], parent: str) -> tuple[str, list[str]]:
    """The next key, which may itself hold dots, and the parts after it."""
    for length in range(len(parts), 1, -1):
        if (key := ".".join(parts[:length])) in mapping or parent in ("sweep", "tune"):
            return key, parts[length:]
    return parts[0], parts[1:]


def _index(items: list | tuple, part: str, place: str) -> int:
    names = {str(name): index for index, item in enumerate(items) if (name := as_map(item).get("name"))}
    if part.isdecimal() and int(part) < len(items) and part not in names:
        return int(part)
    if part not in names:
        raise InputError(f"{place}: {unknown('list entry', part, [*names, *map(str, range(min(len(items), 9)))])}")
    return names[part]


def as_map(value: Any, kind_key: str = "kind") -> Map:
    """A fresh mapping for anything that stands for one: a bare name, or options built in Python."""
    if isinstance(value, Options):
        kind = {value.kind_key: type(value)} if isinstance(value, Component) else {}
        return Map(kind | {key: item for key, item in value if key in value.model_fields_set})
    if callable(value) or is_name(value):
        return Map({kind_key: value})
    return Map(value if isinstance(value, Mapping) else ())
