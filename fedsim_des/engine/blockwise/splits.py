"""How a split is read for evaluation, and what each of its rows weighs in a score."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.engine.blockwise.primitives import Primitives
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.problems.metrics import Predictions


class SplitReader:
    """A split, read as a run of consecutive rows where it nearly is one, which saves gathering them."""

    def __init__(self, instance: Instance, name: str, backend: Primitives) -> None:
        self.split: Split = getattr(instance, name)
        self.criterion, rows = backend.criterion, self.split.rows
        self.masses = self.criterion.masses(self.split.y)
        x, y = self.split.x, self.split.y
        self.multilabel = instance.multilabel or (y.ndim == 2 and x.dtype.kind == "f" and x.ndim != 3)
        """Whether the columns of y can be labels of their own. They cannot if the inputs are a sequence."""
        self.equal = name != "train"
        self.pooled = self.equal or backend.objective.pools_rows
        self.offsets = np.array([0, len(rows)]) if self.equal else instance.offsets
        self.shares = np.full(len(rows), 1 / len(rows))
        if not self.equal:
            self.shares = np.repeat(instance.shares / np.maximum(instance.samples, 1), instance.samples)
        self.start, end = int(rows.min()), int(rows.max()) + 1
        self.consecutive = len(rows) >= 0.75 * (end - self.start)
        self.length = end - self.start if self.consecutive else len(rows)
        self.own = rows - self.start if self.consecutive else np.arange(len(rows))
        """The split's rows among those that are read."""
        self.key = (id(self.split.x), id(self.split.y), self.start, end) if self.consecutive else id(self)

    def predictions(self, scores: NDArray, y: NDArray, wanted: set[str]) -> Predictions:
        """What the `wanted` built-in metrics need of some rows."""
        criterion = self.criterion
        if criterion.classifies:
            multilabel = self.multilabel and scores.shape[1] == 1
            return Predictions.of_scores(scores, y, wanted, multilabel, criterion.ignored, criterion.threshold)
        if scores.size != y.size:
            raise InputError("mae and r2 need one output for each target; write a metric of your own", ("problem",))
        return Predictions(y, scores.reshape(y.shape))

    def groups(self, pooled: bool) -> list[slice]:
        """The batches whose losses make up a score: the whole split, or each client's rows."""
        edges = [0, len(self.own)] if pooled else self.offsets.tolist()
        return [slice(start, end) for start, end in pairwise(edges) if end > start]

    @cached_property
    def loss(self) -> "Mean":
        """The loss as torch gives it on the split."""
        if not self.criterion.adds_samples:
            return self._mean(self.masses)
        return Mean(self, self.shares * len(self.own) * self._real) if self.pooled else self.objective

    @cached_property
    def objective(self) -> "Mean":
        """What training minimises: the clients' own losses, by their shares."""
        if self.criterion.adds_samples:
            sizes = np.diff(self.offsets)
            return Mean(self, self.shares * sizes.repeat(sizes) * self._real)
        if self.masses is None:
            return self.loss
        return Mean(self, self._by_client(self.masses[self.split.rows]) * self._real)

    @cached_property
    def accuracy(self) -> "Mean":
        return self._mean(self.criterion.real_labels(self.split.y))

    @cached_property
    def _real(self) -> NDArray | bool:
        labels = self.criterion.real_labels(self.split.y) if self.criterion.classifies else None
        return True if labels is None else labels[self.split.rows] > 0

    def _mean(self, masses: NDArray | None) -> "Mean":
        if masses is None:
            return Mean(self, self.shares, np.ones(len(self.own)), self.equal)
        masses = masses[self.split.rows]
        factors = (self.shares if self.pooled else self._by_client(masses)) * self._real
        return Mean(self, factors / (factors @ masses), masses, self.equal)

    def _by_client(self, masses: NDArray) -> NDArray:
        """Each row's client's share, over that client's whole mass."""
        sizes = np.diff(self.offsets)
        owners = np.arange(len(sizes)).repeat(sizes)
        totals = np.bincount(owners, masses)[owners]
        return self.shares * sizes[owners] / np.where(totals > 0, totals, np.inf)


class Mean:
    """A score that is a weighted sum of the rows' values. With `masses`, it is a mean of values over masses."""

    def __init__(
        self, reader: SplitReader, factors: NDArray, masses: NDArray | None = None, equal: bool = False
    ) -> None:
        self.own, self.length, self.factors, self.masses = reader.own, reader.length, factors, masses
        self.counted = self.own if factors.all() else self.own[factors != 0]
        self.divisor = masses.sum(dtype=np.float64) if equal and masses is not None else None

    @cached_property
    def weights(self) -> NDArray:
        """The factors of the rows that are read."""
        return np.bincount(self.own, self.factors, self.length)

    def __call__(self, values: NDArray) -> float:
        if self.divisor is not None:  # Exact, so that an accuracy meets a target that it equals.
            return float(values[self.counted].sum(dtype=np.float64) / (self.divisor or np.nan))
        mean = float(self.weights @ values)
        return mean if np.isfinite(mean) else float(self.factors[self.factors != 0] @ values[self.counted])

    def by_row(self, values: NDArray) -> tuple[NDArray, NDArray] | None:
        """Each row's own score, and weights that sum to 1."""
        if self.masses is None or ((self.masses == 0) & (self.factors != 0) & (values[self.own] != 0)).any():
            return None
        scores = np.divide(values[self.own], self.masses, out=np.zeros(len(self.own)), where=self.masses > 0)
        return scores, self.factors * self.masses
