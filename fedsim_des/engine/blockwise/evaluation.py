"""Scoring models on whole splits. Models that read the same rows go through them together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Buffers, Vector
from fedsim_des.engine.backend import Scored, Scores, Share
from fedsim_des.engine.blockwise.clients import one_by_one, own_metric_by_client
from fedsim_des.engine.blockwise.primitives import Batch, Primitives
from fedsim_des.engine.blockwise.splits import SplitReader
from fedsim_des.engine.client_models import ClientModels
from fedsim_des.engine.task import BY_CLIENT, BY_ROW
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.metrics import BUILT_IN, Predictions, of_split
from fedsim_des.problems.objective import own_metric
from fedsim_des.problems.outputs import map_outputs, of_rows
from fedsim_des.problems.sparse import SparseRows

OBJECTIVE, GRADIENT = "<objective>", "<gradient>"
"""The data's part of the objective and its gradient, as scores whose names no metric of the user's can have."""
_SCORES = {"objective": f"train_{OBJECTIVE}", "grad_norm": f"train_{GRADIENT}"}
_LOSSES = {"loss", f"loss{BY_ROW}", OBJECTIVE}


class Evaluator:
    """Sorts the metrics by split and the models into blocks, and adds the regularisation."""

    def __init__(self, backend: Primitives) -> None:
        self.backend = backend
        self._readers: WeakKeyDictionary[Instance, dict[str, SplitReader]] = WeakKeyDictionary()

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str], share: Share) -> list[Scores]:
        wanted: dict[str, set[str]] = defaultdict(set)
        for metric in metrics:
            split, _, score = _SCORES.get(metric, metric).partition("_")
            wanted[split] |= {score, score.removesuffix(BY_CLIENT)}
        found = [self._score_in_turn(data, x, wanted) if type(x) is ClientModels else {} for data, x, _ in points]
        for name, scores in wanted.items():
            for block in self._blocks(points, name):
                readers = [self._reader(points[index][0], name) for index in block]
                results = self.score([points[index] for index in block], readers, scores, share)
                for index, result in zip(block, results, strict=True):
                    found[index] |= {f"{name}_{score}": value for score, value in result.items()}
        if "objective" in metrics or "grad_norm" in metrics:
            for (_, vector, _), own in zip(points, found, strict=True):
                self._regularise(np.asarray(vector, np.float64), own, metrics)
        return [{metric: scores[metric] for metric in metrics} for scores in found]

    def _reader(self, instance: Instance, name: str, in_turn: bool = False) -> SplitReader:
        readers, key = self._readers.setdefault(instance, {}), name + BY_CLIENT * in_turn
        return readers.get(key) or readers.setdefault(key, SplitReader(instance, name, self.backend, in_turn))

    def _score_in_turn(self, instance: Instance, models: ClientModels, wanted: dict[str, set[str]]) -> Scores:
        """Each client's rows of every split go through its own model, which is then let go."""
        if self.backend.criterion.whole and not self.backend.criterion.by_sample:
            raise InputError("to score each client's own model, every output of the model needs a row for each sample")
        readers = {name: self._reader(instance, name, in_turn=True) for name in wanted}
        needed = {name: self._needed(scores) for name, scores in wanted.items()}
        read: dict[str, list[Scores]] = {name: [] for name in wanted}
        done, size = dict.fromkeys(wanted, 0), self.backend.scored_rows(1)

        def read_up_to(name: str, end: int, x: Vector, buffers: Buffers) -> None:
            if end > done[name]:
                part = range(done[name], end, size)
                read[name].append(self._read([(instance, x, buffers)], [readers[name]], needed[name], part))
                done[name] = end

        for client, x, buffers in models:
            for name, reader in readers.items():
                start, end = reader.by_client[1][client : client + 2].tolist()
                if end > start:
                    read_up_to(name, start, models.x, models.buffers)
                    read_up_to(name, end, x, buffers)
        found: Scores = {}
        for name, reader in readers.items():
            read_up_to(name, reader.length, models.x, models.buffers)
            (scores,) = self._scores([(instance, models.x, models.buffers)], [reader], wanted[name], read[name])
            found |= {f"{name}_{score}": value for score, value in scores.items()}
        return found

    def _blocks(self, points: Sequence[Scored], name: str) -> Iterator[list[int]]:
        groups = defaultdict(list)
        for index, (instance, x, _) in enumerate(points):
            if type(x) is not ClientModels:
                groups[self._reader(instance, name).key].append(index)
        most = min(self.backend.lanes(16), 16)
        for group in groups.values():
            yield from (group[start : start + most] for start in range(0, len(group), most))

    def _regularise(self, vector: Vector, scores: Scores, metrics: Sequence[str]) -> None:
        l2, penalty = self.backend.objective.l2, self.backend.objective.penalty
        if "objective" in metrics:
            terms = float(penalty.terms(vector, np).sum()) if penalty else 0.0
            scores["objective"] = scores[_SCORES["objective"]] + l2 / 2 * float(vector @ vector) + terms
        if "grad_norm" in metrics:
            gradient = scores[_SCORES["grad_norm"]] + l2 * vector + (penalty.gradient(vector, np) if penalty else 0)
            if penalty and penalty.kink:
                gradient = np.where(vector == 0, np.maximum(abs(gradient) - penalty.kink, 0), gradient)
            scores["grad_norm"] = float(np.linalg.norm(gradient))

    def score(
        self, points: Sequence[Scored], readers: Sequence[SplitReader], wanted: set[str], share: Share
    ) -> list[Scores]:
        """Each model's scores on one split, by passing every row through it."""
        backend, length = self.backend, readers[0].length
        size, needed = backend.scored_rows(len(points)), self._needed(wanted)
        # Fixed parts, so that threads change no sum.
        step = -(-length // (4 * size)) * size if backend.heavy(size) else length
        parts = [range(start, min(start + step, length), size) for start in range(0, length, step)]
        read = share(lambda part: self._read(points, readers, needed, part), parts * bool(needed), backend.heavy(size))
        return self._scores(points, readers, wanted, read)

    def _needed(self, wanted: set[str]) -> set[str]:
        """What must be read of each row, and the built-in metrics that it is for."""
        backend, whole = self.backend, self.backend.criterion.whole
        names = wanted & backend.objective.own_metrics.keys()
        built_in = (wanted & BUILT_IN.keys()) - names
        needs = {
            "predictions": built_in,
            "loss": wanted & _LOSSES and not whole,
            "accuracy": wanted & {"accuracy", f"accuracy{BY_ROW}"},
            "outputs": names or (whole and wanted & _LOSSES and backend.criterion.by_sample),
            GRADIENT: GRADIENT in wanted and not whole,
        }
        return {name for name, need in needs.items() if need} | built_in

    def _scores(
        self, points: Sequence[Scored], readers: Sequence[SplitReader], wanted: set[str], read: list[Scores]
    ) -> list[Scores]:
        backend, whole, needed = self.backend, self.backend.criterion.whole, self._needed(wanted)
        names, built_in = wanted & backend.objective.own_metrics.keys(), needed & BUILT_IN.keys()
        columns = {name: [piece for part in read for piece in part[name]] for name in needed - built_in}
        results: list[Scores] = [{} for _ in points]
        for name in needed & {"loss", "accuracy"}:
            values = backend.arrays.get(backend.xp.concatenate(columns[name], axis=1))
            for result, reader, own in zip(results, readers, values, strict=True):
                result |= _means(name, own, reader, wanted)
        if GRADIENT in needed:
            for result, gradient in zip(results, backend.arrays.get(sum(columns[GRADIENT])), strict=True):
                result[GRADIENT] = gradient
        for lane, (result, reader) in enumerate(zip(results, readers, strict=True)):
            outputs = _joined([piece[lane] for piece in columns["outputs"]], reader) if "outputs" in needed else None
            if built_in:
                found = Predictions.joined([piece[lane] for piece in columns["predictions"]], reader.own)
                result |= {name: of_split(name, found, None if reader.pooled else reader.offsets) for name in built_in}
                for name in built_in:
                    if name + BY_CLIENT in wanted:
                        result[name + BY_CLIENT] = BUILT_IN[name](found, reader.owners, reader.clients)
            if names:
                result |= self._own_metrics(names, wanted, outputs, reader)
            if whole and wanted & _LOSSES:
                result |= self._whole_losses(wanted, points[lane], outputs, reader)
            if whole and GRADIENT in wanted:
                result[GRADIENT] = self._gradient_by_client(points[lane], reader)
        return results

    def _read(self, points: Sequence[Scored], readers: Sequence[SplitReader], wanted: set[str], part: range) -> Scores:
        """Per-sample scores in pieces of `part.step` rows."""
        backend, arrays, reader, lanes = self.backend, self.backend.arrays, readers[0], len(points)
        backend.begin_evaluation(points[0][2])
        at = backend.bind(arrays.stack([vector for _, vector, _ in points]))
        split, sparse = reader.split, backend.reads_sparse or type(reader.split.x) is SparseRows
        rows = None if reader.consecutive else reader.read

        def piece(data: NDArray, start: int, end: int) -> Any:
            span = slice(reader.start + start, reader.start + end)
            if sparse and data is split.x:
                return backend.gather([(data, np.r_[span] if rows is None else rows[start:end])])
            data = arrays.data_set(data)
            return (data[span] if rows is None else arrays.take(data, arrays.put(rows[start:end])))[None]

        columns = defaultdict(list)
        if GRADIENT in wanted:
            gradient, total = backend.bind(arrays.empty(*at.flat.shape)), backend.xp.zeros_like(at.flat)
            weights = arrays.floats([each.objective.weights for each in readers])
            columns[GRADIENT].append(total)
        for start in part:
            end = min(start + part.step, part.stop)
            x, y = piece(split.x, start, end), piece(split.y, start, end)
            y = backend.xp.concatenate([y] * lanes) if lanes > 1 else y
            if GRADIENT in wanted:
                batch = Batch(x, backend.encode(y[None])[0], weights[:, start:end], end - start)
                columns["loss"].append(backend.gradient(at, batch, gradient, losses="loss" in wanted, train=False))
                total += gradient.flat
                if wanted <= {GRADIENT, "loss"}:
                    continue
            outputs = backend.outputs(at, x)
            if "accuracy" in wanted:
                columns["accuracy"].append(backend.correct(outputs, y))
            if "predictions" in wanted:
                labels, scores = arrays.get(y[0]), (backend.scores(outputs, y, lane) for lane in range(lanes))
                columns["predictions"].append([reader.predictions(own, labels, wanted) for own in scores])
            if "outputs" in wanted:
                columns["outputs"].append([backend.as_module_gives(outputs, lane) for lane in range(lanes)])
            if "loss" in wanted and GRADIENT not in wanted:
                columns["loss"].append(backend.losses(outputs, y))
        return columns

    def _own_metrics(self, names: set[str], wanted: set[str], outputs: Any, reader: SplitReader) -> Scores:
        import torch

        targets, metrics = torch.from_numpy(reader.split.y[reader.split.rows]), self.backend.objective.metrics
        ignored = self.backend.criterion.ignored
        scores: Scores = {name: own_metric(metrics[name], outputs, targets, reader.shares, ignored) for name in names}
        for name in names:
            if name + BY_CLIENT in wanted:
                scores[name + BY_CLIENT] = own_metric_by_client(metrics[name], outputs, targets, reader)
        return scores

    def _whole_losses(self, wanted: set[str], point: Scored, outputs: Any, reader: SplitReader) -> Scores:
        """A loss that exists only for a batch, on the whole split or on each client's rows."""
        import torch

        backend, split, criterion = self.backend, reader.split, self.backend.criterion
        backend.begin_evaluation(point[2])
        at = backend.bind(backend.arrays.stack([point[1]]))

        @torch.no_grad()
        def of_batch(group: Any) -> NDArray:
            rows = split.rows[group]
            if criterion.by_sample:
                return criterion(of_rows(outputs, group, len(split.rows)), torch.from_numpy(split.y[rows])).numpy()
            x, y = (backend.arrays.put(array[rows])[None] for array in (split.x, split.y))
            return backend.arrays.get(backend.losses(backend.outputs(at, x), y))[0]

        def values(pooled: bool) -> NDArray:
            found = np.zeros(reader.length)
            for group in reader.groups(pooled):
                found[reader.own[group]] = of_batch(group)
            return found

        scores: Scores = {f"loss{BY_ROW}": None}
        if "loss" in wanted:
            scores["loss"] = reader.loss(values(reader.pooled))
        if f"loss{BY_CLIENT}" in wanted:
            # A row of padding alone has 0, and every other the batch's loss.
            scores[f"loss{BY_CLIENT}"] = one_by_one(lambda own: max(of_batch(own), key=abs), reader)
        if OBJECTIVE in wanted:
            scores[OBJECTIVE] = reader.objective(values(False))
        return scores

    def _gradient_by_client(self, point: Scored, reader: SplitReader) -> NDArray:
        backend, arrays, split = self.backend, self.backend.arrays, reader.split
        backend.begin_evaluation(point[2])
        at = backend.bind(arrays.stack([point[1]]))
        gradient, total = backend.bind(arrays.empty(*at.flat.shape)), backend.xp.zeros_like(at.flat)
        for rows in reader.groups(pooled=False):
            x, y = (arrays.put(array[split.rows[rows]])[None] for array in (split.x, split.y))
            batch = Batch(x, y, arrays.floats([reader.objective.factors[rows]]), x.shape[1])
            backend.gradient(at, batch, gradient, train=False)
            total += gradient.flat
        return arrays.get(total)[0]


def _means(name: str, values: NDArray, reader: SplitReader, wanted: set[str]) -> Scores:
    """The loss or the accuracy, in each form that is wanted."""
    mean = getattr(reader, name)
    forms = {name + BY_ROW: mean.by_row, name + BY_CLIENT: mean.by_client}
    scores = {name: mean(values)} | {key: form(values) for key, form in forms.items() if key in wanted}
    return scores | ({OBJECTIVE: reader.objective(values)} if name == "loss" and OBJECTIVE in wanted else {})


def _joined(pieces: list[Any], reader: SplitReader) -> Any:
    """The outputs for the split's rows, from those of all rows that were read."""
    import torch

    return of_rows(map_outputs(lambda *parts: torch.cat(parts).cpu(), *pieces), reader.own, reader.length)
