"""Run the cost-aware studies, print the tables of docs/cost-aware.md as Markdown, and draw its pictures.

    python analysis/cost_aware.py --data data [quadratic mushrooms ...]

`--data` holds libsvm/mushrooms, libsvm/duke.bz2 and mnist/. A study that is already in `--out` is not run again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import fedsim_des as fd

ROOT = Path(__file__).parents[1]
FILES = {"mushrooms": "libsvm/mushrooms", "duke": "libsvm/duke.bz2", "mnist": "mnist"}
SECANTS = {"smoothness": "L_1", "delegate_dissimilarity": "Delta_1", "dissimilarity": "delta"}
AXES = {"cost": "communication cost", "local_cost": "local cost (gradient calls)", "time": "simulated time (s)"}
FAMILIES = {"gd": "#333333", "fedavg": "#999999", "scaffold": "#d55e00", "scaffnew": "#e69f00", "feddyn": "#cc79a7"}
FAMILIES |= {"saber": "#009e73", "rg-svrg": "#56b4e9", "rg-saga": "#0072b2"}
DASHES = {"paper": "--", "partial": "--", "damped": "--", "untuned": ":"}


def run(name: str, options: argparse.Namespace, folder: str = "", **changes: object) -> fd.Results:
    if name in FILES:
        changes["problem.data.path"] = str((options.data / FILES[name]).absolute())
    out = options.out / (folder or f"cost-{name}")
    return fd.run(ROOT / "scenarios" / f"cost-{name}.yaml", out, set=changes, workers=options.workers, report=False)


def show(title: str, table: pd.DataFrame) -> None:
    rows = [[table.index.name, *table.columns], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    print(f"\n### {title}\n\n" + "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows))


def to_target(summary: pd.DataFrame, measure: str) -> pd.Series:
    """The typical amount with its interval, and how many seeds missed."""

    def cell(row: pd.Series) -> str:
        value, low, high = (row[f"{measure}_to_target{end}"] for end in ("", "_low", "_high"))
        missed = f"{row['missed']} of {row['seeds']} missed"
        if not np.isfinite(value):
            return missed
        return f"{value:,.0f} [{low:,.0f}, {high:,.0f}]" + (f", {missed}" if row["missed"] else "")

    return summary.apply(cell, axis=1)


def chosen(results: fd.Results) -> pd.Series:
    rows = pd.read_parquet(results.folder / "tuning").query("chosen").set_index("method")["setting"]
    return rows.map(lambda setting: ", ".join(f"{key} {value}" for key, value in json.loads(setting).items()))


def fall(results: fd.Results, summary: pd.DataFrame) -> pd.Series:
    """The median last gradient norm over the median first one."""
    return (summary["final_grad_norm"] / results.metrics.query("round == 0")["grad_norm"].median()).map("{:.1e}".format)


def draw(name: str, panels: list[tuple[pd.DataFrame, str, str]]) -> None:
    """Each panel is rows of `results.curves`, a metric and an axis."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (curves, metric, x) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for method, own in curves.groupby("method", sort=False):
            colour = next(colour for family, colour in FAMILIES.items() if method.startswith(family))
            own = own[own[metric].ne(own[metric].shift())]
            axes.plot(own[x], own[metric], DASHES.get(method.split("-")[-1], "-"), color=colour, lw=1.3, label=method)
        label = metric.replace("grad_", "gradient_").replace("_", " ")
        axes.set(xlabel=AXES[x], ylabel=label, yscale="linear" if "accuracy" in metric else "log")
        if "accuracy" in metric:
            axes.set_ylim(0.7, None)
        else:
            axes.set_ylim(None, 2 * curves[metric].iloc[0])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(ROOT / "docs" / "images" / f"cost-{name}.png", dpi=90)


def comparison(name: str, options: argparse.Namespace) -> fd.Results:
    results = run(name, options)
    summary = results.summary().set_index("method")
    table = {
        "gradient norm, last / first": fall(results, summary),
        "cost to target": to_target(summary, "cost"),
        "local cost": summary["local_cost"].map("{:,.0f}".format),
        "tuned to": chosen(results),
    }
    show(name, pd.DataFrame(table, summary.index).fillna(""))
    print("\nLast objective:", summary["final_objective"].round(4).to_dict())
    draw(name, [(results.curves("grad_norm", x), "grad_norm", x) for x in ("cost", "local_cost")])
    return results


def quadratic(options: argparse.Namespace) -> None:
    results = comparison("quadratic", options)
    prices = {ratio: results.reprice(arbitrary=ratio).summary().set_index("method") for ratio in (1, 3, 10, 30)}
    table = pd.DataFrame({f"C_A / C_R = {ratio}": rows["cost_to_target"] for ratio, rows in prices.items()})
    show("cost to target at other prices", table[np.isfinite(table).all(axis=1)].map("{:,.0f}".format))
    for rival in ("saber-full", "rg-svrg", "scaffold", "scaffold-paper"):
        print(f"\nrg-saga against {rival}:", results.crossover("rg-saga", rival).to_dict())


def constants(options: argparse.Namespace) -> None:
    changes = {"methods": {"icgm": "icgm"}, "seeds": 3, "evaluate": {"every": 1, "metrics": list(SECANTS)}}
    table = {}
    for name in ("quadratic", "mushrooms", "duke"):
        metrics = run(name, options, f"constants-{name}", **changes, defaults={}).metrics
        table[name] = {
            label: f"{metrics[key].median():.2g} ({metrics[key].max():.3g})" for key, label in SECANTS.items()
        }
    show("along the iterates: median (largest)", pd.DataFrame(table).T.rename_axis("problem"))


def ablations(options: argparse.Namespace) -> None:
    results = run("ablations", options)
    summary = results.summary().set_index("method").rename_axis("change")
    table = {"gradient norm, last / first": fall(results, summary), "cost to target": to_target(summary, "cost")}
    show("ablations", pd.DataFrame(table | {"local cost": summary["local_cost"].map("{:,.0f}".format)}))


def fleet(options: argparse.Namespace) -> None:
    results = run("fleet", options)
    summary, table, panels = results.summary(), {}, []
    for measure in ("cost", "time"):
        tuned = f"`tune.criterion` == '{measure}_to_target'"
        rows = summary.query(tuned).set_index("method")
        ranks = rows[f"{measure}_to_target"].replace(np.inf, np.nan).rank(method="min")
        table[f"rank by {measure}"] = ranks.map("{:.0f}".format).replace("nan", "")
        table[f"{measure} to target"] = to_target(rows, measure)
        shown = f"{tuned} and {measure} <= {1.2 * rows.loc[ranks.idxmax(), f'{measure}_to_target']}"
        panels.append((results.curves("grad_norm", measure).query(shown), "grad_norm", measure))
    show("fleet", pd.DataFrame(table).loc[ranks.sort_values().index])
    draw("fleet", panels)


def mnist(options: argparse.Namespace) -> None:
    results = run("mnist", options)
    summary = results.summary().set_index("method")
    table = {
        "train loss": summary["final_train_loss"].map("{:.3f}".format),
        "test accuracy": summary["final_test_accuracy"].map("{:.1%}".format),
        "tuned to": chosen(results),
    }
    show("mnist", pd.DataFrame(table, summary.index).fillna(""))
    draw("mnist", [(results.curves(metric, "cost"), metric, "cost") for metric in ("train_loss", "test_accuracy")])


STUDIES = {
    "quadratic": quadratic,
    "mushrooms": lambda options: comparison("mushrooms", options),
    "duke": lambda options: comparison("duke", options),
    "constants": constants,
    "ablations": ablations,
    "fleet": fleet,
    "mnist": mnist,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", help=f"some of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--data", type=Path, default=ROOT / "data")
    parser.add_argument("--out", type=Path, default=Path("runs/cost-aware"))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"no such study: {', '.join(sorted(unknown))}")
    for study in arguments.studies or STUDIES:
        STUDIES[study](arguments)
