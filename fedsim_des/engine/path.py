"""A path is one way to compute a model's losses and gradients. It works on lanes: one job, or one model, each."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.task import Task
from fedsim_des.problems.criterion import Criterion
from fedsim_des.problems.objective import Objective


class Stack(NamedTuple):
    """A vector for each lane."""

    flat: Array
    """(lanes, parameters)"""
    parts: Sequence[Array] = ()
    """Views of `flat`, one for each tensor of the model."""
    scratch: Any = None
    """The path's own working memory."""


def spans(shapes: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Where tensors of these shapes start and end in a vector."""
    return list(pairwise(accumulate(map(prod, shapes), initial=0)))


class Batch(NamedTuple):
    """Some rows for each lane, padded to one width. One lane of `x` may serve all."""

    x: Array
    """(lanes, width, ...)"""
    targets: Array
    """As `Path.encode` gave them."""
    weights: Array
    """(lanes, width): each sample's factor in the gradient, zero for padding."""
    filled: int
    """The rows of the first lane that are not padding."""


class Path:
    """The base of all paths. It holds no state of a job, unless `begin` says so."""

    size: int
    """The number of trainable parameters."""
    uses_torch = True
    reads_apart = False
    """Whether a batch's x may be `blas.Apart`."""
    recordable = False
    """Whether a gradient runs none of the user's code, so that replaying its kernels is sure to repeat it."""
    least_lanes = 1
    """Fewer jobs than this are quicker one by one."""
    piece = 4096
    """The most rows of one lane that are taken at once."""

    def __init__(self, objective: Objective, arrays: Arrays, criterion: Criterion) -> None:
        self.objective, self.arrays, self.xp, self.criterion = objective, arrays, arrays.xp, criterion

    def lanes(self, width: int) -> int:
        """The most lanes to take at once, with this many rows each."""
        raise NotImplementedError

    def sweep_rows(self, lanes: int) -> int:
        """The rows to evaluate at once, for this many models."""
        raise NotImplementedError

    def heavy(self, width: int) -> bool:
        """Whether a gradient on this many rows is long enough for threads to gain."""
        return False

    def simplify(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Tasks with the same results that are quicker to compute."""
        return tasks

    def alone(self) -> "Path":
        """The path for a block of one lane, and for losses in evaluation mode."""
        return self

    def begin(self, tasks: Sequence[Task]) -> None:
        """Take on these jobs' buffers and random streams, in this thread."""

    def begin_evaluation(self, buffers: NDArray[np.float64] | None) -> None:
        """Take on one model's buffers, in this thread."""

    def buffers(self) -> NDArray[np.float64] | None:
        """The buffers as they are now. A model with buffers has one lane at a time."""
        return None

    def bind(self, flat: Array) -> Stack:
        return Stack(flat)

    def encode(self, y: Array) -> Array:
        """Targets of shape (steps, lanes, width, ...), in the form that this path reads at each step."""
        return y

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Array = None, losses: bool = False, train: bool = True
    ) -> Array:
        """Set `into` to `keep * into` plus the gradient of the weighted losses. `into` may be `at`.

        Returns the per-sample losses (lanes, width) if they are asked for.
        """
        raise NotImplementedError

    def outputs(self, at: Stack, x: Array) -> Any:
        """The model's outputs in evaluation mode, in the form that the next three methods read."""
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

    def squared_norms(self, flat: Array) -> Array:
        return (np if self.xp is np else self.xp.linalg).vecdot(flat, flat)

    def regulariser_gradient(self, flat: Array, out: Array) -> None:
        self.xp.multiply(flat, self.objective.l2, out=out)
        if self.objective.penalty:
            out += self.objective.penalty.gradient(flat, self.xp)
