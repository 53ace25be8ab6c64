"""A metric's course over time or cost, on a grid that all methods share."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.intervals import Interval, median_limits
from fedsim_des.analysis.targets import check_measure, check_metric, higher_is_better
from fedsim_des.core.target import should_rise

_WIDE_GAP = 0.25
"""Skipped rounds, as a share of the rounds before them, past which a straight line is only a guess."""


class _Course(NamedTuple):
    along: np.ndarray
    rounds: np.ndarray
    values: np.ndarray


@remembered
def curves(folder: Folder, metric: str = "train_loss", x: str = "time", steps: int = 200) -> pd.DataFrame:
    """The median and quartiles over seeds of a metric, on a grid of `steps` even steps of `x`, and finer ones early.

    A run's value is interpolated over rounds that were not evaluated; `measured` is false where most runs are in a
    wide gap. A run keeps its last value when it ends, so that no seed drops out. One that diverged or crashed is
    infinitely bad from then on. A curve ends when most of its runs have.
    """
    check_metric(folder, metric)
    check_measure(folder, x)
    courses, worst = _courses(folder, metric, "round" if x == "rounds" else x), _worst(folder, metric)
    status, spent = folder.runs["status"].to_numpy(), folder.runs[x].fillna(0).to_numpy()
    # A method that is not private has no epsilon, or an infinite one.
    measurable = np.isfinite(folder.runs[x].to_numpy(float))
    lasts = np.array([np.nan_to_num(course.along, posinf=0).max(initial=0) for course in courses])
    firsts = pd.Series([course.along[course.along > 0].min(initial=np.inf) for course in courses], dtype=float)
    firsts = firsts.groupby(folder.points_of(folder.runs)).min()
    ends = pd.Series([np.quantile(lasts[case.runs], 0.5, method="higher") for case in folder.cases])
    points = np.array([case.point for case in folder.cases])
    grids = {point: _grid(firsts[point], own.max(), steps) for point, own in ends.groupby(points)}
    frames, outside = [], folder.is_baseline(folder.runs)
    for case, end in zip(folder.cases, ends, strict=True):
        if (x == "epsilon" or outside[case.runs[0]]) and not measurable[case.runs].any():
            continue
        grid = np.append(grids[case.point][grids[case.point] < end], end)
        table = np.empty((len(case.runs), len(grid)))
        guessed = np.zeros(table.shape, bool)
        for row, guess, run in zip(table, guessed, case.runs, strict=True):
            row[:], guess[:] = _values_at(courses[run], grid, worst)
            if status[run] in FAILED and status[run] != "stalled":
                row[grid >= spent[run]] = worst
        low, median, high = (_quantile(table, share) for share in (0.25, 0.5, 0.75))
        keys = {**folder.points[case.point]["values"], "method": case.method}
        rest = {"lower_quartile": low, "upper_quartile": high, "measured": guessed.mean(axis=0) <= 0.5}
        frames.append(pd.DataFrame({**keys, x: grid, metric: median, **rest}))
    columns = [*folder.keys, x, metric, "lower_quartile", "upper_quartile", "measured"]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


def last_values(folder: Folder, metric: str) -> np.ndarray:
    """Each run's last value of a metric; one that diverged or crashed has the worst."""
    worst = _worst(folder, metric)
    last = np.array([values[-1] if len(values) else worst for *_, values in _courses(folder, metric, "round")])
    last[folder.runs["status"].isin(["diverged", "error"])] = worst
    return last


def final_values(folder: Folder, metric: str) -> list[Interval]:
    """For each case, the median over seeds of a metric's last value, with its 95% limits."""
    last, found = last_values(folder, metric), []
    for values in (last[case.runs] for case in folder.cases):
        low, high = median_limits(values, logarithmic=not higher_is_better(folder, metric))
        if should_rise(metric):  # The built-in scores end at 1, and all but R² begin at 0.
            low, high = np.clip([low, high], min(-np.inf if "r2" in metric else 0, values.min()), max(1, values.max()))
        found.append(Interval(float(_quantile(values, 0.5)), float(low), float(high)))
    return found


def baseline_levels(folder: Folder, metric: str, point: int) -> dict[str, float]:
    """Where each baseline ends. Having no time or cost, it is a level and not a curve."""
    cases = zip(folder.cases, folder.is_baseline(folder.by_case([])), strict=True)
    own = [case for case, outside in cases if outside and case.point == point]
    levels = {case.method: float(_quantile(last_values(folder, metric)[case.runs], 0.5)) for case in own}
    return {method: level for method, level in levels.items() if np.isfinite(level)}


def _grid(first: float, end: float, steps: int) -> np.ndarray:
    """Even steps to the end, and geometric ones from the first evaluation for as long as they are finer."""
    even = end * np.arange(steps + 1) / steps
    if not first < end / 10:
        return np.unique(even)
    return np.union1d(even, np.exp(np.arange(np.log(first) + 1e-12, np.log(end / 10), np.log1p(10 / steps))))


def _values_at(course: _Course, grid: np.ndarray, worst: float) -> tuple[np.ndarray, np.ndarray]:
    """A run's value at each point of a grid, and whether that point lies in a wide gap between evaluations."""
    along, rounds, values = course
    if not len(values):
        return np.full(len(grid), worst), np.zeros(len(grid), bool)
    after = np.searchsorted(along, grid, side="right")
    left, right = np.maximum(after - 1, 0), np.minimum(after, len(along) - 1)
    skipped = np.where(grid > along[left], rounds[right] - rounds[left] - 1, 0)
    # Between one round and the next the model stands still, so only skipped rounds are bridged.
    bridged = (skipped > 0) & np.isfinite(values[left]) & np.isfinite(values[right])
    found = np.where(bridged, np.interp(grid, along, values), values[left])
    return np.where(after > 0, found, worst), skipped > _WIDE_GAP * rounds[left]


def _worst(folder: Folder, metric: str) -> float:
    return -np.inf if higher_is_better(folder, metric) else np.inf


def _courses(folder: Folder, metric: str, x: str) -> list[_Course]:
    """For each run, where it was evaluated and with what result."""
    rows = folder.metrics[folder.metrics[metric].notna()]
    columns = [rows[name].to_numpy(float) for name in (x, "round", metric)]
    positions = rows.groupby(folder.runs_of(rows)).indices
    return [_Course(*(column[positions.get(run, [])] for column in columns)) for run in range(len(folder.runs))]


def _quantile(values: np.ndarray, share: float) -> np.ndarray:
    """The midpoint rule; NumPy's own turns infinities into NaN."""
    return np.quantile(values, share, axis=0, method="lower") / 2 + np.quantile(values, share, 0, method="higher") / 2
