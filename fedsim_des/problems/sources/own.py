"""Data from the user's own code: a function, a torch Dataset, or arrays."""

import inspect
import sys
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import cloudpickle
import numpy as np
from pydantic import PrivateAttr

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import plain
from fedsim_des.core.usercode import Loading, check_keywords, locate, reference_to, seeded_globals
from fedsim_des.problems.dataset import Raw, Samples, joined
from fedsim_des.problems.fields import packed
from fedsim_des.problems.sources.arrays import as_array, as_inputs, from_named_arrays
from fedsim_des.problems.sources.base import DataSource, Stored
from fedsim_des.problems.sources.items import LABELS, is_streamed, labelled, stacked

_FORMS = (
    "a list, dict or generator with an (x, y) pair or a Dataset for each client; one pair of arrays (x, y); "
    "one Dataset; or {'train': ..., 'test': ...} with any of these"
)


class OwnData(Stored):
    """The user's function, class or object. A function is also given `clients` and `seed`, if it names them."""

    code: Any
    """The data, or what makes it."""
    reference: str
    """The name under which a scenario finds the code."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Keyword arguments for the code. A `path` is relative to the scenario file."""

    _loading: Loading = PrivateAttr(default_factory=Loading)
    _run: dict[str, int] = PrivateAttr(default_factory=dict)

    @classmethod
    def wrap(cls, code: Any, options: dict[str, Any]) -> Self:
        """Share `options` between the code, which has first claim, and this source."""
        if _yields_clients(code):
            raise ValueError("an iterator can be read only once: give the function that makes it, or a list")
        source = cls(code=code, reference=reference_to(code))
        taken = source._parameters
        ours = {key: value for key, value in options.items() if key in Stored.model_fields and key not in taken}
        theirs = {key: value for key, value in options.items() if key not in ours}
        check_keywords(theirs, taken, f"option of {source.reference}:", Stored.model_fields)
        if isinstance(theirs.get("path"), str | Path):
            theirs["path"] = locate(theirs["path"])
        return cls(code=source.code, reference=source.reference, options=theirs, **ours)

    def __plain__(self) -> Any:
        ours = {key: value for key, own in Stored.model_fields.items() if (value := getattr(self, key)) != own.default}
        return {"kind": self.reference, **plain(ours | self.options)} if ours or self.options else self.reference

    def for_run(self, clients: int | None, seed: int) -> Self | None:
        run = {key: value for key, value in {"clients": clients, "seed": seed}.items() if key in self._run_keys}
        if None in run.values():
            return None
        source = self.model_copy()
        source._run = run  # type: ignore[assignment]
        return source

    @property
    def per_seed(self) -> bool:
        return super().per_seed or "seed" in self._run_keys

    def preloaded(self) -> Self:
        return self if self._run_keys else super().preloaded()

    def paths(self) -> list[Path]:
        path = self.options.get("path")
        return [path] if isinstance(path, Path) and path.is_file() else []

    def read(self) -> Raw:
        try:
            had_torch = "torch" in sys.modules
            with seeded_globals(self._run.get("seed", 0), "own data"):
                raw = _as_raw(self.code(**self.options, **self._run) if callable(self.code) else self.code)
        except InputError as error:
            raise InputError(f"{self.reference}: {error}") from error
        except Exception as error:
            raise InputError(f"{self.reference} failed: {type(error).__name__}: {error}") from error
        # Code that imports torch as it runs has drawn from a generator that could not be seeded.
        return raw if had_torch == ("torch" in sys.modules) else self.read()

    def _identity(self) -> Hashable:
        return id(self.code), cloudpickle.dumps(self.options)

    def _cache_key(self) -> Hashable:
        return self._loading.name, *self._run.items()

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.code).parameters if callable(self.code) else {}

    @property
    def _run_keys(self) -> set[str]:
        return ({"clients", "seed"} & self._parameters.keys()) - self.options.keys()


def _as_raw(data: Any) -> Raw:
    if isinstance(data, Mapping) and any(hasattr(data.get(key), "shape") for key in ("x", "X", "x_train", "X_train")):
        return from_named_arrays(data, "the result")
    splits = data if isinstance(data, Mapping) and "train" in data else {"train": data}
    if others := splits.keys() - {"train", "test"}:
        raise InputError(unknown("split", others.pop(), ("train", "test")))
    splits = {name: list(split) if _yields_clients(split) else split for name, split in splits.items()}
    clients = _per_client(splits["train"])
    position = {name: place for place, name in enumerate(clients or ())}
    test = None if splits.get("test") is None else _split(splits["test"], position)
    return Raw(_split(splits["train"], position), test, None if clients is None else list(clients))


def _yields_clients(data: Any) -> bool:
    return isinstance(data, Iterator) and not is_streamed(data)


def _are_columns(data: Any) -> bool:
    """Whether it is a dict of the arrays of the inputs and of the labels."""
    return isinstance(data, Mapping) and any(hasattr(data.get(key), "shape") for key in LABELS)


def _per_client(data: Any) -> Mapping[Any, Any] | None:
    if _are_columns(data):
        return None
    return dict(enumerate(data)) if isinstance(data, list) else data if isinstance(data, Mapping) else None


def _split(data: Any, position: dict[Any, int]) -> Samples:
    if (clients := _per_client(data)) is None:
        if isinstance(data, tuple) and not (data and (hasattr(data[0], "shape") or isinstance(data[0], Mapping))):
            raise InputError(f"a tuple must be a pair of arrays. Expected {_FORMS}")
        return _rows(data, "the data")
    parts = ((position.get(name, -1), _rows(part, f"client {name!r}")) for name, part in clients.items())
    filled = [replace(rows, client=np.full(len(rows.y), place)) for place, rows in parts if len(rows.y)]
    if not filled:
        raise InputError("no client has any rows")
    return joined(filled)


def _rows(data: Any, owner: str) -> Samples:
    if isinstance(data, Mapping):
        data = labelled(data, owner)
    elif not isinstance(data, tuple | list):
        data = _stacked(data, owner)
    if len(data) != 2:
        raise InputError(f"{owner} has {len(data)} parts, not x and y. Expected {_FORMS}")
    inputs, y = data[0], as_array(data[1])
    named = isinstance(inputs, Mapping)
    x, fields = packed({key: as_array(inputs[key]) for key in inputs}) if named else (as_inputs(inputs), ())
    if not x.ndim or not y.ndim or x.shape[0] != len(y):
        raise InputError(f"{owner} needs one y for each row of x, but their shapes are {x.shape} and {y.shape}")
    return Samples(x, y, fields=fields)


def _stacked(dataset: Any, owner: str) -> Any:
    if type(dataset).__name__ == "TensorDataset":
        return dataset.tensors
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    array = hasattr(dataset, "shape") and not hasattr(dataset, "features")  # Hugging Face's Dataset has both.
    if not (indexed or is_streamed(dataset)) or array or isinstance(dataset, str):
        raise InputError(f"{owner} is of type {type(dataset).__name__}. Expected {_FORMS}")
    return stacked(dataset, owner)


DataSource.wrapper = OwnData
