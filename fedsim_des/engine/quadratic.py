"""The path for `quadratic` data, where a row is a diagonal a and a centre b, and its loss is sum(a (w - b)^2) / 2."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Loss
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.path import Batch, Path, Stack
from fedsim_des.engine.task import Task
from fedsim_des.problems.criterion import Criterion
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.problems.objective import Objective


def merged(rows: NDArray, weights: NDArray) -> NDArray[np.float64]:
    """The one row whose loss is the weighted sum of these rows' losses, up to a constant."""
    a, b = rows.astype(np.float64).swapaxes(0, 1)
    diagonal = weights @ a
    return np.stack([diagonal, np.divide(weights @ (a * b), diagonal, np.zeros_like(diagonal), where=diagonal != 0)])


class Quadratic(Path):
    recordable = True

    def __init__(self, objective: Objective, arrays: Arrays, criterion: Criterion, size: int) -> None:
        super().__init__(objective, arrays, criterion)
        self.size, self.uses_torch = size, arrays.xp is not np
        self._merged: WeakKeyDictionary[Instance, Instance] = WeakKeyDictionary()
        self.room = (2**20 if arrays.on_host else 2**30) // arrays.dtype.itemsize
        self.piece = max(16, self.room // size)

    def lanes(self, width: int) -> int:
        return max(1, self.room // ((2 * width + 4) * self.size))

    def simplify(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """An exact gradient needs only one merged row for each client."""
        return [
            task
            if isinstance(task.work, Loss) or task.work.batch_size or task.work.statistics - {"grad_norm"}
            else Task(self._merge(task.instance), task.seed, task.client, task.number, task.work)
            for task in tasks
        ]

    def _merge(self, instance: Instance) -> Instance:
        if (found := self._merged.get(instance)) is None:
            clients = np.arange(len(instance.shares))
            own = (instance.train.x[instance.rows_of(client)] for client in clients.tolist())
            x = np.array([merged(rows, np.ones(len(rows)) / max(len(rows), 1)) for rows in own], self.arrays.dtype)
            train, offsets = Split(x, clients, clients), np.arange(len(clients) + 1)
            found = self._merged[instance] = Instance(train, offsets, instance.shares, "quadratic", instance.outputs)
        return found

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Array = None, losses: bool = False, train: bool = True
    ) -> Array:
        found = self.outputs(at, batch.x) if losses else None
        slopes = at.flat[:, None] - batch.x[:, :, 1]
        slopes *= batch.x[:, :, 0]
        flat = into.flat
        if keep is not None:
            flat *= keep
        flat += slopes[:, 0] * batch.weights if slopes.shape[1] == 1 else (batch.weights[:, None] @ slopes)[:, 0]
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return (x[:, :, 0] * self.xp.square(at.flat[:, None] - x[:, :, 1])).sum(-1) / 2

    def losses(self, outputs: Array, y: Array) -> Array:
        return outputs
