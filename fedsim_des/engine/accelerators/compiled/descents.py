"""Which descents the compiled kernel takes, and how they are handed to it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from itertools import compress
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from fedsim_des.core.work import PLAIN, Descend, Result, Vector
from fedsim_des.engine.accelerators.fused import layers
from fedsim_des.engine.accelerators.fused.dense import Fused
from fedsim_des.engine.backend import Backend, Context, Share, UnavailableError, UnsuitedError
from fedsim_des.engine.draws import job_positions
from fedsim_des.engine.task import Task
from fedsim_des.problems.sparse import SparseRows

_LARGEST_BATCH = 2**18
"""The values in a batch, over all layers. The kernel's tiles need them in cache; BLAS copes with more."""
_HEAVY = 2**27
"""The multiplications in some jobs' forward passes from which threads gain more than they cost to start."""
_NO_SHIFT, _NO_CLASSES, _NO_MATRIX = np.empty(0, f32), np.empty(0, np.int64), np.empty((0, 0), f32)


@cache
def kernel() -> Any:
    """Numba is slow to import, so it waits for the first job that needs it."""
    try:
        return import_module("fedsim_des.engine.accelerators.compiled.kernel")
    except Exception as error:
        raise UnavailableError from error


class Compiled(Backend):
    """Runs plain descents for a float32 chain of linear layers with ReLU between them, on the host."""

    complete = uses_torch = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if self.xp is not np or self.objective.dtype != "float32" or self.objective.loss or self.objective.penalty:
            raise UnsuitedError
        if self.objective.augment:
            raise UnsuitedError
        fused = context.once(Fused)
        kinds = [type(layer) for layer in fused.layers]
        if context.instance.multilabel or kinds != [layers.Dense, layers.ReLU] * (len(kinds) // 2) + [layers.Dense]:
            raise UnsuitedError
        self.size, self.products, self.widest = fused.size, fused.products, _LARGEST_BATCH // fused.values
        self.l2, self.shape = self.objective.l2, (self.size,)
        dense = [(layer.shapes[0][1], layer.values, layer.bias) for layer in fused.layers[::2]]
        self.inputs, self.units, _ = dense[0]
        self.offsets = lru_cache(4096)(lambda n, width: kernel().Offsets([(n, *dense[0][1:]), *dense[1:]], width))

    def run(self, tasks: Sequence[Task], share: Share) -> list[Result | None]:
        taken = list(map(self.takes, tasks))
        own: list[Any] = list(compress(tasks, taken))
        if not own:
            return [None] * len(tasks)
        heavy = len(own) * own[0].work.steps * (own[0].work.batch_size or 32) * self.products >= _HEAVY
        kernel()  # Before any thread starts.
        results = iter(share(self._descend, own, heavy))
        return [next(results) if took else None for took in taken]

    def takes(self, task: Task) -> bool:
        work, x = task.work, task.instance.train.x
        if type(work) is not Descend or work.optimizer not in PLAIN or work.best:
            return False
        if type(x) is SparseRows or not x.flags.c_contiguous:
            return False
        if self.criterion.masses(task.instance.train.y) is not None:  # The kernel knows no padding.
            return False
        return (work.batch_size or np.inf) <= self.widest or len(task.instance.rows_of(task.client)) <= self.widest

    def _descend(self, task: Task) -> Result:
        work: Any = task.work
        data, rows, wanted = task.instance.train, task.instance.rows_of(task.client), work.statistics
        x, y, shift = data.x.reshape(len(data.x), -1), np.array(work.start, f32), self._shift(work)
        if y.shape != self.shape or shift.shape not in (self.shape, (0,)):  # Compiled code checks no bounds.
            raise ValueError(f"a descent's vectors must have the model's shape, {self.shape}")
        labels = (data.y, _NO_MATRIX) if data.y.ndim == 1 else (_NO_CLASSES, data.y)
        positions, counts = job_positions(task, len(rows))
        job = *labels, rows, positions, counts, work.steps, float(work.lr), self.l2, float(work.prox), bool(wanted)
        found = self.move(task, y, shift, x, positions.shape[1], job)
        result = Result(y)
        for name in wanted:
            setattr(result, name, found[("loss", "squared_loss", "grad_norm").index(name)])
        return result

    def move(self, task: Task, y: Vector, shift: Vector, x: NDArray, width: int, job: tuple) -> tuple[float, ...]:
        """Take `y` to the end of the descent, and give its statistics."""
        return kernel().descend(*self.offsets(self.inputs, width).workspace(), y, shift, x, _NO_MATRIX, *job)

    def _shift(self, work: Descend) -> Vector:
        """All that a step adds to the gradient whatever the iterate: the shift, and the anchor's pull."""
        shift = work.shift
        if work.prox:
            pull = work.prox * (work.start if work.anchor is None else work.anchor)
            shift = -pull if shift is None else shift - pull
        return _NO_SHIFT if shift is None else np.ascontiguousarray(shift, f32)
