"""Many steps on few rows: train a wide first layer through its outputs on those rows.

Every gradient of the first weight W is a combination of the client's n rows X. So a plain descent keeps

    W = c0 start + c1 shift + c2 anchor + A X,

and it is enough to follow Z = W X', A and c. A step reads columns of Z, and adds its deltas times rows of X X' to Z
and times rows of the identity to A. That is a linear layer with about 2 n inputs, which the usual rule can train.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Result, Vector
from fedsim_des.engine import blas, descent
from fedsim_des.engine.fused import Fused
from fedsim_des.engine.layers import Linear
from fedsim_des.engine.task import Task
from fedsim_des.problems.instance import Instance, Split

_TERMS = ("start", "shift", "anchor")
_SPARE = 16
"""Columns for c and the row's number, and enough more that rows start on a cache line."""
_LEAST_WEIGHTS = 2**13
_GRAM_BYTES = 2**27


class _Lookup(Linear):
    """Its input is a row of X X', a row of the identity, zeros and the row's number. Its weight is Z, A and c."""

    def multiply(self, weight: NDArray, x: NDArray, out: NDArray) -> None:
        out[:] = weight[np.arange(len(x))[:, None], :, x[:, -1].astype(np.intp)].mT


class _OneClient(Instance):
    """A job keeps its client's number, which keys its minibatches, while its rows are new."""

    def rows_of(self, client: int) -> NDArray[np.int64]:
        return self.train.rows


class Dual:
    """Runs descents for a fused network that starts with a linear layer, on the host."""

    def __init__(self, path: Fused) -> None:
        self.path, (self.units, self.inputs) = path, path.shapes[0]
        self._narrowed = lru_cache(maxsize=64)(self._narrow)
        self._grams: WeakKeyDictionary[Instance, dict[int, NDArray]] = WeakKeyDictionary()
        self._room = _GRAM_BYTES
        path.arrays.accumulates()  # Loads its BLAS now, so that the engine limits that one's threads too.

    @classmethod
    def of(cls, path: Any) -> "Dual | None":
        fits = isinstance(path, Fused) and path.reads_apart
        return cls(path) if fits and path.layers[0].products >= _LEAST_WEIGHTS else None

    def pays(self, tasks: Sequence[Task], width: int) -> bool:
        """By a count of multiplications, in which X X' serves two jobs."""
        works: list[Any] = [task.work for task in tasks]
        shifted = any(work.shift is not None or work.anchor is not None for work in works)
        if not descent.is_affine(self.path, works[0]) or (shifted and "grad_norm" in works[0].statistics):
            return False
        rows = max(len(task.instance.rows_of(task.client)) for task in tasks)
        read = width * sum(work.steps for work in works) / len(works)
        dual = rows * (rows * self.inputs / 4 + 2 * self.units * (self.inputs + read))
        return 0 < dual < 0.75 * 2 * read * self.units * self.inputs

    def descents(self, tasks: Sequence[Task]) -> list[Result]:
        rows = [task.instance.rows_of(task.client) for task in tasks]
        n = -(-max(map(len, rows)) // 8) * 8
        features = self.path.arrays.aligned(len(tasks), n, 2 * n + _SPARE)
        features[:] = 0
        features[:, np.arange(n), n + np.arange(n)], features[:, :, -1] = 1, np.arange(n)
        y = np.concatenate([t.instance.train.y[np.resize(own, n)] for t, own in zip(tasks, rows, strict=True)])
        x, narrowed, data = features.reshape(-1, features.shape[2]), [], []
        for lane, (task, own) in enumerate(zip(tasks, rows, strict=True)):
            data.append(_rows(task.instance.train.x, own))
            features[lane, : len(own), : len(own)] = self._gram(task, data[-1])
            train, given = Split(x, y, lane * n + np.arange(len(own))), task.instance
            instance = _OneClient(train, given.offsets, given.shares, given.task, given.outputs)
            terms: Any = {name: self._enter(task, name, data[-1], n) for name in _TERMS}
            narrowed.append(Task(instance, task.seed, task.client, task.number, replace(task.work, **terms)))
        path: Any = copy(self._narrowed(n))
        path.reads_apart = False
        if "grad_norm" in tasks[0].work.statistics:  # type: ignore[union-attr]
            path.squared_norms = self._norms(tasks, narrowed, n)
        results = descent.descents(path, narrowed)
        for result, task, own in zip(results, tasks, data, strict=True):
            result.x = self._leave(task, result.x, own, n)
        return results

    def _narrow(self, n: int) -> Fused:
        return self.path.with_first(_Lookup(self.path.arrays, 2 * n + _SPARE, self.units, self.path.layers[0].bias))

    def _norms(self, tasks: Sequence[Any], narrowed: Sequence[Any], n: int) -> Callable[[NDArray], NDArray]:
        """Without shift and anchor, |c0 start + A X|^2 = c0^2 |start|^2 + c0 <A, start X'> + <A, Z>."""
        starts = [self._split(task.work.start, self.inputs)[0].ravel() for task in tasks]
        lengths = np.array([start @ start for start in starts])
        outputs = np.array([self._split(task.work.start, 2 * n + _SPARE)[0][:, :n] for task in narrowed])

        def squared_norms(flat: NDArray) -> NDArray:
            lanes, end = len(flat), self.units * (2 * n + _SPARE)
            weight, rest = flat[:, :end].reshape(lanes, self.units, -1), flat[:, end:]
            z, a, c = weight[:, :, :n], weight[:, :, n : 2 * n], weight[:, 0, 2 * n]
            norms = np.vecdot(a, z).sum(1) + np.vecdot(rest, rest)
            if self.path.objective.l2:  # Otherwise a gradient's c0 is zero.
                norms += c * (c * lengths[:lanes] + np.vecdot(a, outputs[:lanes]).sum(1))
            return abs(norms)

        return squared_norms

    def _gram(self, task: Task, data: NDArray) -> NDArray:
        known = self._grams.setdefault(task.instance, {})
        gram = known[task.client] if task.client in known else data @ data.T
        if task.client not in known and gram.nbytes <= self._room:
            known[task.client], self._room = gram, self._room - gram.nbytes
        return gram

    def _split(self, vector: Vector, inputs: int) -> tuple[NDArray, Vector]:
        return vector[: self.units * inputs].reshape(self.units, inputs), vector[self.units * inputs :]

    def _enter(self, task: Task, term: str, data: NDArray, n: int) -> Vector | None:
        if (vector := getattr(task.work, term)) is None:
            return None
        weight, rest = self._split(vector.astype(data.dtype, copy=False), self.inputs)
        entered = np.zeros(self.units * (2 * n + _SPARE) + len(rest), data.dtype)
        narrow, others = self._split(entered, 2 * n + _SPARE)
        blas.product(weight, data.T, narrow[:, : len(data)])
        narrow[:, 2 * n + _TERMS.index(term)], others[:] = 1, rest
        return entered

    def _leave(self, task: Task, entered: Any, data: NDArray, n: int) -> Vector:
        narrow, others = self._split(entered, 2 * n + _SPARE)
        vector = np.empty(self.path.size, data.dtype)
        weight, rest = self._split(vector, self.inputs)
        blas.product(narrow[:, n : n + len(data)], data, weight)
        for term, factor in zip(_TERMS, narrow[0, 2 * n :], strict=False):
            if (given := getattr(task.work, term)) is not None:
                weight += factor * self._split(given, self.inputs)[0]
        rest[:] = others
        return vector


def _rows(x: NDArray, rows: NDArray[np.int64]) -> NDArray:
    return x.reshape(len(x), -1).take(rows, 0, mode="clip")
