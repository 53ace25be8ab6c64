"""What a round takes, and a reply: how methods compare where there is no target."""

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import FAILED, Folder, remembered
from fedsim_des.analysis.idle import idle_runs
from fedsim_des.analysis.targets import MEASURES, most_at_point, per_run

ALIKE = 1.1
"""Rounds, or whole runs, that differ in size by less than this factor are compared as they are."""


@remembered
def per_round(folder: Folder) -> pd.DataFrame:
    """Like `to_target`, for the amounts that a round takes. A run that failed counts as slower than any other."""
    return _shared_out(folder, pd.Series(1.0, folder.runs.index))


@remembered
def per_reply(folder: Folder) -> pd.DataFrame:
    """Like `per_round`, for each reply that was used."""
    return _shared_out(folder, replies_per_round(folder))


def replies_per_round(folder: Folder) -> pd.Series:
    """For each run, the replies that its mean round used; NaN if it used none."""
    used, rounds = idle_runs(folder)["used"], folder.runs["rounds"]
    return (used / rounds).where((used > 0) & (rounds > 0)).astype(float)


def unlike_rounds(folder: Folder) -> set[int]:
    """The sweep points at which one method's round uses more replies than another's."""
    points = folder.points_of(folder.runs)
    sizes = replies_per_round(folder).groupby([points, folder.runs["method"]]).mean().groupby(level=0)
    return set(sizes.max().index[sizes.max() > ALIKE * sizes.min()])


def pace(folder: Folder) -> pd.DataFrame:
    """`per_round` at the sweep points where rounds are alike, and `per_reply` at the others."""
    unlike = np.isin(folder.points_of(folder.runs), list(unlike_rounds(folder)))
    return _shared_out(folder, replies_per_round(folder).where(unlike, 1.0))


def _shared_out(folder: Folder, parts: pd.Series) -> pd.DataFrame:
    """The amounts of each run's mean round, divided by its `parts`."""
    runs = folder.runs
    finished = ~runs["status"].isin(FAILED) & (runs["rounds"] > 0) & parts.notna()
    # A run's totals include a last round that the budget cut short; those of its last model do not.
    last = folder.metrics.groupby(folder.runs_of(folder.metrics)).last().rename(columns={"round": "rounds"})
    spent = last[list(MEASURES)].reindex(runs.index).astype(float).fillna(runs[list(MEASURES)])
    amounts = spent.div(spent["rounds"].clip(lower=1) * parts.fillna(1), axis=0)
    measured = finished | folder.is_baseline(runs)
    return per_run(folder, finished, amounts.where(measured, most_at_point(folder, amounts), axis=0))
