"""Gathering the minibatches that a block of jobs reads. `draws` says which rows they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle, groupby, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.blockwise.primitives import Batch, Primitives
from fedsim_des.engine.draws import Indices, calls, job_bits, positions
from fedsim_des.engine.task import Task
from fedsim_des.problems.sparse import SparseRows

_PHASE = 64
"""The most steps whose targets and losses are held at once."""
_count = lru_cache(maxsize=64)(np.arange)


class Phase(NamedTuple):
    """A run of steps in which the same lanes work."""

    lanes: int
    real: Array
    """(steps or 1, lanes, width): each row's mass in the mean loss, which is zero for padding."""
    steps: Iterator[Any]
    """The batches of each step: one, or its pieces."""


def batches_for(backend: Primitives, tasks: Sequence[Task]) -> "Batches":
    """The data of a block of jobs, which come longest first."""
    rows = [task.instance.rows_of(task.client) for task in tasks]
    sizes = [len(own) for own in rows]
    if backend.reads_sparse or any(type(task.instance.train.x) is SparseRows for task in tasks):
        return _Gathered(backend, tasks, rows, sizes)
    whole = all((task.work.batch_size or size) >= size for task, size in zip(tasks, sizes, strict=True))
    return (_Whole if whole and max(sizes) <= backend.piece else _Drawn)(backend, tasks, rows, sizes)


class Batches:
    """The rows of each lane at each step, padded to one width."""

    x: Array
    width: int
    filled: Indices
    """(steps or 1, lanes): the rows that are not padding."""
    masses: NDArray | None = None
    """(steps or 1, lanes, width), unless all are 1. See `Criterion`."""

    def __init__(self, backend: Primitives, tasks: Sequence[Task]) -> None:
        self.backend, self.arrays, self.tasks = backend, backend.arrays, tasks
        self.calls = [calls(task) for task in tasks]

    def phases(self) -> Iterator[Phase]:
        """A batch's weights give its loss."""
        first, real = 0, _count(self.width) < self.filled[:, :, None]
        counted, divisor = real, np.maximum(self.filled, 1)
        if self.masses is not None:
            counted = real * self.masses
            divisor = counted.sum(2)
            divisor[divisor == 0] = np.inf  # A batch that is all padding has no gradient.
            if not self.backend.objective.loss:  # The fused heads leave the masking to the weights.
                real = counted > 0
        if self.backend.criterion.adds_samples:
            divisor = np.ones_like(divisor)
        weights = self.arrays.floats(real * (1 / divisor)[:, :, None])
        real = self.arrays.put(counted)
        for lanes in range(len(self.calls), 0, -1):
            while first < self.calls[lanes - 1]:
                last = min(self.calls[lanes - 1], first + _PHASE)
                span = slice(first, last) if len(real) > 1 else slice(1)
                steps = self._steps(first, last, weights[span, :lanes], self.filled[span, 0])
                if self.backend.objective.augment:
                    steps = map(self._augmented, range(first, last), steps)
                yield Phase(lanes, real[span, :lanes], steps)
                first = last

    def _augmented(self, step: int, pieces: Iterable[Batch]) -> list[Batch]:
        """Each lane's minibatch is changed as a whole, so that its block and its pieces make no difference."""
        pieces, augment, arrays = list(pieces), self.backend.objective.augment, self.arrays
        assert augment is not None
        x = np.concatenate([arrays.get(piece.x) for piece in pieces], 1)
        lanes = len(pieces[0].weights)
        x = x if len(x) == lanes else x.repeat(lanes, 0)
        for task, own, filled in zip(self.tasks, x, self.filled[step % len(self.filled)], strict=False):
            if filled and task.augmented:
                rng = np.random.Generator(job_bits(task, "augment", step))
                own[:filled] = augment.apply(own[:filled].copy(), task.instance.fields, rng)
        parts = np.split(x, np.cumsum([piece.x.shape[1] for piece in pieces[:-1]], dtype=int), 1)
        return [piece._replace(x=arrays.put(part)) for piece, part in zip(pieces, parts, strict=True)]

    def _weigh(self, tasks: Sequence[Task], rows: Callable[[int], Indices]) -> None:
        """Look up the masses, given each lane's rows as (steps or 1, width)."""
        masses = [self.backend.criterion.masses(task.instance.train.y) for task in tasks]
        if any(own is not None for own in masses):
            lanes = [np.ones(rows(lane).shape) if own is None else own[rows(lane)] for lane, own in enumerate(masses)]
            self.masses = np.stack(lanes, 1)

    def _steps(self, first: int, last: int, weights: Array, filled: Indices) -> Iterator[Any]:
        raise NotImplementedError

    def plain(self) -> Iterator[tuple[Array, Array]]:
        """The first step's x and y, in pieces."""
        raise NotImplementedError


class _Whole(Batches):
    """Every step reads all of each client's rows, so they are gathered once."""

    def __init__(self, backend: Primitives, tasks: Sequence[Task], rows: list[Indices], sizes: list[int]) -> None:
        super().__init__(backend, tasks)
        self.width, self.filled = max(1, *sizes), np.array([sizes])
        splits = [task.instance.train for task in tasks]
        lanes = [(split.x, own) for split, own in zip(splits, rows, strict=True)]
        # Seeds often ask the same of one client: then one copy of its rows serves them all.
        alike = len({(id(x), own.tobytes()) for x, own in lanes}) == 1
        self.x = self._lane(*lanes[0])[None] if alike else self._stack(lanes)
        self.y = self._stack([(split.y, own) for split, own in zip(splits, rows, strict=True)])
        self._weigh(tasks, lambda lane: self._padded(rows[lane])[None])

    def _lane(self, source: NDArray, rows: Indices) -> Array:
        """Consecutive rows are read where they lie."""
        if len(rows) and (rows - rows[0] == _count(len(rows))).all():
            return self.arrays.data_set(source)[rows[0] : rows[0] + self.width]
        return self._stack([(source, rows)])[0]

    def _stack(self, lanes: list[tuple[NDArray, Indices]]) -> Array:
        pool = _pool(self.arrays, [(source, self._padded(rows)) for source, rows in lanes])
        return pool.reshape(len(lanes), self.width, *pool.shape[1:])

    def _padded(self, rows: Indices) -> Indices:
        """Padding repeats rows, as zeros could be outside the domain of the loss."""
        if len(rows) == self.width:
            return rows
        return rows.take(_count(self.width), mode="clip") if len(rows) else np.zeros(self.width, np.int64)

    def _steps(self, first: int, last: int, weights: Array, filled: Indices) -> Iterator[Any]:
        lanes = weights.shape[1]
        batch = Batch(self.x[:lanes], self.backend.encode(self.y[None, :lanes])[0], weights[0], filled.item())
        return repeat([batch], last - first)

    def plain(self) -> Iterator[tuple[Array, Array]]:
        yield self.x, self.y


class _Drawn(Batches):
    """Rows are gathered step by step, and in pieces if there are very many."""

    def __init__(self, backend: Primitives, tasks: Sequence[Task], rows: list[Indices], sizes: list[int]) -> None:
        super().__init__(backend, tasks)
        places, self.filled = positions(tasks, sizes)
        self.width = places.shape[2]
        # An empty client reads some row as padding.
        rows = [own if len(own) else np.zeros(1, np.int64) for own in rows]
        self._weigh(tasks, lambda lane: rows[lane].take(places[:, lane], mode="clip"))
        self.x, self.y, self.rows = self._source(tasks, rows, places)

    def _source(self, tasks: Sequence[Task], rows: list[Indices], places: Indices) -> tuple[Array, Array, Array]:
        """Arrays x and y that hold every lane's data, and the rows of those for each step and lane."""
        arrays, splits = self.arrays, [task.instance.train for task in tasks]
        for lane, own in enumerate(rows):
            if len(own) > (read := places[:, lane]).size:
                rows[lane], read[:] = own[read.ravel()], np.arange(read.size).reshape(read.shape)
        places = _end_to_end(places, rows)
        if all(split.x is splits[0].x and split.y is splits[0].y for split in splits):
            places = np.concatenate(rows).take(places, mode="clip")
            return arrays.data_set(splits[0].x), arrays.data_set(splits[0].y), arrays.put(places)
        x = _pool(arrays, [(split.x, own) for split, own in zip(splits, rows, strict=True)])
        y = _pool(arrays, [(split.y, own) for split, own in zip(splits, rows, strict=True)])
        return x, y, arrays.put(places)

    def _steps(self, first: int, last: int, weights: Array, filled: Indices) -> Iterator[Any]:
        take, x, lanes = self.arrays.take, self.x, weights.shape[1]
        rows = self.rows[first:last, :lanes] if len(self.rows) > 1 else self.rows[:, :lanes]
        y = take(self.y, rows)
        if self.width > self.backend.piece:
            steps = zip(range(first, last), cycle(rows), cycle(y), cycle(weights), cycle(filled.tolist()))
            return (self._pieces(*step) for _, *step in steps)
        into = self.arrays.aligned(lanes, self.width, *x.shape[1:], like=x)
        steps = zip(
            range(first, last), cycle(rows), cycle(self.backend.encode(y)), cycle(weights), cycle(filled.tolist())
        )
        return ([Batch(take(x, own, into), y, weight, size)] for _, own, y, weight, size in steps)

    def _pieces(self, rows: Array, y: Array, weights: Array, filled: int) -> Iterator[Batch]:
        for start in range(0, self.width, self.backend.piece):
            part = slice(start, start + self.backend.piece)
            x, targets = self._inputs(rows[:, part]), self.backend.encode(y[None, :, part])[0]
            yield Batch(x, targets, weights[:, part], min(max(filled - start, 0), x.shape[1]))

    def plain(self) -> Iterator[tuple[Array, Array]]:
        for start in range(0, self.width, self.backend.piece):
            rows = self.rows[0, :, start : start + self.backend.piece]
            yield self._inputs(rows), self.arrays.take(self.y, rows)

    def _inputs(self, rows: Array) -> Array:
        return self.arrays.take(self.x, rows)


class _Gathered(_Drawn):
    """Sparse data stays on the host, and the backend makes each batch of it."""

    def _source(self, tasks: Sequence[Task], rows: list[Indices], places: Indices) -> tuple[Array, Array, Array]:
        splits, self.places = [task.instance.train for task in tasks], np.concatenate(rows)
        y = _pool(self.arrays, [(split.y, own) for split, own in zip(splits, rows, strict=True)])
        return [split.x for split in splits], y, self.arrays.put(_end_to_end(places, rows))

    def _steps(self, first: int, last: int, weights: Array, filled: Indices) -> Iterator[Any]:
        lanes, whole = weights.shape[1], len(self.rows) == 1
        rows = self.rows[:, :lanes] if whole else self.rows[first:last, :lanes]
        y = self.arrays.take(self.y, rows)
        steps = zip(range(first, last), cycle(rows), cycle(y), cycle(weights), cycle(filled.tolist()))
        pieces = (self._pieces(*step) for _, *step in steps)
        if self.width > self.backend.piece:
            return pieces
        return repeat(list(next(pieces)), last - first) if whole else map(list, pieces)

    def _inputs(self, rows: Array) -> Array:
        return self.backend.gather(list(zip(self.x, self.places[self.arrays.get(rows)], strict=False)))


def _pool(arrays: Arrays, lanes: list[tuple[NDArray, Indices]]) -> Array:
    """Each lane's rows of its own data set, end to end. Neighbours that share a data set are gathered in one call."""
    like, start = arrays.data_set(lanes[0][0]), 0
    pool = arrays.aligned(sum(len(rows) for _, rows in lanes), *like.shape[1:], like=like)
    for _, alike in groupby(lanes, lambda lane: id(lane[0])):
        sources, rows = zip(*alike, strict=True)
        joined = np.concatenate(rows)
        arrays.take(arrays.data_set(sources[0]), arrays.put(joined), pool[start : start + len(joined)])
        start += len(joined)
    return pool


def _end_to_end(places: Indices, rows: list[Indices]) -> Indices:
    """Positions in each lane's rows, as positions in all lanes' rows joined."""
    starts = np.cumsum([0, *map(len, rows[:-1])])
    places += starts.repeat(places.shape[2]).reshape(places.shape[1:])
    return places
