"""A whole descent of a logistic model as one loop, compiled by Numba.

A step of such a model is under a microsecond of arithmetic, less than one array operation costs to call. This is the
one place where the descent rule is written a second time, for plain SGD in float32.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  Numba's `dot` calls this BLAS; loaded now, the engine limits its threads.
from numpy import float32 as f32
from numpy.typing import NDArray

from fedsim_des.core.work import Descend, Result
from fedsim_des.engine.descent import is_affine
from fedsim_des.engine.draws import positions
from fedsim_des.engine.fused import Fused
from fedsim_des.engine.task import Task

_WIDEST = 256
"""The most rows in a batch. Beyond it, arithmetic outweighs the calls."""
_NO_SHIFT = np.empty(0, f32)


class Compiled:
    """Runs descents for a fused network that is one linear layer under cross-entropy, on the host."""

    def __init__(self, path: Fused) -> None:
        self.path = path
        self.l2, self.units, self.shape = f32(path.objective.l2), path.shapes[0][0], (path.size,)

    def takes(self, tasks: Sequence[Task], width: int) -> bool:
        """Whether it can run this block, whose jobs agree in all but their numbers."""
        work = tasks[0].work
        return type(work) is Descend and width <= _WIDEST and is_affine(self.path, work)

    def descents(self, tasks: Sequence[Task]) -> list[Result]:
        rows = [task.instance.rows_of(task.client) for task in tasks]
        places, filled = positions(tasks, [len(own) for own in rows])
        results = []
        for lane, task in enumerate(tasks):
            work: Any = task.work
            data, wanted, y = task.instance.train, work.statistics, work.start.astype(f32, copy=False)
            shift = _NO_SHIFT if work.shift is None else work.shift.astype(f32, copy=False)
            if work.prox:
                pull = work.prox * (work.start if work.anchor is None else work.anchor)
                shift = (shift - pull if len(shift) else -pull).astype(f32, copy=False)
            if y.shape != self.shape or shift.shape not in (self.shape, (0,)):  # Compiled code checks no bounds.
                raise ValueError(f"a descent's vectors must have the model's shape, {self.shape}")
            x, rule = data.x.reshape(len(data.x), -1), (f32(work.lr), self.l2, f32(work.prox))
            batches = rows[lane], places, filled, lane, work.steps
            y, loss, squared, norm = _descend(y, self.units, x, data.y, *batches, *rule, shift, bool(wanted))
            results.append(Result(y))
            for name in wanted:
                setattr(results[-1], name, {"loss": loss, "squared_loss": squared, "grad_norm": norm}[name])
        return results


def _compile(function: Callable) -> Any:
    # Sums may be reordered, but NaN and infinity keep their meaning, so a diverging job still shows.
    fast = {"reassoc", "contract", "nsz"}
    compiled = numba.njit(function, fastmath=fast, error_model="numpy", nogil=True, forceinline=True)
    with suppress(RuntimeError):  # With no folder to write to, each process compiles for itself.
        compiled.enable_caching()
    return compiled


@_compile
def _exp(value: Any) -> Any:
    """`exp` of a value up to 0, to float32's last place or so. Unlike the C library's, it vectorises."""
    value = f32(-87) if value < f32(-87) else value
    twos = np.floor(value * f32(1.442695041) + f32(0.5))
    rest = value - twos * f32(0.6931471806)
    series = f32(1 / 120) + rest * (f32(1 / 720) + rest * f32(1 / 5040))
    series = f32(1) + rest * (f32(1) + rest * (f32(1 / 2) + rest * (f32(1 / 6) + rest * (f32(1 / 24) + rest * series))))
    return series * np.int32((np.int32(twos) + 127) << 23).view(f32)


@_compile
def _softmax(z: NDArray, bias: NDArray, labels: NDArray, scratch: NDArray, sums: NDArray, count: int) -> None:
    """Turn the outputs (units, rows) into each row's gradient, and add the losses of the first `count` rows to `sums`.

    A single output is the log-odds of class 1, so class 0 has an output of zero besides.
    """
    units, width = z.shape
    top, total, right, flat, binary = scratch[0], scratch[1], scratch[2], z.reshape(-1), int(units == 1)
    for row in range(width):
        top[row] = 0 if binary else -np.inf
    for unit in range(units):
        offset = bias[unit] if len(bias) else f32(0)
        for row in range(width):
            z[unit, row] += offset
            top[row] = max(top[row], z[unit, row])
    for row in range(count):
        right[row] = (z[labels[row] - binary, row] if labels[row] >= binary else f32(0)) - top[row]
    for unit in range(units):
        for row in range(width):
            z[unit, row] -= top[row]
    for index in range(len(flat)):
        flat[index] = _exp(flat[index])
    for row in range(width):
        total[row] = _exp(-top[row]) if binary else 0
    for unit in range(units):
        for row in range(width):
            total[row] += z[unit, row]
    for row in range(count):
        loss = np.log(total[row]) - right[row]
        sums[0], sums[1] = sums[0] + loss, sums[1] + loss * loss
    _errors(z, total, labels, binary)


@_compile
def _errors(odds: NDArray, total: NDArray, labels: NDArray, binary: int) -> None:
    """Probabilities less the truth, over the number of rows. Rows past the labels are padding."""
    share = f32(1 / max(len(labels), 1))
    for row in range(len(total)):
        total[row] = share / total[row] if row < len(labels) else 0
    for unit in range(len(odds)):
        for row in range(len(total)):
            odds[unit, row] *= total[row]
    for row in range(len(labels)):
        if labels[row] >= binary:
            odds[labels[row] - binary, row] -= share


@_compile
def _step(y: NDArray, gradient: NDArray, lr: Any, l2: Any, prox: Any, shift: NDArray) -> Any:
    """`y -= lr * (gradient + l2 y + prox y + shift)`; gives the squared norm of the first two terms."""
    norm = f32(0)
    for index in range(len(y)):
        own = gradient[index] + l2 * y[index]
        norm += own * own
        y[index] -= lr * (own + prox * y[index])
    for index in range(len(shift)):
        y[index] -= lr * shift[index]
    return norm


@_compile
def _aligned(size: int) -> NDArray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    memory = np.zeros(size + 16, f32)
    first = (64 - np.int64(memory.ctypes.data) % 64) // 4
    return memory[first : first + size]


@_compile
def _descend(
    start: NDArray,
    units: int,
    x: NDArray,
    classes: NDArray,
    rows: NDArray,
    places: NDArray,
    filled: NDArray,
    lane: int,
    steps: int,
    lr: Any,
    l2: Any,
    prox: Any,
    shift: NDArray,
    tally: bool,
) -> tuple[NDArray, float, float, float]:
    """The last iterate; the mean loss and squared loss, if `tally` is set; and the root mean squared norm."""
    inputs, width, size = x.shape[1], max(filled[0, lane], 1), units * x.shape[1]
    batch, labels = _aligned(width * inputs).reshape(width, inputs), np.zeros(width, np.int64)
    y, gradient = _aligned(len(start)), _aligned(len(start))
    for index in range(len(y)):
        y[index] = start[index]
    weight, slope, bias = y[:size].reshape(units, inputs), gradient[:size].reshape(units, inputs), y[size:]
    z, scratch, sums = np.zeros((units, width), f32), np.zeros((3, width), f32), np.zeros(2)
    samples, norms = 0, 0.0
    for step in range(steps):
        count = filled[step if len(filled) > 1 else 0, lane]
        for row in range(count if step < len(places) else 0):
            source = np.uint64(rows[places[step, lane, row]])
            labels[row] = classes[source]
            for column in range(inputs):
                batch[row, column] = x[source, column]
        np.dot(weight, batch.T, z)
        _softmax(z, bias, labels[:count], scratch, sums, count if tally else 0)
        np.dot(z, batch, slope)
        for unit in range(len(bias)):
            total = f32(0)
            for row in range(width):
                total += z[unit, row]
            gradient[size + unit] = total
        samples, norms = samples + count, norms + _step(y, gradient, lr, l2, prox, shift)
    return y, sums[0] / max(samples, 1), sums[1] / max(samples, 1), np.sqrt(norms / max(steps, 1))
