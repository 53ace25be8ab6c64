"""What edge servers did, from the table `backhaul`: for the timeline, the trace and the report."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from fedsim_des.analysis.activity import TIMES, phase_edges
from fedsim_des.analysis.folder import Folder, remembered
from fedsim_des.analysis.summary import case_numbers
from fedsim_des.core.tables import BACKHAUL

PARTS = ("from server", "edge rounds", "to server")
OUTCOMES = ("used", "empty", "late")


def visits(folder: Folder, run: int) -> Iterator[pd.DataFrame]:
    """A run's rows, in batches. A group without cells has no edge server."""
    if BACKHAUL in folder.tables:
        for rows in folder.scan(BACKHAUL, [*TIMES, "cell", "round", "outcome"], run):
            yield rows.dropna(subset="cell")


@remembered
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
