"""How a split is read for evaluation, and what each of its rows weighs in a score."""

from functools import cached_property
from itertools import pairwise
from weakref import proxy

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.errors import InputError
from fedsim_des.engine.blockwise.primitives import Primitives
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.problems.metrics import Predictions


class SplitReader:
    """A split, read as a run of consecutive rows where it nearly is one, which saves gathering them."""

    def __init__(self, instance: Instance, name: str, backend: Primitives, in_turn: bool = False) -> None:
        """With `in_turn`, one client's rows are read after another's."""
        self.clients = len(instance.shares)
        # Not the instance itself, which would keep it alive as the key of its own reader.
        self._owners = instance.offsets if name == "train" else instance.owners(name)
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
        self.consecutive = len(rows) >= 0.75 * (end - self.start) and not in_turn
        self.length = end - self.start if self.consecutive else len(rows)
        self.own = rows - self.start if self.consecutive else np.arange(len(rows))
        """The split's rows among those that are read."""
        self.read = rows
        """The rows that are read, unless they are consecutive."""
        if in_turn:
            self.read, self.own = rows[self.by_client[0]], self.by_client[0].argsort()
        self.key = (id(self.split.x), id(self.split.y), self.start, end) if self.consecutive else id(self)

    @cached_property
    def owners(self) -> NDArray[np.int64]:
        """The client of each of the split's rows, or -1."""
        return self._owners if self.equal else np.arange(self.clients).repeat(np.diff(self._owners))

    @cached_property
    def by_client(self) -> tuple[NDArray, NDArray]:
        """The split's places in the order of their clients, and where each client's begin, then where the last end."""
        order = self.owners.argsort(kind="stable")
        return order, self.owners[order].searchsorted(np.arange(self.clients + 1))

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
        self.reader = proxy(reader)  # It holds this, and a cycle would keep a finished seed's data in memory.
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

    @cached_property
    def _bins(self) -> tuple[NDArray, NDArray]:
        """For each row that is read, its client plus 1, or 0 if it does not count; and each client's divisor."""
        bins, clients = np.zeros(self.length, np.intp), self.reader.clients
        bins[self.own] = own = (self.reader.owners + 1) * (self.factors != 0)
        masses = np.bincount(own, self.masses, clients + 1)[1:]
        return bins, np.where(masses > 0, 1.0 if self.masses is None else masses, np.nan)

    def by_client(self, values: NDArray) -> NDArray:
        """Each client's score on its own rows. One that is no number counts as infinite, not as missing."""
        bins, divisors = self._bins
        sums = np.bincount(bins, values, len(divisors) + 1)[1:]
        sums[np.isnan(sums)] = np.inf
        return sums / divisors

    def by_row(self, values: NDArray) -> tuple[NDArray, NDArray] | None:
        """Each row's own score, and weights that sum to 1."""
        if self.masses is None or ((self.masses == 0) & (self.factors != 0) & (values[self.own] != 0)).any():
            return None
        scores = np.divide(values[self.own], self.masses, out=np.zeros(len(self.own)), where=self.masses > 0)
        return scores, self.factors * self.masses
