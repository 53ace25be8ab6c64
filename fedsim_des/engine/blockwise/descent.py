"""The three kinds of work, for a block of jobs on any backend, and the descent rule that all backends share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedsim_des.core.work import SGD, Adam, Descend, LocalOptimizer, Result, Statistic, Vector
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.blockwise.batches import batches_for
from fedsim_des.engine.blockwise.primitives import Batch, Primitives, Stack
from fedsim_des.engine.task import Task


def losses(backend: Primitives, tasks: Sequence[Task]) -> list[Result]:
    works: list[Any] = [task.work for task in tasks]
    batches, point = batches_for(backend, tasks), backend.bind(backend.arrays.stack([work.point for work in works]))
    backend.begin(tasks)
    tally = _Tally(backend, len(tasks), frozenset({"loss"}))
    tally.pending += [backend.losses(backend.outputs(point, x), y) for x, y in batches.plain()]
    tally.settle(next(batches.phases()).real)
    return tally.report([Result() for _ in tasks], batches.calls)


def gradients(backend: Primitives, tasks: Sequence[Task]) -> list[Result]:
    works: list[Any] = [task.work for task in tasks]
    batches, tally = batches_for(backend, tasks), _Tally(backend, len(tasks), works[0].statistics)
    found: list[list[Vector]] = []
    pieces = buffers = None
    for points in zip(*(work.points for work in works), strict=True):
        if not isinstance(pieces, list):  # Rows that fit in one piece are gathered once for all points.
            _, real, (pieces,) = next(batches.phases())
        backend.begin(tasks)
        gradient = backend.bind(backend.arrays.aligned(len(tasks), backend.size))
        _gradient(backend, backend.bind(backend.arrays.stack(points)), pieces, gradient, None if found else tally)
        tally.settle(real)
        buffers = buffers if found else backend.buffers()
        found.append(backend.arrays.vectors(gradient.flat))
    results = [Result(gradients=tuple(each[lane] for each in found), buffers=buffers) for lane in range(len(tasks))]
    return tally.report(results, batches.calls)


def descents(backend: Primitives, tasks: Sequence[Task]) -> list[Result]:
    """The jobs come longest first, and agree in optimizer, `best` and statistics. `recentre` is already in `shift`."""
    works: list[Any] = [task.work for task in tasks]
    batches, tally = batches_for(backend, tasks), _Tally(backend, len(tasks), works[0].statistics)
    descent = (backend.descent or Descent)(backend, works, tally)
    ends = descent.y.flat if descent.best is None else descent.best
    backend.begin(tasks)
    for phase in batches.phases():
        descent.narrow(phase.lanes)
        for pieces in phase.steps:
            descent.step(pieces)
        tally.settle(phase.real)
    descent.finish()
    return tally.report([Result(x, buffers=backend.buffers()) for x in backend.arrays.vectors(ends)], batches.calls)


def _gradient(backend: Primitives, at: Stack, pieces: Iterable[Batch], into: Stack, tally: "_Tally | None") -> None:
    """Of the clients' objectives: the loss on all pieces of a minibatch, and the regularisation."""
    flat, objective, wanted = into.flat, backend.objective, bool(tally and tally.wants_losses)
    for index, batch in enumerate(pieces):
        earlier = flat + 0 if index else None
        found = backend.gradient(at, batch, into, wanted)
        if index:
            flat += earlier
        if tally and wanted:
            tally.pending.append(found)
    if objective.l2:
        flat += objective.l2 * at.flat
    if objective.penalty:
        flat += objective.penalty.gradient(at.flat, backend.xp)
    if tally and tally.wants_norms:
        tally.norms.append(backend.squared_norms(into.flat))


class Descent:
    """The iterates of a block. Every array here has a row for each lane that is still working."""

    shift: Array = None
    prox: Array = None
    anchor: Array = None
    best: Array = None
    shortest: Array = None
    velocity: Array
    variance: Array

    def __init__(self, backend: Primitives, works: Sequence[Descend], tally: "_Tally") -> None:
        arrays, first = backend.arrays, works[0]
        self.backend, self.tally, self.count = backend, tally, 0
        self.optimizer: LocalOptimizer | None = first.optimizer
        self.y = backend.bind(arrays.stack([work.start for work in works]))
        self.lr = arrays.column([work.lr for work in works])
        if any(work.shift is not None for work in works):
            none = np.zeros(backend.size)
            self.shift = arrays.stack([none if work.shift is None else work.shift for work in works])
        if any(work.prox for work in works):
            self.prox = arrays.column([work.prox for work in works])
            self.anchor = arrays.stack([work.start if work.anchor is None else work.anchor for work in works])
        if first.best:
            self.best = self.y.flat + 0
        self.bracket = backend.bind(arrays.aligned(len(works), backend.size))

    def narrow(self, lanes: int) -> None:
        """Leave the finished lanes where they are."""
        if lanes < len(self.y.flat):
            for name, value in vars(self).items():
                if isinstance(value, Stack):
                    setattr(self, name, self.backend.bind(value.flat[:lanes]))
                elif getattr(value, "ndim", 0):
                    setattr(self, name, value[:lanes])

    def finish(self) -> None:
        """Do what the steps have put off."""

    def step(self, pieces: Sequence[Batch]) -> None:
        """The descent rule, as `Descend` states it."""
        y, bracket = self.y.flat, self.bracket.flat
        _gradient(self.backend, self.y, pieces, self.bracket, self.tally)
        if self.shift is not None:
            bracket += self.shift
        if self.prox is not None:
            bracket += self.prox * (y - self.anchor)
        if self.best is not None and self.count:
            self._keep_best(y, self.backend.squared_norms(bracket)[:, None])
        self.count += 1
        if self.optimizer:
            bracket = self._direction(self.optimizer, y, bracket)
        bracket *= self.lr
        y -= bracket

    def _keep_best(self, y: Array, length: Array) -> None:
        where, best = self.backend.xp.where, self.best
        better = length < self.shortest if self.count > 1 else self.backend.xp.ones_like(length, dtype=bool)
        best[:] = where(better, y, best)
        self.shortest = where(better, length, self.shortest) if self.count > 1 else length

    def _direction(self, optimizer: LocalOptimizer, y: Array, gradient: Array) -> Array:
        xp = self.backend.xp
        if optimizer.clip:
            gradient *= (optimizer.clip / (xp.sqrt(self.backend.squared_norms(gradient)) + 1e-6)).clip(max=1)[:, None]
        if optimizer.weight_decay:
            gradient += optimizer.weight_decay * y
        if self.count == 1:
            self.velocity, self.variance = xp.zeros_like(y), xp.zeros_like(y)
        if isinstance(optimizer, Adam):
            first, second = optimizer.betas
            self.velocity += (1 - first) * (gradient - self.velocity)
            self.variance += (1 - second) * (gradient * gradient - self.variance)
            spread = xp.sqrt(self.variance) * (1 - second**self.count) ** -0.5 + optimizer.eps
            return self.velocity / spread * (1 / (1 - first**self.count))
        if isinstance(optimizer, SGD) and optimizer.momentum:
            gradient += optimizer.momentum * self.velocity
            self.velocity[:] = gradient
        return gradient


class _Tally:
    """The statistics of a block. Each step only appends; the sums are taken once a phase."""

    def __init__(self, backend: Primitives, lanes: int, wanted: frozenset[Statistic]) -> None:
        self.backend, self.wanted = backend, wanted
        self.wants_norms, self.wants_losses = "grad_norm" in wanted, bool(wanted - {"grad_norm"})
        self.pending: list[Array] = []
        self.norms: list[Array] = []
        self.sums: Array = backend.arrays.put(np.zeros((4, lanes))) if wanted else None
        """Of masses, losses, squared losses and squared norms."""

    def settle(self, real: Array) -> None:
        xp, (_, lanes, width) = self.backend.xp, real.shape
        if self.pending:
            losses = xp.concatenate(self.pending, axis=1).reshape(lanes, -1, width)
            real = real.swapaxes(0, 1)
            counted = losses * (real > 0)
            self.sums[0, :lanes] += real.sum((1, 2)) * (losses.shape[1] // real.shape[1])
            self.sums[1, :lanes] += counted.sum((1, 2))
            self.sums[2, :lanes] += (counted * losses / (real + (real == 0))).sum((1, 2))
        if self.norms:
            self.sums[3, :lanes] += xp.concatenate(self.norms).reshape(-1, lanes).sum(0)
        self.pending, self.norms = [], []

    def report(self, results: list[Result], calls: Sequence[int]) -> list[Result]:
        if self.wanted:
            samples, loss, squared, norms = self.backend.arrays.get(self.sums)
            samples = np.where(samples > 0, samples, 1)
            values = {"loss": loss / samples, "squared_loss": squared / samples}
            values["grad_norm"] = np.sqrt(norms / np.maximum(calls, 1))
            for name in self.wanted:
                for result, value in zip(results, values[name].tolist(), strict=True):
                    setattr(result, name, value)
        return results
