"""What edge servers did, from the table `backhaul`: for the timeline, the trace and the report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from fedsim_des.analysis.activity import TIMES, phase_edges
from fedsim_des.analysis.folder import Folder
from fedsim_des.analysis.summary import case_numbers
from fedsim_des.core.tables import BACKHAUL

PARTS = ("from server", "edge rounds", "to server")
OUTCOMES = ("used", "empty", "late")
_COLOURS = {"from server": "#a6dcc9", "to server": "#e3b3cd"}


def visits(folder: Folder, run: int) -> Iterator[pd.DataFrame]:
    """A run's rows, in batches. A group without cells has no edge server."""
    if BACKHAUL in folder.tables:
        for rows in folder.scan(BACKHAUL, [*TIMES, "cell", "round", "outcome"], run):
            yield rows.dropna(subset="cell")


def mean_visits(folder: Folder) -> pd.DataFrame:
    """For each method that has edges: the mean seconds of each part of an edge's round, and each outcome's share."""
    if BACKHAUL not in folder.tables:
        return folder.by_case([]).iloc[:0]

    def amounts(rows: pd.DataFrame) -> dict[str, Any]:
        marks, real = phase_edges(rows), rows["cell"].notna()
        seconds = {part: (marks[i + 1] - marks[i]) * real for i, part in enumerate(PARTS)}
        return {"rows": real, **seconds, **{outcome: real & (rows["outcome"] == outcome) for outcome in OUTCOMES}}

    totals = folder.sums(BACKHAUL, [*TIMES, "cell", "outcome"], amounts).groupby(case_numbers(folder)).sum()
    return folder.by_case(totals.div(totals.pop("rows"), axis=0)).dropna(subset="used")


def mark_transfers(axes: Axes, folder: Folder, run: int, jobs: pd.DataFrame, y: np.ndarray, until: float) -> dict:
    """Draw the transfers that begin by `until` across their cells' rows. `y` is each job's row. Gives the legend."""
    spans, legend = pd.Series(y).groupby(jobs["cell"].to_numpy(float)).agg(["min", "max"]), {}
    for rows in visits(folder, run):
        rows = rows.join(spans, on="cell", how="inner")
        marks, low, high = phase_edges(rows), rows["min"] - 0.4, rows["max"] + 0.4
        for part, colour in _COLOURS.items():
            begin, end = marks[PARTS.index(part)], marks[PARTS.index(part) + 1]
            if (shown := ((begin <= until) & (end > begin)).to_numpy()).any():
                corners = np.array([[begin, low], [end, low], [end, high], [begin, high]], float).transpose(2, 0, 1)
                legend[f"edge {part}"] = axes.add_collection(
                    PolyCollection(list(corners[shown]), fc=colour, zorder=0.5)
                )
    return legend
