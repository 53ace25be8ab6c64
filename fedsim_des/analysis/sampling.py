"""The picture of what the `statistical` and `adaptive` samplers chose."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogFormatter

from fedsim_des.analysis.drawing import WIDTH, Drawn, OwnFigure
from fedsim_des.analysis.folder import Folder

COLUMNS = ["round", "q", "share", "grad_norm", "job_time"]
_LABELS = {"job_time": "job time $t_i$ (s)", "importance": "importance $p_i G_i$"}


class _Plain(LogFormatter):
    """Labels the same ticks, as plain numbers."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def last_distribution(folder: Folder, run: int) -> pd.DataFrame:
    """A row per client, from the last q that a run recorded; none if it recorded none."""
    known = "sampling" in folder.tables and set(COLUMNS) <= set(folder._dataset("sampling").schema.names)
    batches = [batch.dropna() for batch in folder.scan("sampling", COLUMNS, run)] if known else []
    rows = pd.concat(batches) if batches else pd.DataFrame(columns=COLUMNS)
    return rows[rows["round"] == rows["round"].max()]


def distribution_figure(rows: pd.DataFrame, ax: Any = None) -> Drawn:
    """q against each of the two things that it depends on, coloured by the other. A single `ax` gets the first."""
    rows = rows.assign(importance=rows["share"] * rows["grad_norm"])
    drawn = OwnFigure((WIDTH, 4.8), layout="constrained") if ax is None else ax
    panels = drawn.subplots(2) if ax is None else np.ravel(ax)
    for axes, along, other in zip(panels, _LABELS, reversed(_LABELS), strict=False):
        dots = axes.scatter(rows[along], rows["q"], 14, rows[other], norm=LogNorm(), rasterized=len(rows) > 500)
        bar = axes.figure.colorbar(dots, ax=axes, label=_LABELS[other])
        axes.set(xscale="log", yscale="log", xlabel=_LABELS[along], ylabel="probability $q_i$")
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis, bar.ax.yaxis):
            axis.set_major_formatter(_Plain())
            axis.set_minor_formatter(_Plain(minor_thresholds=(1, 0.4)))
    return drawn
