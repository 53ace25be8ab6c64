"""`quadratic` data in closed form. A row is a diagonal a and a centre b, and its loss is sum(a (w - b)^2) / 2."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Loss, Result, Vector
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context, Scored, Scores, Share, UnsuitedError
from fedsim_des.engine.blockwise.evaluation import GRADIENT, OBJECTIVE, Evaluator
from fedsim_des.engine.blockwise.primitives import Batch, Primitives, Stack
from fedsim_des.engine.blockwise.runner import Blockwise
from fedsim_des.engine.blockwise.splits import SplitReader
from fedsim_des.engine.task import BY_ROW, Task
from fedsim_des.problems.instance import Instance, Split


def merged(rows: NDArray, weights: NDArray) -> NDArray[np.float64]:
    """The one row whose loss is the weighted sum of these rows' losses, up to a constant."""
    a, b = rows.astype(np.float64).swapaxes(0, 1)
    diagonal = weights @ a
    return np.stack([diagonal, np.divide(weights @ (a * b), diagonal, np.zeros_like(diagonal), where=diagonal != 0)])


class ClosedForm(Blockwise):
    def __init__(self, context: Context) -> None:
        if context.instance.task != "quadratic":
            raise UnsuitedError
        super().__init__(context)
        arrays, size = self.arrays, context.instance.input_shape[-1]
        self.size, self.uses_torch = size, arrays.xp is not np
        self._merged: WeakKeyDictionary[Instance, Instance] = WeakKeyDictionary()
        self.room = (2**20 if arrays.on_host else 2**30) // arrays.dtype.itemsize
        self.piece = max(16, self.room // size)

    def lanes(self, width: int) -> int:
        return max(1, self.room // ((2 * width + 4) * self.size))

    @cached_property
    def evaluator(self) -> Evaluator:
        return QuadraticEvaluator(self)

    def run(self, tasks: Sequence[Task], share: Share) -> list[Result | None]:
        """An exact gradient needs only one merged row for each client."""
        simpler = [
            task
            if isinstance(task.work, Loss) or task.work.batch_size or task.work.statistics - {"grad_norm"}
            else Task(self._merge(task.instance), task.seed, task.client, task.number, task.work)
            for task in tasks
        ]
        return super().run(simpler, share)

    def _merge(self, instance: Instance) -> Instance:
        if (found := self._merged.get(instance)) is None:
            clients = np.arange(len(instance.shares))
            own = (instance.train.x[instance.rows_of(client)] for client in clients.tolist())
            x = np.array([merged(rows, np.ones(len(rows)) / max(len(rows), 1)) for rows in own], self.arrays.dtype)
            train, offsets = Split(x, clients, clients), np.arange(len(clients) + 1)
            found = self._merged[instance] = Instance(train, offsets, instance.shares, "quadratic", instance.outputs)
        return found

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        found = self.outputs(at, batch.x) if losses else None
        slopes = at.flat[:, None] - batch.x[:, :, 1]
        slopes *= batch.x[:, :, 0]
        if slopes.shape[1] == 1:
            self.xp.multiply(slopes[:, 0], batch.weights, out=out.flat)
        else:
            out.flat[:] = (batch.weights[:, None] @ slopes)[:, 0]
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return (x[:, :, 0] * self.xp.square(at.flat[:, None] - x[:, :, 1])).sum(-1) / 2

    def losses(self, outputs: Array, y: Array) -> Array:
        return outputs


class QuadraticEvaluator(Evaluator):
    """A weighted sum of quadratics is one quadratic, which is found once for each split."""

    def __init__(self, backend: Primitives) -> None:
        super().__init__(backend)
        self._sums: WeakKeyDictionary[SplitReader, tuple[Vector, Vector, float]] = WeakKeyDictionary()

    def score(
        self, points: Sequence[Scored], readers: Sequence[SplitReader], wanted: set[str], share: Share
    ) -> list[Scores]:
        results = []
        for (_, vector, _), reader in zip(points, readers, strict=True):
            if reader not in self._sums:
                rows = reader.split.x[reader.split.rows]
                diagonal, centre = merged(rows, reader.shares)
                least = (reader.shares @ (rows[:, 0] * (rows[:, 1] - centre) ** 2)).sum() / 2
                self._sums[reader] = diagonal, centre, float(least)
            diagonal, centre, least = self._sums[reader]
            offset = np.asarray(vector) - centre
            gradient = diagonal * offset
            loss = least + float(gradient @ offset) / 2
            results.append({GRADIENT: gradient, "loss": loss, OBJECTIVE: loss, f"loss{BY_ROW}": None})
        return results
