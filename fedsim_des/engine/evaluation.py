"""Scoring models on whole splits. Models that read the same rows go through them together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Vector
from fedsim_des.engine.path import Batch, Path
from fedsim_des.engine.quadratic import merged
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.problems.objective import own_metric

Point = tuple[Instance, Vector, NDArray[np.float64] | None]
Scores = dict[str, Any]
_GRADIENT = "<gradient>"
"""The loss's gradient, as a score whose name no metric of the user's can have."""


class Sweep:
    """How one split is read: as a run of consecutive rows where it nearly is one, which saves gathering them."""

    def __init__(self, instance: Instance, name: str) -> None:
        self.split: Split = getattr(instance, name)
        rows = self.split.rows
        self.equal = name != "train"
        self.shares = np.full(len(rows), 1 / len(rows))
        if not self.equal:
            self.shares = np.repeat(instance.shares / np.maximum(instance.samples, 1), instance.samples)
        self.start, end = int(rows.min()), int(rows.max()) + 1
        self.consecutive = len(rows) >= 0.75 * (end - self.start)
        self.length = end - self.start if self.consecutive else len(rows)
        self.own = rows - self.start if self.consecutive else np.arange(len(rows))
        """The split's rows among those that are read."""
        self.key = (id(self.split.x), id(self.split.y), self.start, end) if self.consecutive else id(self)

    @cached_property
    def weights(self) -> NDArray:
        return np.bincount(self.own, self.shares, self.length)

    def mean(self, values: NDArray) -> float:
        if self.equal:  # Exact, so that an accuracy meets a target that it equals.
            return float(values[self.own].mean(dtype=np.float64))
        mean = float(self.weights @ values)
        return mean if np.isfinite(mean) else float(self.shares @ values[self.own])


class Evaluator:
    """Sorts the metrics by split and the models into blocks, and adds the regularisation."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sweeps: WeakKeyDictionary[Instance, dict[str, Sweep]] = WeakKeyDictionary()

    def evaluate(self, points: Sequence[Point], metrics: Sequence[str], share: Any) -> list[dict[str, float]]:
        """`share(function, items, heavy)` maps over threads."""
        wanted: dict[str, set[str]] = defaultdict(set)
        for metric in metrics:
            split, _, score = {"objective": "train_loss", "grad_norm": f"train_{_GRADIENT}"}.get(
                metric, metric
            ).partition("_")
            wanted[split].add(score)
        found: list[Scores] = [{} for _ in points]
        for name, scores in wanted.items():
            for block in self._blocks(points, name):
                sweeps = [self._sweep(points[index][0], name) for index in block]
                results = self.score([points[index] for index in block], sweeps, scores, share)
                for index, result in zip(block, results, strict=True):
                    found[index] |= {f"{name}_{score}": value for score, value in result.items()}
        if "objective" in metrics or "grad_norm" in metrics:
            for (_, vector, _), own in zip(points, found, strict=True):
                self._regularise(np.asarray(vector, np.float64), own, metrics)
        return [{metric: scores[metric] for metric in metrics} for scores in found]

    def _sweep(self, instance: Instance, name: str) -> Sweep:
        sweeps = self._sweeps.setdefault(instance, {})
        return sweeps.get(name) or sweeps.setdefault(name, Sweep(instance, name))

    def _blocks(self, points: Sequence[Point], name: str) -> Iterator[list[int]]:
        groups = defaultdict(list)
        for index, (instance, _, _) in enumerate(points):
            groups[self._sweep(instance, name).key].append(index)
        most = min(self.path.lanes(16), 16)
        for group in groups.values():
            yield from (group[start : start + most] for start in range(0, len(group), most))

    def score(self, points: Sequence[Point], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
        """Each model's scores on one split."""
        raise NotImplementedError

    def _regularise(self, vector: Vector, scores: Scores, metrics: Sequence[str]) -> None:
        l2, penalty = self.path.objective.l2, self.path.objective.penalty
        if "objective" in metrics:
            terms = float(penalty.terms(vector, np).sum()) if penalty else 0.0
            scores["objective"] = scores["train_loss"] + l2 / 2 * float(vector @ vector) + terms
        if "grad_norm" in metrics:
            gradient = scores[f"train_{_GRADIENT}"] + l2 * vector + (penalty.gradient(vector, np) if penalty else 0)
            if penalty and penalty.kink:
                gradient = np.where(vector == 0, np.maximum(abs(gradient) - penalty.kink, 0), gradient)
            scores["grad_norm"] = float(np.linalg.norm(gradient))


class ModelEvaluator(Evaluator):
    """Passes every row through the model."""

    def score(self, points: Sequence[Point], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
        path, length = self.path, sweeps[0].length
        size = path.sweep_rows(len(points))
        # Fixed parts, so that threads change no sum.
        step = -(-length // (4 * size)) * size if path.heavy(size) else length
        parts = [range(start, min(start + step, length), size) for start in range(0, length, step)]
        read = share(lambda part: self._read(points, sweeps, wanted, part), parts, path.heavy(size))
        columns = {name: [piece for part in read for piece in part[name]] for name in read[0]}
        results: list[Scores] = [{} for _ in points]
        for name in wanted & {"loss", "accuracy"}:
            values = path.arrays.get(path.xp.concatenate(columns[name], axis=1))
            for result, sweep, own in zip(results, sweeps, values, strict=True):
                result[name] = sweep.mean(own)
        if _GRADIENT in wanted:
            for result, gradient in zip(results, path.arrays.get(sum(columns[_GRADIENT])), strict=True):
                result[_GRADIENT] = gradient
        for lane, (result, sweep) in enumerate(zip(results, sweeps, strict=True)):
            if names := wanted & path.objective.metrics.keys():
                result |= self._own_metrics(names, [piece[lane] for piece in columns["outputs"]], sweep)
        return results

    def _read(self, points: Sequence[Point], sweeps: Sequence[Sweep], wanted: set[str], part: range) -> Scores:
        """Per-sample scores in pieces of `part.step` rows."""
        path, arrays, sweep, lanes = self.path, self.path.arrays, sweeps[0], len(points)
        path.begin_evaluation(points[0][2])
        at = path.bind(arrays.stack([vector for _, vector, _ in points]))
        data = arrays.resident(sweep.split.x), arrays.resident(sweep.split.y)
        rows = None if sweep.consecutive else arrays.put(sweep.split.rows)
        columns = defaultdict(list)
        if _GRADIENT in wanted:
            gradient, weights = path.bind(path.xp.zeros_like(at.flat)), arrays.floats([s.weights for s in sweeps])
            columns[_GRADIENT].append(gradient.flat)
        for start in part:
            end = min(start + part.step, part.stop)
            span = slice(sweep.start + start, sweep.start + end)
            x, y = (array[span] if rows is None else arrays.take(array, rows[start:end]) for array in data)
            x, y = x[None], path.xp.stack([y] * lanes) if lanes > 1 else y[None]
            if _GRADIENT in wanted:
                batch = Batch(x, path.encode(y[None])[0], weights[:, start:end], end - start)
                columns["loss"].append(path.add_gradient(at, batch, gradient, losses="loss" in wanted, train=False))
                if wanted <= {_GRADIENT, "loss"}:
                    continue
            outputs = path.outputs(at, x)
            if "accuracy" in wanted:
                columns["accuracy"].append(path.correct(outputs, y))
            if wanted & path.objective.metrics.keys():
                columns["outputs"].append([path.as_module_gives(outputs, lane) for lane in range(lanes)])
            if "loss" in wanted and _GRADIENT not in wanted:
                columns["loss"].append(path.losses(outputs, y))
        return columns

    def _own_metrics(self, names: set[str], pieces: list[Any], sweep: Sweep) -> Scores:
        import torch
        from torch.utils._pytree import tree_map

        outputs = tree_map(lambda *parts: torch.cat(parts).cpu()[sweep.own], *pieces)
        targets, metrics = torch.from_numpy(sweep.split.y[sweep.split.rows]), self.path.objective.metrics
        return {name: own_metric(metrics[name], outputs, targets, sweep.shares) for name in names}


class QuadraticEvaluator(Evaluator):
    """A weighted sum of quadratics is one quadratic, which is found once for each split."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._sums: WeakKeyDictionary[Sweep, tuple[Vector, Vector, float]] = WeakKeyDictionary()

    def score(self, points: Sequence[Point], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
        results = []
        for (_, vector, _), sweep in zip(points, sweeps, strict=True):
            if sweep not in self._sums:
                rows = sweep.split.x[sweep.split.rows]
                diagonal, centre = merged(rows, sweep.shares)
                least = (sweep.shares @ (rows[:, 0] * (rows[:, 1] - centre) ** 2)).sum() / 2
                self._sums[sweep] = diagonal, centre, float(least)
            diagonal, centre, least = self._sums[sweep]
            offset = np.asarray(vector) - centre
            gradient = diagonal * offset
            results.append({_GRADIENT: gradient, "loss": least + float(gradient @ offset) / 2})
        return results
