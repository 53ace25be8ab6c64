"""What each run spent to reach a target, and what a run that missed it is known to need."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import FAILED, Folder
from fedsim_des.core.errors import InputError, unknown

MEASURES = ("time", "cost", "rounds", "local_cost", "energy", "money", "bytes")
Wanted = Mapping[str, Any] | None
"""A target as a scenario writes it, such as `{"train_loss": 0.8, "sustain": 3}`. None is the scenario's own."""


class Target(NamedTuple):
    """A threshold that a metric must meet on `sustain` evaluations in a row."""

    metric: str
    threshold: float
    above: bool
    sustain: int

    def __str__(self) -> str:
        held = f" for {self.sustain} evaluations" if self.sustain > 1 else ""
        return f"{self.metric} {'at least' if self.above else 'at most'} {self.threshold:g}{held}"


def higher_is_better(folder: Folder, metric: str) -> bool:
    """As the scenario's target says, if it is on this metric; otherwise only for accuracies."""
    targets = (point["target"] for point in folder.points if point["target"])
    return next((target["above"] for target in targets if target["metric"] == metric), metric.endswith("_accuracy"))


def check_measure(folder: Folder, measure: str) -> None:
    if measure not in MEASURES:
        raise InputError(unknown("measure", measure, MEASURES))
    source = {"energy": "fleet.power", "money": "fleet.price", "bytes": "payload"}.get(measure)
    if source and folder.runs[measure].isna().all():
        raise InputError(f"this study has no {measure}: that needs `{source}` in its scenario")


def check_metric(folder: Folder, metric: str) -> None:
    if folder.manifest["timing_only"]:
        raise InputError("a timing-only study has no metrics")
    if metric not in folder.metric_names:
        raise InputError(unknown("metric", metric, folder.metric_names))


def own_target(folder: Folder, point: int) -> Target | None:
    """The scenario's target at a sweep point."""
    target = folder.points[point]["target"]
    if not target or folder.manifest["timing_only"]:
        return None
    return Target(*(target[field] for field in Target._fields))


def has_target(folder: Folder, target: Wanted = None) -> bool:
    return target is not None or any(own_target(folder, point) for point in range(len(folder.points)))


def to_target(folder: Folder, target: Wanted = None) -> pd.DataFrame:
    """A row per run: whether it `reached` the target, and the time, cost and so on that it had spent by then.

    For a run that missed, the amounts are lower bounds: what it had spent when it stopped. One that diverged,
    stalled or crashed will never arrive, so its bound is the budget, or the most that any run spent if that is more.
    """
    if not has_target(folder, target):
        cause = "a timing-only study has no target" if folder.manifest["timing_only"] else "the scenario has no target"
        raise InputError(f"{cause}; for a study that trains, give one such as target={{'train_loss': 0.5}}")
    if target is None:
        arrival = folder.runs[[f"{measure}_to_target" for measure in MEASURES]].set_axis(MEASURES, axis=1)
    else:
        arrival = _first_arrival(folder, _parse(folder, target))
    reached, spent = arrival["time"].notna(), folder.runs[list(MEASURES)].astype(float)
    budgets = pd.DataFrame([point["stop"] for point in folder.points], columns=MEASURES, dtype=float)
    horizon = np.fmax(_most_at_point(folder, spent), budgets.to_numpy()[folder.points_of(folder.runs)])
    bounds = spent.mask(folder.runs["status"].isin(FAILED), horizon, axis=0)
    return _per_run(folder, reached, arrival.where(reached, bounds, axis=0))


def per_round(folder: Folder) -> pd.DataFrame:
    """Like `to_target`, for the amounts that a round takes. A run that failed counts as slower than any other."""
    runs = folder.runs
    finished = ~runs["status"].isin(FAILED) & (runs["rounds"] > 0)
    # A run's totals include a last round that the budget cut short; those of its last model do not.
    last = folder.metrics.groupby(folder.runs_of(folder.metrics)).last().rename(columns={"round": "rounds"})
    spent = last[list(MEASURES)].reindex(runs.index).astype(float).fillna(runs[list(MEASURES)])
    amounts = spent.div(spent["rounds"].clip(lower=1), axis=0)
    return _per_run(folder, finished, amounts.where(finished, _most_at_point(folder, amounts), axis=0))


def _per_run(folder: Folder, reached: pd.Series, amounts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([folder.runs[[*folder.keys, "seed", "status"]], reached.rename("reached"), amounts], axis=1)


def _most_at_point(folder: Folder, amounts: pd.DataFrame) -> pd.DataFrame:
    return amounts.groupby(folder.points_of(folder.runs)).transform("max")


def _parse(folder: Folder, target: Mapping[str, Any]) -> Target:
    thresholds = dict(target) if isinstance(target, Mapping) else {}
    sustain, above = thresholds.pop("sustain", 1), thresholds.pop("above", None)
    if thresholds.keys() == {"metric", "threshold"}:
        thresholds = {thresholds["metric"]: thresholds["threshold"]}
    if len(thresholds) != 1:
        raise InputError(f"a target is one metric and its threshold, such as {{'train_loss': 0.5}}, not {target!r}")
    ((metric, threshold),) = thresholds.items()
    check_metric(folder, metric)
    if not isinstance(threshold, Real) or not np.isfinite(float(threshold)):
        raise InputError(f"the threshold of {metric} must be a finite number, not {threshold!r}")
    if metric.endswith("_accuracy") and not 0 <= float(threshold) <= 1:
        raise InputError(f"{metric} lies between 0 and 1, so {threshold} cannot be its threshold")
    if not isinstance(sustain, int) or sustain < 1:
        raise InputError(f"sustain must be a whole number from 1, not {sustain!r}")
    return Target(metric, float(threshold), higher_is_better(folder, metric) if above is None else above, sustain)


def _first_arrival(folder: Folder, target: Target) -> pd.DataFrame:
    metrics = folder.metrics.rename(columns={"round": "rounds"})
    run, values = folder.runs_of(metrics), metrics[target.metric]
    met = values >= target.threshold if target.above else values <= target.threshold
    stretch = (met.ne(met.shift()) | (np.diff(run, prepend=-2) != 0)).cumsum()
    held = met & (met.groupby(stretch).transform("size") >= target.sustain)
    arrivals = metrics.loc[held, list(MEASURES)].set_axis(run[held])
    return arrivals[~arrivals.index.duplicated()].reindex(folder.runs.index).astype(float)
