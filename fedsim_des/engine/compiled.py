"""Which descents the compiled loop takes, and how they are handed to it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy import float32 as f32

from fedsim_des.core.work import Descend, Result, Vector
from fedsim_des.engine import layers
from fedsim_des.engine.descent import is_affine
from fedsim_des.engine.draws import job_positions
from fedsim_des.engine.dual import Dual
from fedsim_des.engine.fused import Fused
from fedsim_des.engine.path import Path
from fedsim_des.engine.task import Task

_LARGEST_BATCH = 2**18
"""The values in a batch, over all layers. The loop's tiles need them in cache; BLAS copes with more."""
_HEAVY = 2**27
"""The multiplications in some jobs' forward passes from which threads gain more than they cost to start."""
_loop = cache(lambda: import_module("fedsim_des.engine.loop"))
"""Numba is slow to import, so it waits for the first job that needs it."""
_NO_SHIFT, _NO_CLASSES, _NO_MATRIX = np.empty(0, f32), np.empty(0, np.int64), np.empty((0, 0), f32)


class Compiled:
    """Runs plain descents for a float32 chain of linear layers with ReLU between them, on the host."""

    def __init__(self, path: Fused) -> None:
        self.path = path
        self.l2, self.shape, self.widest = path.objective.l2, (path.size,), _LARGEST_BATCH // path.values
        linear = [(layer.shapes[0][1], layer.values, layer.bias) for layer in path.layers[::2]]
        self.inputs, self.dual = linear[0][0], Dual(*linear[0][:2])
        self._layout = lru_cache(4096)(lambda n, width: _loop().Offsets([(n, *linear[0][1:]), *linear[1:]], width))

    @classmethod
    def of(cls, path: Path) -> "Compiled | None":
        """The loop if the model is one that it knows."""
        objective = path.objective
        if not isinstance(path, Fused) or path.xp is not np or objective.dtype != "float32":
            return None
        kinds = [type(layer) for layer in path.layers]
        known = kinds == [layers.Linear, layers.ReLU] * (len(kinds) // 2) + [layers.Linear]
        return cls(path) if known and not (objective.loss or objective.penalty) else None

    def takes(self, task: Task) -> bool:
        work = task.work
        if type(work) is not Descend or not is_affine(self.path, work) or not task.instance.train.x.flags.c_contiguous:
            return False
        if self.path.criterion.masses(task.instance.train.y) is not None:  # The loop knows no padding.
            return False
        return (work.batch_size or np.inf) <= self.widest or len(task.instance.rows_of(task.client)) <= self.widest

    def heavy(self, tasks: Sequence[Any]) -> bool:
        return len(tasks) * tasks[0].work.steps * (tasks[0].work.batch_size or 32) * self.path.products >= _HEAVY

    def run(self, task: Task) -> Result:
        work: Any = task.work
        data, rows, wanted = task.instance.train, task.instance.rows_of(task.client), work.statistics
        x, y, shift = data.x.reshape(len(data.x), -1), np.array(work.start, f32), self._shift(work)
        if y.shape != self.shape or shift.shape not in (self.shape, (0,)):  # Compiled code checks no bounds.
            raise ValueError(f"a descent's vectors must have the model's shape, {self.shape}")
        labels = (data.y, _NO_MATRIX) if data.y.ndim == 1 else (_NO_CLASSES, data.y)
        positions, counts = job_positions(task, len(rows))
        width, descend = positions.shape[1], _loop().descend
        job = *labels, rows, positions, counts, work.steps, float(work.lr), self.l2, float(work.prox), bool(wanted)
        if "grad_norm" in wanted or not self.dual.pays(len(rows), work.steps * width):
            found = descend(*self._layout(self.inputs, width).workspace(), y, shift, x, _NO_MATRIX, *job)
        else:
            own, gram = self.dual.rows(task, x)
            entered, moves = self.dual.enter(y, own), np.zeros((len(rows), self.dual.units), f32)
            narrow_shift = self.dual.enter(shift, own) if len(shift) else shift
            found = descend(*self._layout(len(rows), width).workspace(), entered, narrow_shift, gram, moves, *job)
            self.dual.leave(y, shift, entered, moves, own, work, self.l2)
        result = Result(y)
        for name in wanted:
            setattr(result, name, found[("loss", "squared_loss", "grad_norm").index(name)])
        return result

    def _shift(self, work: Descend) -> Vector:
        """All that a step adds to the gradient whatever the iterate: the shift, and the anchor's pull."""
        shift = work.shift
        if work.prox:
            pull = work.prox * (work.start if work.anchor is None else work.anchor)
            shift = -pull if shift is None else shift - pull
        return _NO_SHIFT if shift is None else np.ascontiguousarray(shift, f32)
