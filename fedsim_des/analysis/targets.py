"""What each run spent to reach a target, and what a run that missed it is known to need."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from fedsim_des.analysis.folder import FAILED, Folder
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.target import Target, should_rise

MEASURES = ("time", "cost", "rounds", "local_cost", "energy", "money", "bytes")
Wanted = Mapping[str, Any] | None
"""A target as a scenario writes it, such as `{"train_loss": 0.8, "sustain": 3}`. None is the scenario's own."""


def higher_is_better(folder: Folder, metric: str) -> bool:
    """As the scenario's target says, if it is on this metric; otherwise only for accuracies."""
    targets = (point["target"] for point in folder.points if point["target"])
    return next((target["above"] for target in targets if target["metric"] == metric), bool(should_rise(metric)))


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
    return Target(**target) if target and not folder.manifest["timing_only"] else None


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


def _parse(folder: Folder, wanted: Mapping[str, Any]) -> Target:
    try:
        target = Target.model_validate(wanted)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(map(str, [*problem["loc"], problem.get("ctx", {}).get("error", problem["msg"])]))
        raise InputError(f"target={wanted!r}: {cause}") from None
    check_metric(folder, target.metric)
    above = higher_is_better(folder, target.metric) if target.above is None else target.above
    return target.model_copy(update={"above": above})


def _first_arrival(folder: Folder, target: Target) -> pd.DataFrame:
    metrics = folder.metrics.rename(columns={"round": "rounds"})
    run, met = folder.runs_of(metrics), target.met(metrics[target.metric])
    stretch = (met.ne(met.shift()) | (np.diff(run, prepend=-2) != 0)).cumsum()
    held = met & (met.groupby(stretch).transform("size") >= target.sustain)
    arrivals = metrics.loc[held, list(MEASURES)].set_axis(run[held])
    return arrivals[~arrivals.index.duplicated()].reindex(folder.runs.index).astype(float)
