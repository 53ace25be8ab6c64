"""Geometric means over seeds, and their ratios, with 95% intervals, when some seeds give only a lower bound.

Amounts to a target are skewed and their ratios are the question, so all of this works on logarithms. Censored
seeds enter a log-normal likelihood. The intervals are jackknife ones: with nothing censored they are exactly
Student's and the paired t interval, and leaving out a seed from both methods at once keeps the pairing.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, stdtrit

_MOST_FOLDS = 100


class Interval(NamedTuple):
    """An estimate and its 95% limits. With one seed the limits are NaN."""

    estimate: float
    low: float
    high: float


class Sample(NamedTuple):
    """An amount for each seed. Where `reached` is false, the truth is known only to be greater."""

    amounts: np.ndarray
    reached: np.ndarray

    @property
    def bound_only(self) -> bool:
        """Whether so many seeds missed that an estimate would be an extrapolation."""
        count = self.reached.sum()
        return count < len(self.reached) and count < max(2, len(self.reached) / 2)


def typical(sample: Sample) -> Interval:
    """The geometric mean. If too many seeds missed, it is infinite and only `low` can say anything."""
    if np.isnan(sample.amounts).all():
        return Interval(nan, nan, nan)
    # Fewer than 6 seeds can all lie above the centre by a chance of more than 2.5%, so their missing bounds nothing.
    if not (sample.amounts > 0).any() or (not sample.reached.any() and len(sample.reached) < 6):
        return Interval(inf, 0, inf) if sample.bound_only else Interval(0, 0, 0)
    interval = _jackknife(_centres(sample, _least_positive(sample.amounts)))
    return Interval(inf, interval.low, inf) if sample.bound_only else interval


def at_least(sample: Sample) -> float:
    """What these seeds' own geometric mean is known to reach: that of the amounts, as if each miss had just arrived."""
    return typical(Sample(sample.amounts, np.ones_like(sample.reached))).estimate


def ratio(above: Sample, below: Sample) -> Interval:
    """The ratio of two geometric means over the same seeds, in the same order."""
    both = np.concatenate([above.amounts, below.amounts])
    if np.isnan(above.amounts).all() or not (both > 0).any() or (above.bound_only and below.bound_only):
        return Interval(nan, nan, nan)
    floor = _least_positive(both)
    interval = _jackknife(_centres(above, floor) - _centres(below, floor))
    if above.bound_only:
        return Interval(inf, interval.low, inf)
    return Interval(0, 0, interval.high) if below.bound_only else interval


def _least_positive(amounts: np.ndarray) -> float:
    """What a zero counts as: one seed that starts at the target must not make a geometric mean zero."""
    return float(amounts[amounts > 0].min())


def _centres(sample: Sample, floor: float) -> np.ndarray:
    """The mean logarithm from all seeds, then with each fold of seeds left out."""
    logs = np.log(np.fmax(sample.amounts, floor))
    folds = min(len(logs), _MOST_FOLDS) if len(logs) > 1 else 0
    kept = np.arange(len(logs)) % max(folds, 1) != np.arange(-1, folds)[:, None]
    weights = kept / kept.sum(axis=1, keepdims=True)
    if sample.reached.all() or sample.bound_only:
        return weights @ logs
    return _censored_normal_means(logs, sample.reached, weights)


def _censored_normal_means(values: np.ndarray, observed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The maximum-likelihood mean for each row of weights, by expectation-maximisation."""
    offset = values.mean()
    values = values - offset
    mean, spread = (weights @ values)[:, None], np.full((len(weights), 1), values.std() + 1e-6)
    for _ in range(500):
        z = (values - mean) / spread
        hazard = np.exp(-(z**2) / 2 - log_ndtr(-z)) / np.sqrt(2 * np.pi)
        first = np.where(observed, values, mean + spread * hazard)
        second = np.where(observed, values**2, mean**2 + spread**2 + spread * hazard * (values + mean))
        before, mean = (mean, spread), (weights * first).sum(axis=1, keepdims=True)
        spread = np.sqrt(np.maximum((weights * second).sum(axis=1, keepdims=True) - mean**2, 1e-12))
        if np.abs(np.subtract(before, (mean, spread))).max() < 1e-7:
            break
    return mean[:, 0] + offset


def _jackknife(centres: np.ndarray) -> Interval:
    centre, freedom = centres[0], len(centres) - 2
    margin = stdtrit(freedom, 0.975) * np.sqrt(freedom * centres[1:].var()) if freedom > 0 else nan
    # Through a logarithm and back, a constant such as 30 would come out as 30.000000000000004.
    return Interval(*(float(f"{value:.13g}") for value in np.exp([centre, centre - margin, centre + margin])))
