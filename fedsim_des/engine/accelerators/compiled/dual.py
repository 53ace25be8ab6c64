"""Many steps on few rows: train a wide first layer through its outputs on those rows.

Every gradient of the first weight W is a combination of the client's n rows X. So a plain descent keeps

    W = a start + b shift + M' X,

where a and b follow from the rate alone, and it is enough to follow the moves M and the outputs Z = W X'. A step reads
columns of Z, and changes Z as it would a weight whose inputs are rows of the Gram matrix X X'.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Descend, Vector
from fedsim_des.engine.accelerators.compiled.descents import Compiled, kernel
from fedsim_des.engine.accelerators.fused import blas
from fedsim_des.engine.backend import Context, UnsuitedError
from fedsim_des.engine.task import Task
from fedsim_des.problems.instance import Instance

_GRAM_BYTES = 2**27
_MOST_ROWS = 4096
_LOOK_UP, _CALLS = 100, 2**21
"""In multiplications that take as long: reading one output and noting its move, and a job's further calls."""


class Dual(Compiled):
    """The compiled kernel in that form, for the jobs on which it takes fewer multiplications."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.pays(1, 2**40):
            raise UnsuitedError
        self._grams: WeakKeyDictionary[Instance, dict[int, NDArray]] = WeakKeyDictionary()
        self._room = _GRAM_BYTES

    def takes(self, task: Task) -> bool:
        work, rows = task.work, len(task.instance.rows_of(task.client))
        if type(work) is not Descend or "grad_norm" in work.statistics:
            return False
        return self.pays(rows, work.steps * min(work.batch_size or rows, rows)) and super().takes(task)

    def move(self, task: Task, y: Vector, shift: Vector, x: NDArray, width: int, job: tuple) -> tuple[float, ...]:
        own, gram = self.rows(task, x)
        entered, moves = self.enter(y, own), np.zeros((len(own), self.units), np.float32)
        narrow_shift = self.enter(shift, own) if len(shift) else shift
        found = kernel().descend(*self.offsets(len(own), width).workspace(), entered, narrow_shift, gram, moves, *job)
        self.leave(y, shift, entered, moves, own, task.work)
        return found

    def pays(self, rows: int, read: int) -> bool:
        """By a count of multiplications for a job that reads so many samples, in which X X' serves two jobs."""
        dual = rows * self.inputs * (rows / 4 + 2 * self.units) + read * self.units * (rows + _LOOK_UP)
        return 0 < rows <= _MOST_ROWS and dual + _CALLS < 0.75 * 2 * read * self.units * self.inputs

    def rows(self, task: Task, x: NDArray) -> tuple[NDArray, NDArray]:
        """The client's X, and X X'."""
        rows, known = task.instance.rows_of(task.client), self._grams.setdefault(task.instance, {})
        own = x[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else x.take(rows, 0)
        if (gram := known.get(task.client)) is None:
            gram = own @ own.T
            if gram.nbytes <= self._room:
                known[task.client], self._room = gram, self._room - gram.nbytes
        return own, gram

    def enter(self, vector: Vector, own: NDArray) -> Vector:
        """The vector with Z in the place of W."""
        weight, rest = self._split(vector, self.inputs)
        entered = np.empty(self.units * len(own) + len(rest), vector.dtype)
        outputs, others = self._split(entered, len(own))
        blas.product(weight, own.T, outputs)
        others[:] = rest
        return entered

    def leave(self, y: Vector, shift: Vector, entered: Vector, moves: NDArray, own: NDArray, work: Any) -> None:
        """Move `y` from the start of a descent to its end."""
        (weight, rest), keep = self._split(y, self.inputs), np.float64(1 - work.lr * (self.l2 + work.prox))
        if keep != 1:
            weight *= np.float32(keep**work.steps)
        if len(shift):
            weight -= np.float32(work.lr * (keep ** np.arange(work.steps)).sum()) * self._split(shift, self.inputs)[0]
        weight += blas.product(moves.T, own, np.empty_like(weight))
        rest[:] = self._split(entered, len(own))[1]

    def _split(self, vector: Vector, inputs: int) -> tuple[NDArray, Vector]:
        return vector[: self.units * inputs].reshape(self.units, inputs), vector[self.units * inputs :]
