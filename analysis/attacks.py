"""Runs the scenario `attacks`, and draws and prints the figures of docs/attacks.md."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import fedsim_des as fd
from fedsim_des.core.tables import swept_value

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "attacks.png"
ATTACK, DEFENCE = "fleet.attackers.attack", "defaults.combine"


def label(stored: Any) -> str:
    value = None if pd.isna(stored) else swept_value(stored)
    if isinstance(value, dict):
        return "multi-Krum" if "keep" in value else value["kind"]
    return value or "none"


def grid(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """The mean of a column in percent, with a row for each defence and a column for each attack."""
    rows = rows.assign(attack=rows[ATTACK].map(label), defence=rows[DEFENCE].map(label))
    return 100 * rows.pivot_table(column, "defence", "attack", sort=False)


def draw(accuracy: dict[str, pd.DataFrame], weight: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (method, cells) in zip(figure.subplots(1, 2, sharey=True), accuracy.items(), strict=True):
        image = axes.imshow(cells, cmap="viridis", vmin=50, vmax=100, aspect="auto")
        for row, defence in enumerate(cells.index):
            for column, attack in enumerate(cells.columns):
                value = cells.iloc[row, column]
                style: dict[str, Any] = {"ha": "center", "color": "black" if value > 78 else "white"}
                axes.text(column, row, f"{value:.0f}", weight="bold", size=11, **style)
                if attack in weight[method]:
                    axes.text(column, row + 0.33, f"({weight[method].loc[defence, attack]:.0f}%)", size=8, **style)
        axes.set_xticks(range(len(cells.columns)), [name.replace("_", "\n", 1).replace("_", " ") for name in cells])
        axes.set_yticks(range(len(cells)), [name.replace("_", " ") for name in cells.index])
        axes.set(title=method, xlabel="attack")
    figure.colorbar(image, label="test accuracy (%)", extend="min")
    figure.suptitle("Final test accuracy, and in brackets the attackers' share of the effective weight")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/attacks"))
    results = fd.run("attacks", out=parser.parse_args().out, workers=1, report=False)
    # A run that diverged counts with its last evaluation.
    last = results.metrics.drop_duplicates([ATTACK, DEFENCE, "method", "seed"], keep="last")
    shares = results.activity.attackers()
    accuracy = {method: grid(rows, "test_accuracy") for method, rows in last.groupby("method")}
    weight = {method: grid(rows, "of_effective_weight") for method, rows in shares.groupby("method")}
    print(results.runs["status"].value_counts(), shares.groupby("method")["of_weight"].mean(), sep="\n")
    for method, cells in accuracy.items():
        print(method, cells.round(1), weight[method].round(1), sep="\n")
    draw(accuracy, weight).savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
