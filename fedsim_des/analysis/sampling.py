"""The picture of what the `statistical` and `adaptive` samplers chose."""

import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from fedsim_des.analysis.folder import Folder

COLUMNS = ["round", "q", "share", "grad_norm", "job_time"]
_LABELS = {"job_time": "job time $t_i$ (s)", "importance": "importance $p_i G_i$"}


def last_distribution(folder: Folder, run: int) -> pd.DataFrame:
    """A row per client, from the last q that a run recorded; none if it recorded none."""
    known = "sampling" in folder.tables and set(COLUMNS) <= set(folder._dataset("sampling").schema.names)
    batches = [batch.dropna() for batch in folder.scan("sampling", COLUMNS, run)] if known else []
    rows = pd.concat(batches) if batches else pd.DataFrame(columns=COLUMNS)
    return rows[rows["round"] == rows["round"].max()]


def distribution_figure(rows: pd.DataFrame) -> Figure:
    """q against each of the two things that it depends on, coloured by the other."""
    rows = rows.assign(importance=rows["share"] * rows["grad_norm"])
    figure = Figure((4.8, 4.8), layout="constrained")
    for axes, along, other in zip(figure.subplots(2), _LABELS, reversed(_LABELS), strict=True):
        dots = axes.scatter(rows[along], rows["q"], 14, rows[other], norm=LogNorm(), rasterized=len(rows) > 500)
        figure.colorbar(dots, label=_LABELS[other])
        axes.set(xscale="log", yscale="log", xlabel=_LABELS[along], ylabel="probability $q_i$")
        axes.spines[["top", "right"]].set_visible(False)
        if rows[along].max() > 3 * rows[along].min():
            axes.xaxis.set_minor_formatter(NullFormatter())
    return figure
