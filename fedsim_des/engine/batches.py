"""Which rows each job reads at each step, and gathering them for a block of jobs."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.streams import stream
from fedsim_des.core.work import Descend
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.path import Batch, Path
from fedsim_des.engine.task import Task

Indices = NDArray[np.int64]
_PHASE = 64
"""The most steps whose targets and losses are held at once."""


class _Draws(threading.local):
    """Building a generator costs as much as ten small steps, so one counter-based generator is re-keyed instead."""

    def __init__(self) -> None:
        self.bits = np.random.Philox(0)
        self.generator = np.random.Generator(self.bits)
        self.state: dict = {**self.bits.state, "buffer": (0, 0, 0, 0)}

    def of(self, task: Task) -> "_Draws":
        self.state["state"] = {"counter": (0, 0, task.client, task.number), "key": _key(task.seed)}
        self.bits.state = self.state
        return self


_draws = _Draws()


@lru_cache(maxsize=1024)
def _key(seed: int) -> list[int]:
    return stream(seed, "minibatches").bit_generator.random_raw(2).tolist()


def calls(task: Task) -> int:
    """The number of batches that a job reads."""
    return task.work.steps + task.work.best if isinstance(task.work, Descend) else 1


def minibatches(task: Task) -> list[Indices]:
    """The rows of `instance.train.x` in each batch that this job reads."""
    rows, count = task.instance.rows_of(task.client), calls(task)
    width = min(task.work.batch_size or len(rows), len(rows))
    places, filled = _places([task], [len(rows)], count, max(width, 1))
    return [rows[places[step, 0, :size]] for step, size in enumerate(np.broadcast_to(filled[:, 0], count))]


def _places(tasks: Sequence[Task], sizes: Sequence[int], steps: int, width: int) -> tuple[Indices, Indices]:
    """Positions among each client's rows (steps, lanes, width), and how many are real (steps or 1, lanes)."""
    batches = [min(task.work.batch_size or size, size) for task, size in zip(tasks, sizes, strict=True)]
    places = np.zeros((steps, len(tasks), width), np.int64)
    filled = np.array([batches])
    ordered = []
    for lane, (task, size, batch) in enumerate(zip(tasks, sizes, batches, strict=True)):
        count = calls(task)
        if batch == size:
            ordered.append((lane, np.arange(size)))
        elif getattr(task.work, "epochs", False):
            per_pass = -(-size // batch)
            passes = np.zeros((-(-count // per_pass), per_pass * batch), np.int64)
            passes[:, :size] = _draws.of(task).generator.random((len(passes), size)).argsort(1)
            ordered.append((lane, passes.reshape(-1, batch)[:count]))
            filled = filled if len(filled) == steps else filled.repeat(steps, 0)
            filled[per_pass - 1 :: per_pass, lane] = size - (per_pass - 1) * batch
        else:
            bits = _draws.of(task).bits.random_raw((count * batch + 1) // 2).view(np.uint32)
            places[:count, lane, :batch] = bits[: count * batch].reshape(count, batch)
    places *= np.repeat(sizes, width).reshape(-1, width)
    places >>= 32
    for lane, order in ordered:
        places[: len(order) if order.ndim == 2 else steps, lane, : order.shape[-1]] = order
    return places, filled


class Batches:
    """The data of a block of jobs, longest job first."""

    def __init__(self, path: Path, tasks: Sequence[Task]) -> None:
        self.path, self.arrays = path, path.arrays
        self.calls = [calls(task) for task in tasks]
        # An empty client reads some row as padding.
        rows = [task.instance.rows_of(task.client) for task in tasks]
        sizes = [len(own) for own in rows]
        rows = [own if len(own) else task.instance.train.rows[:1] for own, task in zip(rows, tasks, strict=True)]
        batches = [min(task.work.batch_size or size, size) for task, size in zip(tasks, sizes, strict=True)]
        self.width = max(1, *batches)
        self.fixed = batches == sizes or self.calls[0] <= 1
        """Whether every step reads the same rows."""
        if batches == sizes:
            places, self.filled = (
                np.minimum(np.arange(self.width), [[[len(own) - 1] for own in rows]]),
                np.array([sizes]),
            )
        else:
            places, self.filled = _places(tasks, sizes, max(self.calls[0], 1), self.width)
        self.x, self.y, self.rows = self._source(tasks, rows, places)
        self.real = np.arange(self.width) < self.filled[:, :, None]
        """(steps or 1, lanes, width)"""

    def _source(self, tasks: Sequence[Task], rows: list[Indices], places: Indices) -> tuple[Array, Array, Array]:
        """Arrays x and y that hold every lane's data, and the rows of those for each step and lane."""
        arrays, splits = self.arrays, [task.instance.train for task in tasks]
        if all(split.x is splits[0].x and split.y is splits[0].y for split in splits):
            x, y = arrays.resident(splits[0].x), arrays.resident(splits[0].y)
            if max(map(len, rows)) <= 8 * places[:, 0].size:
                return x, y, arrays.put(np.concatenate(rows).take(_end_to_end(places, rows)))
            return x, y, arrays.put(np.stack([own[places[:, lane]] for lane, own in enumerate(rows)], 1))
        # Lanes of different data sets copy what they read into a common pool.
        for lane, own in enumerate(rows):
            if len(own) > (read := places[:, lane]).size:
                rows[lane], read[:] = own[read.ravel()], np.arange(read.size).reshape(read.shape)
        picks = list(zip(splits, map(arrays.put, rows), strict=True))
        x = arrays.xp.concatenate([arrays.take(arrays.resident(split.x), own) for split, own in picks])
        y = arrays.xp.concatenate([arrays.take(arrays.resident(split.y), own) for split, own in picks])
        return x, y, arrays.put(_end_to_end(places, rows))

    def phases(self, scale: NDArray | float = 1.0) -> Iterator[tuple[int, Array, Iterator[Sequence[Batch]]]]:
        """Runs of steps in which the same lanes work: their number, their mask of real rows, and each step's pieces.

        A batch's weights give its mean, times the lane's `scale`.
        """
        arrays, first = self.arrays, 0
        real = arrays.floats(self.real)
        weights = arrays.floats(self.real * (scale / np.maximum(self.filled, 1))[:, :, None])
        held = arrays.take(self.x, self.rows[0]) if self.fixed and self.width <= self.path.piece else None
        for lanes in range(len(self.calls), 0, -1):
            while first < self.calls[lanes - 1]:
                last = min(self.calls[lanes - 1], first + _PHASE)
                span = slice(first, last) if len(real) > 1 else slice(1)
                rows = self.rows[:1, :lanes] if self.fixed else self.rows[first:last, :lanes]
                steps = self._steps(rows, weights[span, :lanes], self.filled[span, 0].tolist(), held, last - first)
                yield lanes, real[span, :lanes], steps
                first = last

    def _steps(self, rows: Array, weights: Array, filled: list[int], held: Array, count: int) -> Iterator:
        take, x, y = self.arrays.take, self.x, self.arrays.take(self.y, rows)
        if held is not None:
            return repeat([Batch(held[: rows.shape[1]], self.path.encode(y)[0], weights[0], filled[0])], count)
        if self.width > self.path.piece:
            return (
                self._pieces(*(part[step % len(part)] for part in (rows, y, weights, filled))) for step in range(count)
            )
        each = zip(weights, filled, strict=True) if len(filled) > 1 else repeat((weights[0], filled[0]))
        return ([Batch(take(x, own), y, *rest)] for own, y, rest in zip(rows, self.path.encode(y), each, strict=False))

    def _pieces(self, rows: Array, y: Array, weights: Array, filled: int) -> Iterator[Batch]:
        for start in range(0, self.width, self.path.piece):
            part = slice(start, start + self.path.piece)
            x, targets = self.arrays.take(self.x, rows[:, part]), self.path.encode(y[None, :, part])[0]
            yield Batch(x, targets, weights[:, part], min(max(filled - start, 0), x.shape[1]))

    def plain(self) -> Iterator[tuple[Array, Array]]:
        """The first step's x and y, in pieces."""
        for start in range(0, self.width, self.path.piece):
            rows = self.rows[0, :, start : start + self.path.piece]
            yield self.arrays.take(self.x, rows), self.arrays.take(self.y, rows)


def _end_to_end(places: Indices, rows: list[Indices]) -> Indices:
    """Positions in each lane's rows, as positions in all lanes' rows joined."""
    starts = np.cumsum([0, *map(len, rows[:-1])])
    places += starts.repeat(places.shape[2]).reshape(places.shape[1:])
    return places
