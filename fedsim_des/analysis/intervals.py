"""Geometric means over seeds, and their ratios, with 95% intervals, when some seeds give only a lower bound.

Amounts to a target are skewed and their ratios are the question, so all of this works on logarithms. Censored
seeds enter a log-normal likelihood. The intervals are jackknife ones: with nothing censored they are exactly
Student's and the paired t interval, and leaving out a seed from both methods at once keeps the pairing.
"""

from math import inf, isnan, nan
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, log_ndtr, stdtrit

_MOST_FOLDS = 100


class Interval(NamedTuple):
    """An estimate and its 95% limits. With one seed the limits are NaN."""

    estimate: float
    low: float
    high: float


class Sample(NamedTuple):
    """An amount for each seed. Where `reached` is false, the truth is known only to be greater.

    An amount that is only bracketed lies between `earliest` and `latest`, which is infinite if it may be a miss.
    """

    amounts: np.ndarray
    reached: np.ndarray
    earliest: np.ndarray | None = None
    latest: np.ndarray | None = None

    @property
    def ends(self) -> tuple["Sample", "Sample"]:
        """The sample with every seed at the low end of its bracket, and at the high end."""
        if self.earliest is None or self.latest is None:
            return self, self
        sure = np.isfinite(self.latest)
        early = Sample(self.earliest, self.reached | (self.earliest < self.amounts))
        return early, Sample(np.where(sure, self.latest, self.amounts), sure)

    @property
    def bracketed(self) -> bool:
        early, late = self.ends
        if np.isnan(self.amounts).all():
            return False
        return bool((early.amounts < late.amounts).any() or (early.reached != late.reached).any())

    @property
    def bound_only(self) -> bool:
        """Whether so many seeds missed that an estimate would be an extrapolation."""
        count = self.reached.sum()
        return count < len(self.reached) and count < max(2, len(self.reached) / 2)


def typical(sample: Sample) -> Interval:
    """The geometric mean. If too many seeds missed, it is infinite and only `low` can say anything."""
    interval = _typical(sample)
    if not sample.bracketed:
        return interval
    interval = _spanning(interval, *map(_typical, sample.ends))
    return interval._replace(low=0) if _from_zero(sample) else interval


def at_least(sample: Sample) -> float:
    """What these seeds' own geometric mean is known to reach: each at its earliest, and a miss as it stopped."""
    early = Sample(sample.ends[0].amounts, np.ones_like(sample.reached))
    return 0 if _from_zero(sample) else _typical(early).estimate


def ratio(above: Sample, below: Sample) -> Interval:
    """The ratio of two geometric means over the same seeds, in the same order."""
    interval = _ratio(above, below)
    if not (above.bracketed or below.bracketed):
        return interval
    estimate, low, high = _spanning(interval, *map(_ratio, above.ends, reversed(below.ends)))
    return Interval(estimate, 0 if _from_zero(above) else low, inf if _from_zero(below) else high)


def median_limits(values: np.ndarray, logarithmic: bool) -> tuple[float, float]:
    """95% limits for the median. From 6 values on they are order statistics, which assume nothing.

    Fewer cannot bound a median by themselves, so they get Student's interval, widened to hold their own median.
    """
    values, count = np.sort(values), len(values)
    if outside := int((bdtr(np.arange(count), count, 0.5) <= 0.025).sum()):
        return float(values[outside - 1]), float(values[-outside])
    if count < 2 or not np.isfinite(values).all():
        return nan, nan
    logarithmic = logarithmic and values[0] > 0
    scaled = np.log(values) if logarithmic else values
    limits = scaled.mean() + np.array([-1, 1]) * stdtrit(count - 1, 0.975) * scaled.std(ddof=1) / np.sqrt(count)
    with np.errstate(over="ignore"):
        low, high = np.exp(limits) if logarithmic else limits
    return float(min(low, np.median(values))), float(max(high, np.median(values)))


def _spanning(interval: Interval, least: Interval, most: Interval) -> Interval:
    """`interval`, widened to those at the ends of the brackets. With one seed, that is the bracket alone."""
    low = 0 if isnan(least.estimate) else np.nanmin([*interval, least.estimate, least.low])
    high = inf if isnan(most.estimate) else np.nanmax([*interval, most.estimate, most.high])
    return Interval(interval.estimate, float(low), float(high))


def _from_zero(sample: Sample) -> bool:
    return bool(((sample.ends[0].amounts == 0) & (sample.amounts > 0)).any())


def _typical(sample: Sample) -> Interval:
    if np.isnan(sample.amounts).all():
        return Interval(nan, nan, nan)
    # Fewer than 6 seeds can all lie above the centre by a chance of more than 2.5%, so their missing bounds nothing.
    if not (sample.amounts > 0).any() or (not sample.reached.any() and len(sample.reached) < 6):
        return Interval(inf, 0, inf) if sample.bound_only else Interval(0, 0, 0)
    interval = _jackknife(_centres(sample))
    return Interval(inf, interval.low, inf) if sample.bound_only else interval


def _ratio(above: Sample, below: Sample) -> Interval:
    over, under = (above.amounts > 0).any(), (below.amounts > 0).any()
    unknown = np.isnan(above.amounts).all() or np.isnan(below.amounts).all()
    if unknown or not (over or under) or (above.bound_only and below.bound_only):
        return Interval(nan, nan, nan)
    if not (over and under):
        nothing = below if over else above
        return Interval(nan, 0, inf) if nothing.bound_only else Interval(*[inf if over else 0] * 3)
    interval = _jackknife(_centres(above) - _centres(below))
    if above.bound_only:
        return Interval(inf, interval.low, inf)
    return Interval(0, 0, interval.high) if below.bound_only else interval


def _centres(sample: Sample) -> np.ndarray:
    """The mean logarithm from all seeds, then with each fold of seeds left out."""
    # One seed that needed nothing must not make a geometric mean zero.
    logs = np.log(np.fmax(sample.amounts, sample.amounts[sample.amounts > 0].min()))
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
