"""Saving a group's state without pickle: arrays as safetensors, and the structure around them as JSON.

Reading one imports nothing and calls no constructor: it only fills in dataclasses and named tuples whose classes are
already loaded. An object that is held twice, such as a model that many jobs started from, is saved once.
"""

import dataclasses
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import reduce
from typing import Any

import numpy as np
import safetensors.numpy

from fedsim_des.core.options import Options

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_SCALARS = frozenset({type(None), bool, int, float, str})


class UnsavableError(TypeError):
    """A method's state holds something that a checkpoint cannot."""


def dumps(tree: Any) -> bytes:
    writer = _Writer()
    root = writer.write(tree)
    structure = json.dumps([writer.nodes, root], separators=(",", ":")).encode()
    return safetensors.numpy.save(writer.arrays | {"structure": np.frombuffer(structure, np.uint8)})


def loads(data: bytes) -> Any:
    arrays = safetensors.numpy.load(data)
    nodes, root = json.loads(arrays["structure"].tobytes())
    built: list[Any] = []

    def read(item: Any) -> Any:
        return built[item[0]] if isinstance(item, list) else item

    for kind, detail, items in nodes:
        built.append(_build(kind, detail, [read(item) for item in items], arrays))
    return read(root)


class _Writer:
    """Lists nodes children first. A child is a JSON scalar, or `[index]` for an earlier node."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.seen: dict[int, tuple[Any, list[int] | None]] = {}

    def write(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, None
            kind, detail, items = self.split(value)
            self.nodes.append((kind, detail, [item if type(item) in _SCALARS else self.write(item) for item in items]))
            self.seen[id(value)] = value, [len(self.nodes) - 1]
        if (reference := self.seen[id(value)][1]) is None:
            raise UnsavableError(f"a {type(value).__name__} that refers back to itself")
        return reference

    def split(self, value: Any) -> tuple[str, Any, Any]:
        kind = type(value)
        if dataclasses.is_dataclass(kind) or isinstance(value, Options):
            names = list(vars(value)) if hasattr(value, "__dict__") else [f.name for f in dataclasses.fields(kind)]
            return "record", [_name(kind), names], [getattr(value, name) for name in names]
        if kind in _SEQUENCES.values():
            return kind.__name__, None, value
        if kind in _MAPPINGS.values() or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
            factory = value.default_factory.__name__ if kind is defaultdict else None
            return kind.__name__, factory, [*value, *value.values()]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            self.arrays[name := str(len(self.arrays))] = np.asarray(value, order="C")
            return "array" if isinstance(value, np.ndarray) else "scalar", name, ()
        if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
            return "generator", value.bit_generator.state, ()
        if kind is deque:
            return "deque", value.maxlen, value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "named", _name(kind), value
        if isinstance(value, float | str):
            return "text" if isinstance(value, str) else "number", value, ()
        raise UnsavableError(f"a {kind.__name__}")


def _build(kind: str, detail: Any, items: list[Any], arrays: dict[str, np.ndarray]) -> Any:
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind in _MAPPINGS or kind == "defaultdict":
        pairs = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        return defaultdict(_FACTORIES[detail], pairs) if detail else _MAPPINGS[kind](pairs)
    match kind:
        case "record":
            return _record(_find(detail[0]), dict(zip(detail[1], items, strict=True)))
        case "named":
            return tuple.__new__(_find(detail), items)
        case "array" | "scalar":
            return arrays[detail].copy() if kind == "array" else arrays[detail][()]
        case "deque":
            return deque(items, detail)
        case "generator":
            bits = np.random.PCG64(0)
            bits.state = detail
            return np.random.Generator(bits)
    return detail


def _record(kind: Any, values: dict[str, Any]) -> Any:
    if issubclass(kind, Options):
        return kind.model_construct(**values)
    if not dataclasses.is_dataclass(kind):
        raise ValueError(f"{kind} is not a dataclass")
    record = object.__new__(kind)  # type: ignore[arg-type]
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def _name(kind: type) -> str:
    if "<locals>" in kind.__qualname__:
        raise UnsavableError(f"a {kind.__name__}, whose class is defined inside a function")
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str) -> Any:
    module, _, qualified = name.partition(":")
    return reduce(lambda holder, part: vars(holder)[part], qualified.split("."), sys.modules[module])
