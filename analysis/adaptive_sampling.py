"""The tables and pictures of docs/adaptive-sampling.md.

    python analysis/adaptive_sampling.py [STUDY ...] [--data DIR] [--out DIR] [--workers N]

A study whose folder is complete is only read again.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import fedsim_des as fd
from fedsim_des.analysis.results import Results

ROOT = Path(__file__).parents[1]
PAPER = {"kind": "adaptive", "pilot": "free", "times": "oracle"}
CHARGED = {"charged": {"sampler": "adaptive"}}
VARIANTS = CHARGED | {"no guard": {"sampler": PAPER | {"guard": False}}}
BASELINES = ("uniform", "weighted", "statistical", "full")
SEEDS = list(range(100, 150))
"""None of these had a part in setting the guard or the targets."""
# The cap on rounds ends the runs whose rounds take next to no time.
SYNTHETIC = {"extends": "adaptive-simulation-1", "seeds": SEEDS, "stop": {"rounds": 600}, "evaluate": {"every": 4}}
SWEPT = SYNTHETIC | {
    "seeds": SEEDS[:10],
    "methods": CHARGED | {"full": None, "statistical": None},
    "stop": {"time": "10min", "rounds": 400},
    "evaluate": {"every": 4, "metrics": "train_loss"},
    "target": None,
}


def studies(data: Path | None) -> dict[str, dict]:
    mnist = {"kind": "mnist"} | ({"path": str(data.resolve() / "mnist")} if data else {})
    return {
        "simulation-1": SYNTHETIC
        | {"methods": VARIANTS | {"online": {"sampler": {"kind": "adaptive", "online": True}}}},
        "prototype": {
            "extends": "adaptive-prototype",
            "problem": {"data": mnist | {"samples": 33036}},
            "methods": VARIANTS | {"no pilot": {"sampler": PAPER | {"pilot": "none"}}},
            "stop": {"rounds": 400},
            "evaluate": {"every": 5},
        },
        "simulation-2": {
            "extends": "adaptive-simulation-2",
            "problem": {"data": mnist},
            "methods": CHARGED,
            "seeds": 16,
        },
        "sweep-steps": SWEPT | {"sweep": {"defaults.local_steps": [10, 100]}},
        "sweep-cohort": SWEPT | {"sweep": {"defaults.cohort": [5, 20]}},
        "speed-reversal": {"extends": "speed-reversal"},
    }


def relative(results: Results, metric: str) -> dict[str, float]:
    """A target for each instance: the best that uniform has there by half the time budget. Adds its metric."""
    rows, keys = results.metrics, [*results.sweep, "seed"]
    uniform = rows[(rows["method"] == "uniform") & (rows["time"] <= results.points[0]["stop"]["time"] / 2)]
    sign = -1 if metric.endswith("accuracy") else 1
    best = (sign * uniform[metric]).groupby([uniform[key] for key in keys]).min()
    rows[f"{metric}_behind"] = sign * rows[metric] - rows[keys].join(best, on=keys)[metric]
    return {f"{metric}_behind": 0}


def interval(estimate: float, low: float, high: float, form: str) -> str:
    return f"{estimate:{form}} ({low:{form}} to {high:{form}})" if 0 < abs(estimate) < np.inf else "too few arrived"


def table(results: Results, target: dict | None, against: tuple[str, ...]) -> pd.DataFrame:
    """Time and rounds to the target, and the share of each baseline's time that a method saves."""
    summary = results.summary(target)
    rows = summary[results.keys].copy()
    times = summary[["time_to_target", "time_to_target_low", "time_to_target_high"]]
    rows["seconds"] = [interval(*row, ".0f") for row in times.to_numpy()]
    rows["rounds"] = summary["rounds_to_target"].map("{:.0f}".format).replace("inf", "")
    rows["missed"] = summary["missed"]
    for baseline in against:
        saved = 1 - 1 / results.speedup(baseline, target=target)[["speedup", "low", "high"]].replace(
            [0, np.inf], np.nan
        )
        cells = pd.Series([interval(*row, ".0%") for row in saved.to_numpy()])
        rows[f"less time than {baseline}"] = cells.where(rows["method"] != baseline, "")
    return rows


def show(title: str, rows: pd.DataFrame) -> None:
    lines = [list(rows), ["---"] * rows.shape[1], *rows.astype(str).to_numpy().tolist()]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def draw(results: Results, path: Path) -> None:
    """Loss and accuracy, against time and against rounds: the median seed."""
    figure = Figure((9, 5.6), layout="constrained")
    for metric, row in zip(("train_loss", "test_accuracy"), figure.subplots(2, 2, sharey="row"), strict=True):
        for x, axes in zip(("time", "rounds"), row, strict=True):
            curves = results.curves(metric, x).query("method not in ('no guard', 'no pilot')")
            for method, own in curves.groupby("method", sort=False):
                own = own[own[metric].diff() != 0]  # Join the evaluations, rather than hold each until the next.
                axes.plot(own[x], own[metric], "--" if method in BASELINES else "-", label=method, linewidth=1.3)
            axes.set(xlabel="simulated time (s)" if x == "time" else x, xmargin=0)
        # In a long run the methods differ only near the end, so the first steep stretch is cut off.
        ends = curves.groupby("method")[metric].last()
        limits = (
            (0.95 * ends.min(), 1.8 * ends.max()) if metric == "train_loss" else (0.8 * ends.min(), ends.max() + 0.01)
        )
        row[0].set(ylabel=metric.replace("_", " "), ylim=limits if curves["rounds"].max() > 50 else None)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False)
    figure.savefig(path, dpi=90)


def describe(name: str, results: Results, images: Path) -> None:
    if name == "speed-reversal":
        show(name, table(results, None, ("uniform", "frozen")))
        results.plot.curves().savefig(images / "adaptive-reversal.png", dpi=110)
        return
    if name.startswith("sweep"):
        show(name, table(results, relative(results, "train_loss"), BASELINES[:2]))
        return
    draw(results, images / f"adaptive-{name}.png")
    show(f"{name}, to the scenario's target", table(results, None, BASELINES))
    if name == "simulation-1":
        for metric in ("train_loss", "test_accuracy"):
            show(
                f"{name}, to uniform's best {metric} by half time", table(results, relative(results, metric), BASELINES)
            )
    show("The last q: medians over seeds", diagnosis(results))
    if name == "prototype":
        times = results.to_target().pivot(index="seed", columns="method", values="time")
        print(
            "\nSeeds on which adaptive saves 73% of uniform's time:",
            (times["adaptive"] <= 0.27 * times["uniform"]).sum(),
        )
    if name == "simulation-1":
        results.plot.sampling("adaptive").savefig(images / "adaptive-q.png", dpi=110)


def diagnosis(results: Results) -> pd.DataFrame:
    """What the pilots estimated and what q came of it. c and S(q) are in units of the least variance."""
    rows, keys = results.table("sampling").dropna(subset="c"), ["method", "seed"]
    rows = rows[rows["round"] == rows.groupby(keys)["round"].transform("max")]
    importance = rows["share"] * rows["grad_norm"]
    runs = rows.assign(importance=importance, variance=importance**2 / rows["q"]).groupby(keys, sort=False)
    least = runs["importance"].sum() ** 2
    estimate = runs["c_estimate"].first() / least
    each = pd.DataFrame({"c estimated": estimate, "S(q)": runs["variance"].sum() / least, "largest q": runs["q"].max()})
    shares = pd.DataFrame({"no usable c": ~(estimate >= 0), "guarded": runs["guarded"].first().astype(float)})
    medians = each.groupby("method", sort=False).median().map("{:.3g}".format)
    return medians.join(shares.groupby("method").mean().map("{:.0%}".format)).reset_index()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies(None))}; by default all")
    parser.add_argument("--data", type=Path, help="a folder with mnist/ in it; by default MNIST is downloaded")
    parser.add_argument("--out", type=Path, default=Path("runs/adaptive-sampling"))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    known = studies(options.data)
    if strangers := set(options.studies) - known.keys():
        parser.error(f"no such study: {', '.join(sorted(strangers))}")
    for name in options.studies or known:
        results = fd.run(known[name] | {"name": name}, out=options.out / name, workers=options.workers, report=False)
        describe(name, results, ROOT / "docs" / "images")


if __name__ == "__main__":
    main()
