"""Reading a Dataset item by item. That happens once, so one whose items are random is refused."""

import random
import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.problems.sources.arrays import as_array

LABELS = ("labels", "label", "y", "targets", "target")
"""The keys under which a dict may hold its label."""
_READ_AGAIN = 32


def is_streamed(data: Any) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(data).__mro__)


def labelled(sample: Mapping[str, Any], owner: str) -> tuple[Any, Any]:
    """The inputs and the label in a dict."""
    if len(keys := [key for key in LABELS if key in sample]) != 1:
        found = ", ".join(map(str, sample))
        raise InputError(f"{owner} needs its label under just one of the keys {', '.join(LABELS)}, and has {found}")
    inputs = {key: value for key, value in sample.items() if key != keys[0]}
    return inputs["x"] if inputs.keys() == {"x"} else inputs, sample[keys[0]]


def stacked(dataset: Any, owner: str) -> tuple[Any, list[Any]]:
    """The inputs of all items, as a list or a dict of lists, and their labels."""
    before = _generators()
    items = _read(dataset, owner)
    if items and _changes(dataset, owner, items, drew=_generators() != before):
        raise InputError(
            f"{owner} gives other values each time it is read, as a random transform does. It is read only once, so "
            "training would meet a single draw: take the transform out, and give it as `problem.augment`"
        )
    for index, (x, _) in enumerate(items):
        if _shape(x) != _shape(items[0][0]):
            shapes = f"item {index} of {owner} has inputs of shape {_shape(x)}, and item 0 of {_shape(items[0][0])}"
            raise InputError(f"{shapes}. All must have one shape: pad sequences to one length")
    inputs, labels = [x for x, _ in items], [y for _, y in items]
    named = inputs and isinstance(inputs[0], dict)
    return {name: [x[name] for x in inputs] for name in inputs[0]} if named else inputs, labels


def _read(dataset: Any, owner: str) -> list[tuple[Any, Any]]:
    items = dataset if is_streamed(dataset) else map(dataset.__getitem__, range(len(dataset)))
    return [_pair(item, f"item {index} of {owner}") for index, item in enumerate(items)]


def _pair(item: Any, name: str) -> tuple[Any, Any]:
    """As copies, since a transform may work in place."""
    item = labelled(item, name) if isinstance(item, Mapping) else item
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"{name} is not a pair (x, y), nor a dict")
    x, y = item
    x = {key: as_array(x[key]).copy() for key in x} if isinstance(x, Mapping) else as_array(x).copy()
    return x, as_array(y).copy()


def _shape(x: Any) -> Any:
    return {name: value.shape for name, value in x.items()} if isinstance(x, dict) else x.shape


def _changes(dataset: Any, owner: str, items: list[tuple[Any, Any]], drew: bool) -> bool:
    """Some items are read again; all, if they `drew` from a global generator, as a rare change may hide among them."""
    if is_streamed(dataset):  # It may shuffle, or be used up.
        again = _read(dataset, owner)
        return len(again) == len(items) and Counter(map(_content, again)) != Counter(map(_content, items))
    count = max(len(items), _READ_AGAIN) if drew else min(2 * len(items), _READ_AGAIN)
    places = (place * len(items) // count for place in range(count))
    return any(_content(_pair(dataset[place], owner)) != _content(items[place]) for place in places)


def _content(item: tuple[Any, Any]) -> int:
    x, y = item
    return hash(tuple(array.tobytes() for array in (*(x.values() if isinstance(x, dict) else [x]), y)))


def _generators() -> Hashable:
    torch, (_, key, place, *_) = sys.modules.get("torch"), np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(key).tobytes(), place, torch and torch.get_rng_state().numpy().tobytes()
