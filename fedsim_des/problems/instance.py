"""One seed's data, dealt to the clients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Task = Literal["classification", "regression", "quadratic"]


@dataclass(frozen=True)
class Split:
    """Some rows of a data set. Seeds share `x` and `y`; only the indices are their own."""

    x: NDArray
    """Samples along the first axis: floats of the problem's dtype, or int64 tokens. Images are (channels, h, w)."""
    y: NDArray
    """Classes 0..outputs-1 as int64 (one a row, or one a position of a sequence), or floats (rows, outputs)."""
    rows: NDArray[np.int64]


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
    def samples(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def rows_of(self, client: int) -> NDArray[np.int64]:
        return self.train.rows[self.offsets[client] : self.offsets[client + 1]]
