"""The methods at one sweep point: which leads, and whether the runs can tell."""

from functools import cached_property
from math import isfinite, isnan
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import Folder
from fedsim_des.analysis.idle import idle_runs
from fedsim_des.analysis.pace import pace, unlike_rounds
from fedsim_des.analysis.summary import brackets_overlap, compared_amounts, cut_off, paired, summary
from fedsim_des.analysis.targets import has_target, own_target
from fedsim_des.analysis.wording import point_name

Row = dict[Any, Any]
"""A method's row of the summary."""


class Comparison:
    def __init__(self, folder: Folder, point: int, rows: pd.DataFrame, amounts: pd.DataFrame, unlike: bool) -> None:
        self.folder, self.point, self.rows, self.amounts = folder, point, rows, amounts
        self.name = point_name(folder, point)
        self.target = own_target(folder, point)
        self.suffix = "_to_target" if self.target else "_per_reply" if unlike else "_per_round"
        self.missed = "missed" if self.target else "failed"
        self.metric = self.target.metric if self.target else next(iter(folder.metric_names), None)
        self.metric = self.metric if self.metric in folder.metric_names else None
        self.runs = {case.method: case.runs for case in folder.cases if case.point == point}
        idle = idle_runs(folder)["idle"].to_numpy()
        outside = folder.is_baseline(rows)
        self.baselines = rows[outside]
        trained = np.array([idle[runs].mean() <= 0.5 for runs in self.runs.values()]) & (~outside | outside.all())
        self.any_trained = bool(trained.any())
        # A method that never trained has quick rounds and a harmless loss, and must not win by them.
        self.trained = rows[trained if self.any_trained else ~outside | outside.all()]
        fleeting = loses_target(self.trained) if self.target else pd.Series(False, self.trained.index)
        self.fleeting = self.trained[fleeting]
        self.contenders = self.trained if fleeting.all() else self.trained[~fleeting]
        # A fleet without delays takes no time, and can be compared only by cost.
        self.measure = "time" if (rows["time"] > 0).any() or rows["time"].isna().all() else "cost"
        self.column = self.measure + self.suffix
        self.best, *self.rivals = self.ranked(self.measure)
        self.leader: str = self.best["method"]
        self.all_at_start = bool(self.target and (rows["at_start"] == rows["seeds"]).all())
        # With metrics and no target, quick rounds alone make no winner.
        self.has_leader = isfinite(self.best[self.column]) and bool(self.target or not self.metric)
        self.has_leader &= self.any_trained and not fleeting.all() and not self.all_at_start

    @cached_property
    def leads(self) -> dict[str, dict[str, Any]]:
        """The leader's paired speed-up over each rival, best rival first."""
        return {rival["method"]: self.lead(self.leader, rival["method"], self.measure) for rival in self.rivals}

    @cached_property
    def cut_short(self) -> list[Row]:
        """The rivals that a budget stopped before the leader arrived. Given as long, they might have won."""
        return [
            rival
            for rival in (self.rivals if self.target and self.has_leader else ())
            if isnan(self.leads[rival["method"]]["speedup"])
            and cut_off(self.amounts, self.measure, self.runs[rival["method"]], self.runs[self.leader])
        ]

    @cached_property
    def blurred(self) -> list[Row]:
        """The rivals that may have reached the target first, in rounds that were not evaluated."""
        return [
            rival
            for rival in self.rivals
            if brackets_overlap(self.amounts, self.measure, self.runs[rival["method"]], self.runs[self.leader])
        ]

    @property
    def decided(self) -> bool:
        """Whether some method is ahead on these seeds."""
        return self.has_leader and not self.cut_short and not self.blurred

    @property
    def priced(self) -> bool:
        """Whether the user gave cost a meaning. Otherwise it only counts contacts."""
        point = self.folder.points[self.point]
        written = point.get("definition", {}).get("costs") is not None
        return written or any(price != 1 for price in point["costs"].values()) or point["stop"].get("cost", 0) > 0

    def ranked(self, measure: str) -> list[Row]:
        column = measure + self.suffix
        order = self.contenders.sort_values([column, self.missed, f"{column}_low"], kind="stable")
        return order.to_dict("records")

    def lead(self, method: str, rival: str, measure: str) -> dict[str, Any]:
        return paired(self.amounts, measure, self.runs[rival], self.runs[method])


def loses_target(rows: pd.DataFrame) -> pd.Series:
    """Which rows of the summary lost the target on more than a third of the seeds that reached it."""
    return 3 * rows["lost"] > rows["seeds"] - rows["missed"]


def comparisons(folder: Folder) -> list[Comparison]:
    """A comparison for each sweep point that has a run."""
    rows, paces, unlike = summary(folder), pace(folder), unlike_rounds(folder)
    arrivals = compared_amounts(folder) if has_target(folder) else paces
    return [
        Comparison(folder, point, own, arrivals if own_target(folder, point) else paces, point in unlike)
        for point, own in rows.groupby(folder.points_of(rows))
    ]
