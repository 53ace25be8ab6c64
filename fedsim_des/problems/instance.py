"""One seed's data, dealt to the clients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.problems.fields import Fields

Task = Literal["classification", "regression", "quadratic"]


@dataclass(frozen=True)
class Split:
    """Some rows of a data set. Seeds share `x` and `y`; only the indices are their own."""

    x: Any
    """An array or `SparseRows` of samples: floats of the problem's dtype, or int64 tokens. Images are (c, h, w)."""
    y: NDArray
    """Classes 0..outputs-1 as int64 (one a row, or a position), 0 or 1 for each label, or floats (rows, outputs)."""
    rows: NDArray[np.int64]
    clients: NDArray[np.int64] | None = None
    """For held-out rows: the client of each of `rows`, or -1 for one that takes no part. See `Instance.owners`."""


class Moments(NamedTuple):
    """What `standardize` takes off a sample, and then divides it by."""

    mean: NDArray[np.float64]
    scale: NDArray[np.float64]
    fill: NDArray[np.float64] | None = None
    """What `impute` puts in each feature's gaps, before that."""


class InputEncoding(NamedTuple):
    """How a sample, as the user's data has it, becomes an input of the model."""

    shape: tuple[int, ...]
    pixels: bool = False
    """It is divided by 255."""
    channels_last: bool = False
    """Its last axis goes first."""

    def arrange(self, x: NDArray) -> NDArray:
        if self.channels_last:
            return np.ascontiguousarray(np.moveaxis(x.reshape(len(x), *self.shape[1:], self.shape[0]), 3, 1))
        return x.reshape(len(x), *self.shape)


class Provenance(NamedTuple):
    """What ties an instance to the user's data. `kept` has a key for each of that data's own splits."""

    kept: dict[str, NDArray[np.bool_]]
    """Which of the user's rows are in the arrays."""
    layout: InputEncoding
    shared_bytes: int
    """The size of the arrays before any scaling."""


@dataclass(frozen=True, eq=False)
class Instance:
    """The data that one run trains and is scored on."""

    train: Split
    """Its `rows` are ordered by client."""
    offsets: NDArray[np.int64]
    """Client i holds `train.rows[offsets[i]:offsets[i + 1]]`."""
    shares: NDArray[np.float64]
    """Each client's weight in the objective. They sum to 1, and an empty client's is 0."""
    task: Task
    """For `quadratic`, a row of `x` is (2, d): the diagonal a and the centre b of the loss sum(a (w - b)^2) / 2."""
    outputs: int
    test: Split | None = None
    validation: Split | None = None
    class_names: Sequence[Any] | None = None
    """The label, as the data writes it, of each class."""
    client_names: Sequence[Any] | None = None
    """Under the `natural` partition, the data's name for each client."""
    feature_names: Sequence[str] | None = None
    """For a table, the column behind each input; `column=value` for a category."""
    moments: Moments | None = None
    origin: Provenance | None = None
    multilabel: bool = False
    """Whether each of the `outputs` is a label of its own, which a row has or lacks."""
    ignored: int = -100
    """The loss's `ignore_index`: a label that marks padding, as -100 always does."""
    fields: Fields = ()
    """If samples are dicts, the values that a row of `x` holds."""

    @property
    def nbytes(self) -> int:
        """The memory that its arrays take, including those that it shares with other seeds."""
        splits = filter(None, (self.train, self.test, self.validation))
        arrays = [self.offsets, self.shares, *(array for s in splits for array in (s.x, s.y, s.rows))]
        return sum({id(array): array.nbytes for array in arrays}.values())

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @property
    def classes(self) -> int:
        """How many values one label can take."""
        return 2 if self.multilabel else self.outputs

    @property
    def is_sequential(self) -> bool:
        """Whether the inputs are tokens, or the labels sequences."""
        tagged = self.task == "classification" and self.train.y.ndim > 1 and not self.multilabel
        return tagged or self.train.x.dtype.kind != "f"

    @property
    def samples(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def owners(self, split: str) -> NDArray[np.int64]:
        """The client of each of the `rows` of `train`, `validation` or `test`; -1 for one that takes no part."""
        if split == "train":
            return np.repeat(np.arange(len(self.samples)), self.samples)
        return getattr(self, split).clients

    def rows_of(self, client: int) -> NDArray[np.int64]:
        return self.train.rows[self.offsets[client] : self.offsets[client + 1]]
