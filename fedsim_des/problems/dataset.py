"""A whole data set: as a reader finds it, and as the engine can use it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.problems.fields import Fields
from fedsim_des.problems.instance import InputEncoding, Provenance, Task
from fedsim_des.problems.sparse import is_sparse


@dataclass(frozen=True, eq=False)
class Samples:
    """Samples, their labels and, where the data says, their clients."""

    x: Any
    """An array, or else a CSR matrix in a `Raw` and `SparseRows` in a `Dataset`."""
    y: NDArray
    client: NDArray | None = None
    fields: Fields = ()
    """If samples are dicts, the values that a row of `x` holds."""

    def __getitem__(self, index: NDArray) -> "Samples":
        return Samples(self.x[index], self.y[index], None if self.client is None else self.client[index], self.fields)


@dataclass(frozen=True, eq=False)
class Raw:
    """What a reader found, in the file's own types, labels and client names."""

    train: Samples
    test: Samples | None = None
    client_names: Sequence[Any] | None = None
    """If given, each `client` is already a position in it, or -1."""
    vocabulary: Sequence[str] | None = None
    """If given, `x` and `y` are both positions in it."""
    feature_names: Sequence[str] | None = None
    label_names: Sequence[str] | None = None
    """For a table, the column behind each column of `y`."""
    class_names: Sequence[str] | None = None
    """If given, each label is a position in it."""

    @classmethod
    def of(cls, splits: Iterable[Samples], vocabulary: Sequence[str] | None = None) -> Self:
        """From the training rows, and then the test rows if there are any."""
        train, *test = splits
        return cls(train, test[0] if test else None, vocabulary=vocabulary)


@dataclass(frozen=True)
class Needs:
    """What the model asks of the data."""

    dtype: str = "float32"
    task: Task | Literal["multilabel"] | None = None
    tokens: bool = False
    """Integer inputs stay integers."""
    images: bool = False
    """Samples become (channels, height, width) if they can."""
    unrounded: bool = False
    """Wide numbers stay float64, as standardising would show up the rounding of a large offset."""
    gaps: bool = False
    """Inputs may be NaN, as they will be filled in."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Arrays in the form that `Split` describes. A `client` is a position in `client_names`, or -1 for a stranger."""

    train: Samples
    task: Task
    outputs: int
    test: Samples | None = None
    validation: Samples | None = None
    client_names: Sequence[Any] | None = None
    class_names: Sequence[Any] | None = None
    feature_names: Sequence[str] | None = None
    layout: InputEncoding | None = None
    kept: dict[str, NDArray[np.bool_]] | None = None
    """Where `classes` left rows out: for `train` and `test`, which of the user's rows remain."""
    multilabel: bool = False

    def origin(self) -> Provenance:
        parts = {name: part for name in ("train", "validation", "test") if (part := getattr(self, name))}
        return Provenance(
            self.kept or {name: np.broadcast_to(True, len(part.y)) for name, part in parts.items()},
            self.layout or InputEncoding(self.train.x.shape[1:]),
            sum(part.x.nbytes + part.y.nbytes for part in parts.values()),
        )

    @property
    def classes(self) -> NDArray[np.int64] | None:
        """The class of each training row, if a row has just one."""
        return self.train.y if self.task == "classification" and self.train.y.ndim == 1 else None


def joined(parts: Sequence[Samples]) -> Samples:
    """The rows of all the parts, one after another."""
    check_fields(parts)
    if len(forms := {(p.x.shape[1:], p.y.shape[1:], p.x.dtype.kind == "U", p.y.dtype.kind == "U") for p in parts}) > 1:
        one, other = (f"x {x}{' text' * tx}, y {y}{' text' * ty}" for x, y, tx, ty in sorted(forms)[:2])
        raise InputError(f"all rows must have one shape and type, but some have {one} and some {other}")
    clients = [part.client for part in parts if part.client is not None]
    return Samples(
        _stacked([part.x for part in parts]),
        np.concatenate([part.y for part in parts]),
        np.concatenate(clients) if clients else None,
        parts[0].fields,
    )


def check_fields(parts: Sequence[Samples]) -> None:
    if len(forms := list(dict.fromkeys(part.fields for part in parts))) > 1:
        one, other = ({name: (shape, dtype or "float") for name, shape, dtype in form} for form in forms[:2])
        raise InputError(f"all rows must have the same inputs, but some have {one} and some {other}")


def _stacked(inputs: list[Any]) -> Any:
    if not any(map(is_sparse, inputs)):
        return np.concatenate(inputs)
    from scipy.sparse import csr_array, vstack

    return vstack(list(map(csr_array, inputs)), "csr")


def whole_if_possible(labels: list[NDArray]) -> list[NDArray]:
    """Text formats do not tell 3 from 3.0, so there labels are integers if they all can be."""
    if all(y.dtype.kind == "f" and (np.abs(y) < 2**53).all() and not (y % 1).any() for y in labels):
        return [y.astype(np.int64) for y in labels]
    return labels
