"""Runs the scenario `edges`, and draws and prints the figures of docs/edges.md."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import fedsim_des as fd
from fedsim_des.core.tables import swept_value

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "edges.png"
BACKHAUL = "fleet.cell.backhaul"


def with_rate(rows: pd.DataFrame) -> pd.DataFrame:
    """The backhaul as a number of Mbit/s."""
    rates = [float(swept_value(stored)["upload"].removesuffix("Mbit/s")) for stored in rows[BACKHAUL]]
    return rows.assign(rate=rates).drop(columns=BACKHAUL)


def draw(results: fd.Results) -> Figure:
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    times, timeline = figure.subplots(1, 2)
    for method, rows in with_rate(results.summary()).groupby("method", sort=False):
        (line,) = times.plot(rows["rate"], rows["time_to_target"], "o-", label=method)
        low, high = rows["time_to_target_low"], rows["time_to_target_high"]
        times.fill_between(rows["rate"], low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    times.set(
        xlabel="each cell's backhaul (Mbit/s)", xscale="log", ylabel="seconds to a test accuracy of 0.9", yscale="log"
    )
    for axis in (times.xaxis, times.yaxis):
        axis.set_major_formatter("{x:g}")
    times.legend(frameon=False)
    results.plot.timeline("hierarchical", point=len(results.points) - 1, jobs=228, ax=timeline)
    timeline.set_title("hierarchical at 1 Mbit/s", size=9)
    drawn = timeline.get_legend()
    labels = [text.get_text() for text in drawn.texts]
    timeline.legend(
        drawn.legend_handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=3, frameon=False
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/edges"))
    results = fd.run("edges", out=parser.parse_args().out, workers=1, report=False)
    columns = ["rate", "method", "missed", "time_to_target", "cost_to_target", "tuned"]
    print(with_rate(results.summary())[columns].to_string())
    print(with_rate(results.speedup("fedavg")).to_string())
    draw(results).savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
