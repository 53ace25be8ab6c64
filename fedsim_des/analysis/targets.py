"""What each run spent to reach a target, and what a run that missed it is known to need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import ValidationError

from fedsim_des.analysis.crossings import crossing, lost
from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.prices import cost_until
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.tables import COLUMNS
from fedsim_des.core.target import Target, should_rise

_TOTALS = [name.removesuffix("_to_target") for name in COLUMNS["runs"] if name.endswith("_to_target")]
MEASURES = tuple(dict.fromkeys(["time", "cost", *_TOTALS]))
Wanted = Mapping[str, Any] | None
"""A target as a scenario writes it, such as `{"train_loss": 0.8, "sustain": 3}`. None is the scenario's own."""


class _Evaluations(NamedTuple):
    """A run's rows of `metrics`, with their rounds and their values of the target's metric."""

    rows: np.ndarray
    rounds: np.ndarray
    values: np.ndarray
    target: Target


def higher_is_better(folder: Folder, metric: str) -> bool:
    """As the scenario's target says, if it is on this metric; otherwise only for accuracies."""
    targets = (point["target"] for point in folder.points if point["target"])
    return next((target["above"] for target in targets if target["metric"] == metric), bool(should_rise(metric)))


def check_measure(folder: Folder, measure: str) -> None:
    if measure not in MEASURES:
        raise InputError(unknown("measure", measure, MEASURES))
    source = {"energy": "fleet.power", "money": "fleet.price", "bytes": "payload", "epsilon": "privacy"}.get(measure)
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


@remembered
def to_target(folder: Folder, target: Wanted = None) -> pd.DataFrame:
    """A row per run: whether it `reached` the target and `lost` it again, and the time, cost and so on to reach it.

    Each amount truly lies between its `_earliest` and `_latest`, which differ where rounds were not evaluated.
    For a run that missed, the amounts are lower bounds: what it had spent when it stopped, or when a streak began
    that its budget cut short of `sustain`. One that diverged, stalled or crashed will never arrive, so its bound is
    the budget, or the most that any run spent if that is more.
    """
    if not has_target(folder, target):
        cause = "a timing-only study has no target" if folder.manifest["timing_only"] else "the scenario has no target"
        raise InputError(f"{cause}; for a study that trains, give one such as target={{'train_loss': 0.5}}")
    runs, points = folder.runs, folder.points_of(folder.runs)
    own = [own_target(folder, point) for point in range(len(folder.points))]
    wanted = own if target is None else [_parse(folder, target)] * len(own)
    exact = np.array([bool(folder.manifest.get("exact_targets")) and a == b for a, b in zip(own, wanted, strict=True)])
    courses = _courses(folder, [wanted[point] for point in points])
    recorded = runs[[f"{measure}_to_target" for measure in MEASURES]].set_axis(MEASURES, axis=1).astype(float)
    found = _bracket(folder, {run: course for run, course in courses.items() if not exact[points[run]]})
    seen, latest, earliest = (each.mask(pd.Series(exact[points]), recorded, axis=0) for each in found)

    reached, spent = seen[["time", "rounds"]].notna().any(axis=1), runs[list(MEASURES)].astype(float)
    gone = reached & (runs["status"] == "diverged")
    arrivals = seen["rounds"].to_numpy()
    gone |= np.array([run in courses and lost(*courses[run][1:], arrivals[run]) for run in runs.index], bool)
    budgets = pd.DataFrame([point["stop"] for point in folder.points], columns=MEASURES, dtype=float)
    horizon = np.fmax(most_at_point(folder, spent), budgets.to_numpy()[points])
    bounds = _open_streaks(folder, courses).fillna(spent).mask(runs["status"].isin(FAILED), horizon, axis=0)
    amounts = seen.where(reached, bounds, axis=0)
    amounts.loc[folder.is_baseline(runs), amounts.columns != "rounds"] = np.nan
    # Without noise epsilon is infinite, which is no amount to compare.
    amounts, earliest, latest = (each.replace(np.inf, np.nan) for each in (amounts, earliest, latest))
    ends = earliest.fillna(amounts).add_suffix("_earliest"), latest.fillna(amounts + np.inf).add_suffix("_latest")
    return per_run(folder, reached, gone.rename("lost"), amounts, *ends)


def at_start(folder: Folder, arrivals: pd.DataFrame) -> np.ndarray:
    """The runs of seeds on which every method meets the target before it trains. They say nothing of speed."""
    untrained = arrivals["reached"] & (arrivals["rounds"] == 0)
    return untrained.groupby([folder.points_of(arrivals), arrivals["seed"]]).transform("all").to_numpy(bool)


def per_run(folder: Folder, reached: pd.Series, *columns: pd.Series | pd.DataFrame) -> pd.DataFrame:
    return pd.concat([folder.runs[[*folder.keys, "seed", "status"]], reached.rename("reached"), *columns], axis=1)


def most_at_point(folder: Folder, amounts: pd.DataFrame) -> pd.DataFrame:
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


def _courses(folder: Folder, targets: list[Target | None]) -> dict[int, _Evaluations]:
    """The course of each run that has a target and was evaluated."""
    metrics, courses = folder.metrics, {}
    columns = {name: metrics[name].to_numpy(float) for name in ("round", *folder.metric_names)}
    for run, rows in metrics.groupby(folder.runs_of(metrics)).indices.items():
        if run >= 0 and (target := targets[run]) and target.metric in columns:
            courses[run] = _Evaluations(rows, columns["round"][rows].astype(int), columns[target.metric][rows], target)
    return courses


def _bracket(folder: Folder, courses: dict[int, _Evaluations]) -> list[pd.DataFrame]:
    """Each run's amounts where the target was first seen, at the latest and at the earliest; NaN for never."""
    positions, skipped = np.full((3, len(folder.runs)), -1), np.zeros(len(folder.runs), bool)
    for run, course in courses.items():
        *found, skipped[run] = crossing(*course[1:])
        positions[:, run] = np.append(course.rows, -1)[found]
    seen, latest, earliest = (_totals_at(folder, rows) for rows in positions)
    if skipped.any():
        earliest["rounds"] += skipped
        for measure, least in _spent_by(folder, earliest["rounds"].where(skipped).to_numpy()).items():
            earliest[measure] = np.fmax(earliest[measure], least.clip(upper=seen[measure]))
    return [seen, latest, earliest]


def _open_streaks(folder: Folder, courses: dict[int, _Evaluations]) -> pd.DataFrame:
    """For each run whose last model meets the target, the least that it had spent when that streak began."""
    rows = np.full(len(folder.runs), -1)
    for run, course in courses.items():
        met = course.target.met(course.values)
        if met[-1]:
            missed = np.flatnonzero(~met).max(initial=0)
            rows[run] = course.rows[missed + int(not met[missed] and np.diff(course.rounds)[missed] == 1)]
    return _totals_at(folder, rows)


def _totals_at(folder: Folder, rows: np.ndarray) -> pd.DataFrame:
    """The amounts in these rows of `metrics`; NaN for -1."""
    totals = folder.metrics.rename(columns={"round": "rounds"})[list(MEASURES)].astype(float)
    return totals.reindex(rows).reset_index(drop=True)


def _spent_by(folder: Folder, rounds: np.ndarray) -> dict[str, pd.Series]:
    """The least time and cost that each run had spent by a round that has no row in `metrics`."""
    heard = [
        jobs[jobs["round"] + jobs["staleness"] <= rounds[jobs["run"]]].groupby("run")["end"].max()
        for jobs in folder.scan("jobs", ["round", "staleness", "end"])
    ]
    time = pd.concat(heard).groupby(level=0).max().reindex(folder.runs.index)
    return {"time": time, "cost": cost_until(folder, rounds)}
