"""The built-in metrics. Each gives a value for every group of rows in one pass, and NaN where it is undefined.

`groups` has each row's group, from 0 to `count` - 1. A row whose group is negative is left out.
"""

from collections.abc import Callable, Collection, Sequence
from math import log
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.target import split_percentile
from fedsim_des.problems.counting import Ints
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.padding import PADDING, is_real


class Predictions(NamedTuple):
    """All that the metrics need of a model's outputs. Each array is (rows, labels or targets of a row, ...)."""

    labels: NDArray
    """The targets, or the classes with -1 for padding."""
    guesses: NDArray
    ranked: NDArray | None = None
    """A last axis orders the rows by the probability of each class; for two classes, of class 1 alone."""
    surprise: NDArray | None = None
    """Minus the logarithm of the label's probability."""
    multilabel: bool = False
    """Whether a row's labels answer different questions, and are not positions of a sequence."""

    @classmethod
    def of_scores(
        cls,
        scores: NDArray,
        y: NDArray,
        wanted: Collection[str],
        multilabel: bool = False,
        ignored: int = PADDING,
        threshold: float = 0.0,
    ) -> Self:
        """From scores (labels, classes), for the `wanted` metrics. A single score is class 1 above `threshold`."""
        labels, single = np.where(is_real(y, ignored), y, -1).ravel(), scores.shape[1] == 1
        guesses = (scores[:, 0] > threshold).astype(np.int64) if single else scores.argmax(1)
        ranked, surprise = scores if single else None, None
        if "perplexity" in wanted or ("auroc" in wanted and not single):
            with np.errstate(divide="ignore", invalid="ignore"):
                logits = _logits(scores.astype(np.float64), threshold)
                shifted = logits - logits.max(1, keepdims=True)
                logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
            surprise = -logs[np.arange(len(logs)), labels]
            if "auroc" in wanted and not single:
                # Log-odds tell apart rows whose probabilities both round to 1.
                ranked = (np.diff(logits) if logits.shape[1] == 2 else logs).astype(scores.dtype)
        by_row = len(y), len(labels) // len(y)
        return cls(
            labels.reshape(by_row),
            guesses.reshape(by_row),
            None if ranked is None else ranked.reshape(*by_row, -1),
            None if surprise is None else surprise.reshape(by_row),
            multilabel,
        )

    @classmethod
    def joined(cls, pieces: Sequence[Self], rows: Ints) -> Self:
        """These rows of the pieces laid end to end."""
        columns = zip(*(piece[:-1] for piece in pieces), strict=True)
        return cls._make([*(None if own[0] is None else np.concatenate(own)[rows] for own in columns), pieces[0][-1]])


def _logits(scores: NDArray, threshold: float) -> NDArray:
    """With a column for each class. A model that has a loss of its own may give probabilities, or their logarithms."""
    if scores.shape[1] > 1:
        return np.log(scores) if scores.min() >= 0 and abs(scores.sum(1) - 1).max() < 1e-5 else scores
    if not threshold:
        return np.column_stack([np.zeros_like(scores), scores])
    chance = np.exp(scores) if threshold == log(0.5) else scores.clip(0, 1)
    return np.log(np.column_stack([1 - chance, chance]))


def auroc(found: Predictions, groups: Ints, count: int) -> NDArray:
    """Each class against the rest, or each label, averaged over those that some rows have and some lack."""
    assert found.ranked is not None
    labels, ranked = found.labels, found.ranked
    if not found.multilabel:
        groups, labels = groups.repeat(labels.shape[1]), labels.reshape(-1, 1)
        ranked = ranked.reshape(len(labels), 1, -1)
    total, defined = np.zeros(count), np.zeros(count)
    for column, own in enumerate(labels.T):
        real = (own >= 0) & (groups >= 0)
        rows = np.s_[:] if real.all() else real
        own, members, scores = own[rows], groups[rows], ranked[rows, column]
        ranks, sizes = _ranks(scores.T), np.bincount(members, minlength=count)
        starts, leading = np.cumsum(sizes) - sizes, members << 33
        classes = {0: 1} if scores.shape[1] == 1 else {label: label for label in np.flatnonzero(np.bincount(own))}
        for place, label in classes.items():
            keys = np.left_shift(ranks[place], 1, dtype=np.int64)
            keys |= leading
            keys |= own == label
            mixed, areas = _areas(keys, starts, sizes)
            total[mixed] += areas
            defined[mixed] += 1
        defined[members[np.flatnonzero(np.isnan(scores)) // scores.shape[1]]] = np.nan
    return _ratio(total, defined)


def _ranks(scores: NDArray) -> NDArray[np.uint32]:
    """Whole numbers in the order of the scores."""
    if scores.dtype != np.float32:
        return np.array([np.unique(own, return_inverse=True)[1] for own in scores], np.uint32)
    bits = np.add(scores, 0, order="C").view(np.int32)  # They order it, which saves a sort. Adding 0 unsigns a zero.
    bits ^= bits >> 31 | -(2**31)
    return bits.view(np.uint32)


def _areas(keys: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, NDArray]:
    """The groups with both positive and negative rows, and the share of such pairs that are in order; a tie is half.

    A row's key is its group, 32 bits of rank, and 1 if it is positive. Sorted, a group's keys begin at its `starts`.
    """
    keys.sort()
    places = (keys.astype(np.uint8) & 1).view(bool).nonzero()[0]
    above, passed = keys[places], places.astype(np.float64)
    tied = (keys[places - 1] | 1 == above).nonzero()[0]
    passed[tied] -= (keys.searchsorted(above[tied]) - keys.searchsorted(above[tied] - 1)) / 2
    owners = above >> 33
    positives = np.bincount(owners, minlength=len(sizes))
    mixed = ((positives > 0) & (positives < sizes)).nonzero()[0]
    positives, sums = positives[mixed], np.bincount(owners, passed, len(sizes))[mixed]
    least = positives * (starts[mixed] + (positives - 1) / 2)  # The sum of their places if they came first.
    return mixed, (sums - least) / (positives * (sizes[mixed] - positives))


def f1(found: Predictions, groups: Ints, count: int) -> NDArray:
    """The mean over the classes, or the labels, that occur or are predicted."""
    owners, classes, hits, occurs, predicted = _confusion(found, groups, count)
    counted = (occurs + predicted > 0) & (classes % 2 == 1 if found.multilabel else True)
    return _means(_ratio(2 * hits, occurs + predicted), owners, count, counted)


def balanced_accuracy(found: Predictions, groups: Ints, count: int) -> NDArray:
    """The mean recall of the classes that occur; with several labels, the mean of that over the labels."""
    owners, classes, hits, occurs, _ = _confusion(found, groups, count)
    columns = found.labels.shape[1] if found.multilabel else 1
    cells = owners * columns + classes // 2 if found.multilabel else owners
    return _mean_of_defined(_means(_ratio(hits, occurs), cells, count * columns, occurs > 0).reshape(count, -1))


def _confusion(found: Predictions, groups: Ints, count: int) -> tuple[NDArray, ...]:
    """For pairs of a group and a class: both, and the hits, labels and guesses. Label j has the classes 2j, 2j + 1."""
    real = (found.labels >= 0) & (groups >= 0)[:, None]
    first = 2 * np.arange(real.shape[1]) * found.multilabel
    width = int(max(found.labels.max(), found.guesses.max(), 1) + first[-1]) + 1
    start = groups[:, None] * width + first
    labels, guesses = (start + found.labels)[real], (start + found.guesses)[real]
    if count * width <= 2 * len(labels):
        pairs = np.arange(count * width)
    else:  # Most pairs never occur.
        pairs, places = np.unique(np.concatenate([labels, guesses]), return_inverse=True)
        labels, guesses = np.split(places, 2)
    counts = (np.bincount(own, minlength=len(pairs)) for own in (labels[labels == guesses], labels, guesses))
    return *np.divmod(pairs, width), *counts


def perplexity(found: Predictions, groups: Ints, count: int) -> NDArray:
    """e to the mean cross-entropy of the labels, whatever loss the model trains on."""
    assert found.surprise is not None
    owners = np.broadcast_to(groups[:, None], found.labels.shape)
    with np.errstate(over="ignore"):
        return np.exp(_means(found.surprise, owners, count, (found.labels >= 0) & (owners >= 0)))


def mae(found: Predictions, groups: Ints, count: int) -> NDArray:
    """The mean absolute error, over rows and targets."""
    return _means(abs(found.guesses - found.labels).mean(1, np.float64), groups, count, groups >= 0)


def r2(found: Predictions, groups: Ints, count: int) -> NDArray:
    """One less the squared error over the group's own variance, averaged over the targets that vary."""
    real, explained = groups >= 0, []
    groups = groups[real]
    for y, guesses in zip(found.labels[real].T.astype(np.float64), found.guesses[real].T, strict=True):
        origin = np.zeros(count)
        origin[groups] = y  # Measured from one of its own values, a constant target has no variance at all.
        spread = y - origin[groups]
        spread -= _means(spread, groups, count)[groups]
        errors = np.nan_to_num((y - guesses) ** 2, nan=np.inf, posinf=np.inf)
        explained.append(1 - _ratio(np.bincount(groups, errors, count), np.bincount(groups, spread**2, count)))
    return _mean_of_defined(np.column_stack(explained))


def _means(values: NDArray, groups: NDArray, count: int, counted: NDArray | slice = np.s_[:]) -> NDArray:
    groups = groups[counted]
    return _ratio(np.bincount(groups, values[counted], count), np.bincount(groups, minlength=count))


def _mean_of_defined(values: NDArray) -> NDArray:
    return _ratio(np.nansum(values, -1), (~np.isnan(values)).sum(-1))


def _ratio(above: NDArray, below: NDArray) -> NDArray:
    return above / np.where(below > 0, below, np.nan)


Metric = Callable[[Predictions, Ints, int], NDArray]
_BY_TASK: dict[str, list[Metric]] = {
    "classification": [auroc, f1, balanced_accuracy, perplexity],
    "regression": [mae, r2],
}
BUILT_IN = {metric.__name__: metric for metrics in _BY_TASK.values() for metric in metrics}


def is_built_in(name: str) -> bool:
    """One of `BUILT_IN`, or a percentile over clients of one of them, the loss or the accuracy."""
    found = split_percentile(name)
    return found[0] in (*BUILT_IN, "loss", "accuracy") if found else name in BUILT_IN


def built_in_for(instance: Instance) -> list[str]:
    return [metric.__name__ for metric in _BY_TASK.get(instance.task, ())]


def of_split(name: str, found: Predictions, offsets: Ints | None = None) -> float:
    """A metric of all rows together or, given where each client's rows begin, the mean of the clients' own."""
    sizes = np.diff([0, len(found.labels)] if offsets is None else offsets)
    return float(_mean_of_defined(BUILT_IN[name](found, np.arange(len(sizes)).repeat(sizes), len(sizes))))
