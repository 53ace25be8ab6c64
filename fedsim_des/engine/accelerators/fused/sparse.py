"""A first layer that reads sparse rows, so that a step costs as much as its minibatch has non-zeros."""

from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import PLAIN, Descend, Patch, Result, Vector
from fedsim_des.engine.accelerators.fused.dense import Fused
from fedsim_des.engine.accelerators.fused.layers import Dense, Parts
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context, Share, UnsuitedError
from fedsim_des.engine.blockwise.descent import Descent
from fedsim_des.engine.blockwise.primitives import Batch, Stack
from fedsim_des.engine.task import Task
from fedsim_des.problems.sparse import SparseRows


class Touched:
    """One lane's rows, over just the columns in which they have non-zeros."""

    ndim = 3

    def __init__(self, x: Any, rows: NDArray) -> None:
        from scipy.sparse import csr_array

        # A function of the seed may give data that is sparse enough for some seeds only.
        self.matrix = matrix = x.matrix[rows] if type(x) is SparseRows else csr_array(x[rows])
        self.shape = (1, *matrix.shape)
        self.columns: Any = slice(None)
        if matrix.nnz < matrix.shape[1]:
            self.columns, places = np.unique(matrix.indices, return_inverse=True)
            self.matrix = csr_array((matrix.data, places, matrix.indptr), (len(rows), len(self.columns)))

    @property
    def mT(self) -> Self:
        """`SparseInputs` knows which way it lies."""
        return self


class SparseInputs(Dense):
    """It writes the gradient of the touched columns alone."""

    def forward(self, parts: Parts, x: Touched, learn: bool) -> tuple[Array, Any]:
        out = np.ascontiguousarray((x.matrix @ parts[0][0].T[x.columns]).T)[None]
        if self.bias:
            out += parts[1]
        return out, x

    def gradient(self, kept: Touched, delta: Array, out: Parts) -> None:
        out[0][0].T[kept.columns] = kept.matrix.T @ delta[0].T
        if self.bias:
            delta.sum(2, keepdims=True, out=out[1])


class LazyDescent(Descent):
    """A plain step is `y = keep y - pull - lr (the data's gradient)`. Columns that it does not touch can wait.

    After d steps without a gradient, a weight w has become keep^d w - (1 + keep + ... + keep^(d-1)) pull.
    """

    def __init__(self, backend: Any, works: Sequence[Descend], tally: Any) -> None:
        super().__init__(backend, works, tally)
        (work,), objective = works, backend.objective
        self.lazy = work.optimizer in PLAIN and not (work.best or objective.penalty or tally.wants_norms)
        if not self.lazy:
            return
        self.keep = 1 - work.lr * (objective.l2 + work.prox)
        powers = np.float64(self.keep) ** np.arange(work.steps + 1)
        self.powers, self.sums = np.array([powers, np.cumsum(powers) - powers], objective.dtype)
        self.weight, self.rest = _split(self.y)
        self.done = np.zeros(len(self.weight), np.int64)
        """The steps that each column has had."""
        pull = self.shift
        if self.prox is not None:
            pull = (0 if pull is None else pull) - self.prox * self.anchor
        self.pulls = () if pull is None else _split(backend.bind(self.lr * pull))

    def step(self, pieces: Sequence[Batch]) -> None:
        self.lazy &= isinstance(pieces, list)  # A batch that comes in pieces, as all then do, touches most columns.
        if not self.lazy:
            return super().step(pieces)
        (batch,), backend = pieces, cast(Fused, self.backend)
        self._catch_up(columns := batch.x.columns)
        losses = Fused.gradient(backend, self.y, batch, self.bracket, self.tally.wants_losses)
        if losses is not None:
            self.tally.pending.append(losses)
        gradients = _split(self.bracket)
        for part, (values, at) in enumerate([(self.weight, columns), (self.rest, slice(None))]):
            moved = self.keep * values[at] - self.lr * gradients[part][at]
            values[at] = moved - self.pulls[part][at] if self.pulls else moved
        self.count += 1
        self.done[columns] = self.count

    def finish(self) -> None:
        if self.lazy:
            self._catch_up(slice(None))

    def _catch_up(self, columns: Any) -> None:
        if self.keep != 1:
            self.weight[columns] *= self.powers[self.count - self.done[columns], None]
        if self.pulls:
            self.weight[columns] -= self.sums[self.count - self.done[columns], None] * self.pulls[0][columns]


def _split(stack: Stack) -> tuple[NDArray, NDArray]:
    """Views of the first layer's weight, with a row for each input, and of all other parameters."""
    return stack.parts[0][0].T, stack.flat[0, stack.parts[0].size :]


class Sparse(Fused):
    """Dense layers on sparse data, for one job at a time on the host."""

    reads_sparse = True
    descent = LazyDescent

    def __init__(self, context: Context) -> None:
        if type(context.instance.train.x) is not SparseRows or context.arrays.xp is not np or context.objective.augment:
            raise UnsuitedError
        super().__init__(context)
        units, inputs = self.shapes[0]
        self.layers[0] = SparseInputs(self.arrays, inputs, units, self.layers[0].bias)
        self.piece = max(64, self.outer_room // 2 // (self.values - inputs))

    def run(self, tasks: Sequence[Task], share: Share) -> list[Result | None]:
        """One job at a time, so that a cohort's dense models are never all held."""
        results = []
        for task in tasks:
            (result,) = super().run([task], share)
            if result and task.takes_patch and type(work := task.work) is Descend:
                self._patch(result, work)
            results.append(result)
        return results

    def _patch(self, result: Result, work: Descend) -> None:
        """A column that no step touched has only decayed."""
        x = cast(Vector, result.x)
        scale = x.dtype.type(np.float64(1 - work.lr * self.objective.l2) ** work.steps)
        changed = np.flatnonzero(x != work.start * scale)
        if 4 * len(changed) < len(x):
            result.x, result.patch = None, Patch(scale, changed.astype(np.min_scalar_type(len(x))), x[changed])

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        out.parts[0][:] = 0
        return super().gradient(at, batch, out, losses, train)

    def gather(self, lanes: Sequence[tuple[Any, NDArray]]) -> Touched:
        (lane,) = lanes
        return Touched(*lane)

    def lanes(self, width: int) -> int:
        return 1

    def scored_rows(self, lanes: int) -> int:
        return min(self.piece, 8192)

    def heavy(self, width: int) -> bool:
        return False
