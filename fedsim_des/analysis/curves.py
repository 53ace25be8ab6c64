"""A metric's course over time or cost, on a grid that all methods share."""

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.targets import check_measure, check_metric, higher_is_better


@remembered
def curves(folder: Folder, metric: str = "train_loss", x: str = "time", steps: int = 200) -> pd.DataFrame:
    """The median and quartiles over seeds of a metric, on a grid of `x` with `steps` steps.

    A run has the value of its latest evaluation, and keeps its last one when it ends, so that no seed drops out.
    One that diverged or crashed is infinitely bad from then on. A curve ends when most of its runs have.
    """
    check_metric(folder, metric)
    check_measure(folder, x)
    courses, worst = _courses(folder, metric, "round" if x == "rounds" else x), _worst(folder, metric)
    status, spent = folder.runs["status"].to_numpy(), folder.runs[x].fillna(0).to_numpy()
    lasts = np.array([np.nan_to_num(along).max(initial=0) for along, _ in courses])
    ends = pd.Series([np.quantile(lasts[case.runs], 0.5, method="higher") for case in folder.cases])
    grids = {point: _grid(own, steps) for point, own in ends.groupby(np.array([case.point for case in folder.cases]))}
    frames = []
    for case, end in zip(folder.cases, ends, strict=True):
        grid = np.append(grids[case.point][grids[case.point] < end], end)
        table = np.empty((len(case.runs), len(grid)))
        for row, run in zip(table, case.runs, strict=True):
            along, values = courses[run]
            row[:] = np.append(worst, values)[np.searchsorted(along, grid, side="right")]
            if status[run] in FAILED and status[run] != "stalled":
                row[grid >= spent[run]] = worst
        low, median, high = (_quantile(table, share) for share in (0.25, 0.5, 0.75))
        keys = {**folder.points[case.point]["values"], "method": case.method}
        frames.append(pd.DataFrame({**keys, x: grid, metric: median, "lower_quartile": low, "upper_quartile": high}))
    columns = [*folder.keys, x, metric, "lower_quartile", "upper_quartile"]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


def final_values(folder: Folder, metric: str) -> list[float]:
    """For each case, the median over seeds of a metric's last value; a run that diverged or crashed is the worst."""
    worst = _worst(folder, metric)
    last = np.array([values[-1] if len(values) else worst for _, values in _courses(folder, metric, "round")])
    last[folder.runs["status"].isin(["diverged", "error"])] = worst
    return [float(_quantile(last[case.runs], 0.5)) for case in folder.cases]


def _grid(ends: pd.Series, steps: int) -> np.ndarray:
    """Even steps to the last end, and finer ones near zero if some curve ends far sooner."""
    scales = [ends.max()]
    while scales[-1] / 4 > ends[ends > 0].min():
        scales.append(scales[-1] / 4)
    return np.unique(np.outer(scales, np.arange(steps + 1)) / steps)


def _worst(folder: Folder, metric: str) -> float:
    return -np.inf if higher_is_better(folder, metric) else np.inf


def _courses(folder: Folder, metric: str, x: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each run, where it was evaluated and with what result."""
    rows = folder.metrics[folder.metrics[metric].notna()]
    along, values = rows[x].to_numpy(float), rows[metric].to_numpy(float)
    positions = rows.groupby(folder.runs_of(rows)).indices
    return [(along[at], values[at]) for at in (positions.get(run, []) for run in range(len(folder.runs)))]


def _quantile(values: np.ndarray, share: float) -> np.ndarray:
    """The midpoint rule; NumPy's own turns infinities into NaN."""
    return np.quantile(values, share, axis=0, method="lower") / 2 + np.quantile(values, share, 0, method="higher") / 2
