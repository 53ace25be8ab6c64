"""Scoring models on whole splits. Models that read the same rows go through them together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.work import Vector
from fedsim_des.engine.path import Batch, Path
from fedsim_des.engine.quadratic import merged
from fedsim_des.engine.sweep import Sweep
from fedsim_des.engine.task import BY_ROW
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.objective import own_metric
from fedsim_des.problems.outputs import of_rows

Scored = tuple[Instance, Vector, NDArray[np.float64] | None]
Scores = dict[str, Any]
_OBJECTIVE, _GRADIENT = "<objective>", "<gradient>"
"""The data's part of the objective and its gradient, as scores whose names no metric of the user's can have."""
_SCORES = {"objective": f"train_{_OBJECTIVE}", "grad_norm": f"train_{_GRADIENT}"}
_LOSSES = {"loss", f"loss{BY_ROW}", _OBJECTIVE}


class Evaluator:
    """Sorts the metrics by split and the models into blocks, and adds the regularisation."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sweeps: WeakKeyDictionary[Instance, dict[str, Sweep]] = WeakKeyDictionary()

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str], share: Any) -> list[Scores]:
        """`share(function, items, heavy)` maps over threads."""
        wanted: dict[str, set[str]] = defaultdict(set)
        for metric in metrics:
            split, _, score = _SCORES.get(metric, metric).partition("_")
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
        return sweeps.get(name) or sweeps.setdefault(name, Sweep(instance, name, self.path))

    def _blocks(self, points: Sequence[Scored], name: str) -> Iterator[list[int]]:
        groups = defaultdict(list)
        for index, (instance, _, _) in enumerate(points):
            groups[self._sweep(instance, name).key].append(index)
        most = min(self.path.lanes(16), 16)
        for group in groups.values():
            yield from (group[start : start + most] for start in range(0, len(group), most))

    def score(self, points: Sequence[Scored], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
        """Each model's scores on one split."""
        raise NotImplementedError

    def _regularise(self, vector: Vector, scores: Scores, metrics: Sequence[str]) -> None:
        l2, penalty = self.path.objective.l2, self.path.objective.penalty
        if "objective" in metrics:
            terms = float(penalty.terms(vector, np).sum()) if penalty else 0.0
            scores["objective"] = scores[_SCORES["objective"]] + l2 / 2 * float(vector @ vector) + terms
        if "grad_norm" in metrics:
            gradient = scores[_SCORES["grad_norm"]] + l2 * vector + (penalty.gradient(vector, np) if penalty else 0)
            if penalty and penalty.kink:
                gradient = np.where(vector == 0, np.maximum(abs(gradient) - penalty.kink, 0), gradient)
            scores["grad_norm"] = float(np.linalg.norm(gradient))


class ModelEvaluator(Evaluator):
    """Passes every row through the model."""

    def score(self, points: Sequence[Scored], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
        path, length = self.path, sweeps[0].length
        size, whole = path.sweep_rows(len(points)), path.criterion.whole
        names = wanted & path.objective.metrics.keys()
        needs = {
            "loss": wanted & _LOSSES and not whole,
            "accuracy": wanted & {"accuracy", f"accuracy{BY_ROW}"},
            "outputs": names or (whole and wanted & _LOSSES and path.criterion.by_sample),
            _GRADIENT: _GRADIENT in wanted and not whole,
        }
        needed = {name for name, need in needs.items() if need}
        # Fixed parts, so that threads change no sum.
        step = -(-length // (4 * size)) * size if path.heavy(size) else length
        parts = [range(start, min(start + step, length), size) for start in range(0, length, step)]
        read = share(lambda part: self._read(points, sweeps, needed, part), parts if needed else [], path.heavy(size))
        columns = {name: [piece for part in read for piece in part[name]] for name in needed}
        results: list[Scores] = [{} for _ in points]
        for name in needed & {"loss", "accuracy"}:
            values = path.arrays.get(path.xp.concatenate(columns[name], axis=1))
            for result, sweep, own in zip(results, sweeps, values, strict=True):
                mean = getattr(sweep, name)
                result[name] = mean(own)
                if name + BY_ROW in wanted:
                    result[name + BY_ROW] = mean.by_row(own)
                if name == "loss" and _OBJECTIVE in wanted:
                    result[_OBJECTIVE] = sweep.objective(own)
        if _GRADIENT in needed:
            for result, gradient in zip(results, path.arrays.get(sum(columns[_GRADIENT])), strict=True):
                result[_GRADIENT] = gradient
        for lane, (result, sweep) in enumerate(zip(results, sweeps, strict=True)):
            outputs = _joined([piece[lane] for piece in columns["outputs"]], sweep) if "outputs" in needed else None
            if names:
                result |= self._own_metrics(names, outputs, sweep)
            if whole and wanted & _LOSSES:
                result |= self._whole_losses(wanted, points[lane], outputs, sweep)
            if whole and _GRADIENT in wanted:
                result[_GRADIENT] = self._gradient_by_client(points[lane], sweep)
        return results

    def _read(self, points: Sequence[Scored], sweeps: Sequence[Sweep], wanted: set[str], part: range) -> Scores:
        """Per-sample scores in pieces of `part.step` rows."""
        path, arrays, sweep, lanes = self.path, self.path.arrays, sweeps[0], len(points)
        path.begin_evaluation(points[0][2])
        at = path.bind(arrays.stack([vector for _, vector, _ in points]))
        data = arrays.resident(sweep.split.x), arrays.resident(sweep.split.y)
        rows = None if sweep.consecutive else arrays.put(sweep.split.rows)
        columns = defaultdict(list)
        if _GRADIENT in wanted:
            gradient = path.bind(path.xp.zeros_like(at.flat))
            weights = arrays.floats([each.objective.weights for each in sweeps])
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
            if "outputs" in wanted:
                columns["outputs"].append([path.as_module_gives(outputs, lane) for lane in range(lanes)])
            if "loss" in wanted and _GRADIENT not in wanted:
                columns["loss"].append(path.losses(outputs, y))
        return columns

    def _own_metrics(self, names: set[str], outputs: Any, sweep: Sweep) -> Scores:
        import torch

        targets, metrics = torch.from_numpy(sweep.split.y[sweep.split.rows]), self.path.objective.metrics
        ignored = self.path.criterion.ignored
        return {name: own_metric(metrics[name], outputs, targets, sweep.shares, ignored) for name in names}

    def _whole_losses(self, wanted: set[str], point: Scored, outputs: Any, sweep: Sweep) -> Scores:
        """A loss that exists only for a batch, on the whole split or on each client's rows."""
        import torch

        path, split, criterion = self.path, sweep.split, self.path.criterion
        path.begin_evaluation(point[2])
        at = path.bind(path.arrays.stack([point[1]]))

        @torch.no_grad()
        def values(pooled: bool) -> NDArray:
            found = np.zeros(sweep.length)
            for group in sweep.groups(pooled):
                rows = split.rows[group]
                if criterion.by_sample:
                    own = of_rows(outputs, group, len(split.rows))
                    found[sweep.own[group]] = criterion(own, torch.from_numpy(split.y[rows])).numpy()
                else:
                    x, y = (path.arrays.put(array[rows])[None] for array in (split.x, split.y))
                    found[sweep.own[group]] = path.arrays.get(path.losses(path.outputs(at, x), y))[0]
            return found

        scores: Scores = {f"loss{BY_ROW}": None}
        if "loss" in wanted:
            scores["loss"] = sweep.loss(values(sweep.pooled))
        if _OBJECTIVE in wanted:
            scores[_OBJECTIVE] = sweep.objective(values(False))
        return scores

    def _gradient_by_client(self, point: Scored, sweep: Sweep) -> NDArray:
        path, arrays, split = self.path, self.path.arrays, sweep.split
        path.begin_evaluation(point[2])
        at = path.bind(arrays.stack([point[1]]))
        gradient = path.bind(path.xp.zeros_like(at.flat))
        for rows in sweep.groups(pooled=False):
            x, y = (arrays.put(array[split.rows[rows]])[None] for array in (split.x, split.y))
            batch = Batch(x, y, arrays.floats([sweep.objective.factors[rows]]), x.shape[1])
            path.add_gradient(at, batch, gradient, train=False)
        return arrays.get(gradient.flat)[0]


def _joined(pieces: list[Any], sweep: Sweep) -> Any:
    """The outputs for the split's rows, from those of all rows that were read."""
    import torch
    from torch.utils._pytree import tree_map

    return of_rows(tree_map(lambda *parts: torch.cat(parts).cpu(), *pieces), sweep.own, sweep.length)


class QuadraticEvaluator(Evaluator):
    """A weighted sum of quadratics is one quadratic, which is found once for each split."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._sums: WeakKeyDictionary[Sweep, tuple[Vector, Vector, float]] = WeakKeyDictionary()

    def score(self, points: Sequence[Scored], sweeps: Sequence[Sweep], wanted: set[str], share: Any) -> list[Scores]:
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
            loss = least + float(gradient @ offset) / 2
            results.append({_GRADIENT: gradient, "loss": loss, _OBJECTIVE: loss, f"loss{BY_ROW}": None})
        return results
