"""Cells, bottlenecks and edge servers in the timeline of a run."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from fedsim_des.analysis.activity import BOTTLENECKS, PHASES, phase_edges
from fedsim_des.analysis.backhaul import PARTS, visits
from fedsim_des.analysis.drawing import boxes
from fedsim_des.analysis.folder import Folder

_COLOURS = {"from server": "#a6dcc9", "to server": "#e3b3cd"}
_HATCHES = {"cell": "/////", "backhaul": "xxxxx", "server": "....."}


def mark_cells(axes: Axes, jobs: pd.DataFrame, y: np.ndarray) -> dict[str, Any]:
    """Name the cells, and hatch the transfers that a shared link held back. `y` is each job's row. Gives the legend."""
    spans = _cell_spans(jobs, y)
    for low, high in spans.iloc[::2].to_numpy():
        axes.axhspan(low - 0.5, high + 0.5, color="#eef0f3", linewidth=0, zorder=0)
    if len(named := spans.iloc[:: len(spans) // 12 + 1]):
        side = axes.secondary_yaxis("right")
        side.set_yticks(named.mean(axis=1), [f"cell {cell:.0f}" for cell in named.index])
        side.tick_params(length=0, labelsize=8.5)
        side.spines["right"].set_visible(False)
    edges, legend = phase_edges(jobs), {}
    for link, hatch in _HATCHES.items():
        look: dict[str, Any] = {"facecolor": "none", "edgecolor": "#333333", "linewidth": 0, "hatch": hatch}
        for phase, column in BOTTLENECKS.items():
            if (held := (jobs[column] == link).to_numpy()).any():
                begin, end = edges[PHASES.index(phase)], edges[PHASES.index(phase) + 1]
                axes.add_collection(boxes(begin, end, y, y, held, **look))
                legend[f"held by {link}"] = Patch(**look)
    return legend


def mark_transfers(axes: Axes, folder: Folder, run: int, jobs: pd.DataFrame, y: np.ndarray, until: float) -> dict:
    """Draw the transfers that begin by `until` across their cells' rows. `y` is each job's row. Gives the legend."""
    spans, legend = _cell_spans(jobs, y), {}
    for rows in visits(folder, run):
        rows = rows.join(spans, on="cell", how="inner")
        marks = phase_edges(rows)
        for part, colour in _COLOURS.items():
            begin, end = marks[PARTS.index(part)], marks[PARTS.index(part) + 1]
            if (shown := ((begin <= until) & (end > begin)).to_numpy()).any():
                bars = boxes(begin, end, rows["min"], rows["max"], shown, fc=colour, zorder=0.5)
                legend[f"edge {part}"] = axes.add_collection(bars)
    return legend


def _cell_spans(jobs: pd.DataFrame, y: np.ndarray) -> pd.DataFrame:
    """Each cell's first and last row."""
    return pd.Series(y).groupby(jobs["cell"].to_numpy(float)).agg(["min", "max"])
