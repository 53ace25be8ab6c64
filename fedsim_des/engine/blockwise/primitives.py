"""The few operations from which jobs and scores are built. They work on lanes: one job, or one model, each."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Buffers
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Backend
from fedsim_des.engine.task import Task
from fedsim_des.problems.outputs import by_position, scores_in


class Stack(NamedTuple):
    """A vector for each lane."""

    flat: Array
    """(lanes, parameters)"""
    parts: Sequence[Array] = ()
    """Views of `flat`, one for each tensor of the model."""


def spans(shapes: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Where tensors of these shapes start and end in a vector."""
    return list(pairwise(accumulate(map(prod, shapes), initial=0)))


class Batch(NamedTuple):
    """Some rows for each lane, padded to one width. One lane of `x` may serve all."""

    x: Array
    """(lanes, width, ...)"""
    targets: Array
    """As `Primitives.encode` gave them."""
    weights: Array
    """(lanes, width): each sample's factor in the gradient, zero for padding."""
    filled: int
    """The rows of the first lane that are not padding."""


class Primitives(Backend):
    """It holds no state of a job, unless `begin` says so."""

    reads_sparse = False
    """Whether every batch's x must come from `gather`."""
    descent: Any = None
    """A subclass of `Descent` to take the steps."""
    least_lanes = 1
    """Fewer jobs than this are quicker one by one."""
    piece = 4096
    """The most rows of one lane that are taken at once."""

    def lanes(self, width: int) -> int:
        """The most lanes to take at once, with this many rows each."""
        raise NotImplementedError

    def scored_rows(self, lanes: int) -> int:
        """The rows to evaluate at once, for this many models."""
        raise NotImplementedError

    def heavy(self, width: int) -> bool:
        """Whether a gradient on this many rows is long enough for threads to gain."""
        return False

    def begin(self, tasks: Sequence[Task]) -> None:
        """Take on these jobs' buffers and random streams, in this thread."""

    def begin_evaluation(self, buffers: Buffers) -> None:
        """Take on one model's buffers, in this thread."""

    def buffers(self) -> Buffers:
        """The buffers as they are now. A model with buffers has one lane at a time."""
        return None

    def bind(self, flat: Array) -> Stack:
        return Stack(flat)

    def gather(self, lanes: Sequence[tuple[Any, NDArray]]) -> Array:
        """A batch's x from each lane's sparse data set and rows. Only they are made dense."""
        return self.arrays.put(np.stack([x[rows] for x, rows in lanes]))

    def encode(self, y: Array) -> Array:
        """Targets of shape (steps, lanes, width, ...), in the form that this backend reads at each step."""
        return y

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        """Write the gradient of the weighted losses into `out`.

        Returns the per-sample losses (lanes, width) if they are asked for.
        """
        raise NotImplementedError

    def outputs(self, at: Stack, x: Array) -> Any:
        """The model's outputs in evaluation mode, in the form that the next four methods read."""
        raise NotImplementedError

    def losses(self, outputs: Any, y: Array) -> Array:
        """Per-sample losses (lanes, width). This may overwrite `outputs`."""
        raise NotImplementedError

    def correct(self, outputs: Any, y: Array) -> Array:
        """How many of each sample's labels are right (lanes, width)."""
        raise NotImplementedError

    def as_module_gives(self, outputs: Any, lane: int) -> Any:
        """A copy of one lane's outputs, for the user's metrics."""
        raise NotImplementedError

    def scores(self, outputs: Any, y: Array, lane: int) -> NDArray:
        """A copy of one lane's outputs, with a row for each label or target."""
        scores = scores_in(self.as_module_gives(outputs, lane)).detach()
        return by_position(scores, self.arrays.tensor(y[lane]), self.criterion.classes_second).cpu().numpy().copy()

    def squared_norms(self, flat: Array) -> Array:
        return (np if self.xp is np else self.xp.linalg).vecdot(flat, flat)
