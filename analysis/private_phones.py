"""Draws the picture of docs/privacy.md, and prints its figures.

fedsim-des run private-phones --out runs/private-phones
python analysis/private_phones.py runs/private-phones
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

import fedsim_des as fd

IMAGE = Path(__file__).parents[1] / "docs" / "images" / "private-phones.png"
COLOURS = ("#0072B2", "#56B4E9", "#D55E00", "#E69F00")
PANELS = (
    ("hours", "test_accuracy", "Simulated hours", "Test accuracy"),
    ("epsilon", "test_accuracy", "Epsilon of the worst-off client", "Test accuracy"),
    ("hours", "epsilon", "Simulated hours", "Epsilon of the worst-off client"),
)


def draw(results: fd.Results) -> None:
    metrics = results.metrics.assign(hours=results.metrics["time"] / 3600)
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for axes, (x, y, x_label, y_label) in zip(panels, PANELS, strict=True):
        for method, colour in zip(results.methods, COLOURS, strict=True):
            for seed, run in metrics[metrics["method"] == method].groupby("seed"):
                axes.plot(run[x], run[y], color=colour, linewidth=1, label=None if seed else method)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, title="A line for each seed")
    figure.savefig(IMAGE, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    results = fd.load(sys.argv[1])
    draw(results)
    final = results.metrics.groupby(["method", "seed"])["test_accuracy"].last().reset_index()
    runs = results.runs.merge(final).fillna({"time_to_target": float("inf")})
    columns = ["rounds", "time_to_target", "epsilon_to_target", "epsilon", "test_accuracy"]
    print(runs.groupby("method", sort=False)[columns].median().to_string())
