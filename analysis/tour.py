"""A worked tour of a result folder: first with pandas alone, then with the package's analyses.

    fedsim-des run quickstart --out runs/quickstart
    python analysis/tour.py runs/quickstart

It takes any study that trains and has no sweep, and saves a figure as tour.png in that folder.
"""

import sys
from pathlib import Path

import pandas as pd

import fedsim_des as fd


def show(title: str, table: pd.DataFrame | pd.Series) -> None:
    print(f"\n# {title}\n{table.to_string(float_format='{:.4g}'.format)}")


def with_pandas(folder: Path) -> None:
    """Each table is a folder of Parquet files, which pandas reads without this package."""
    runs, contacts, jobs, clients = (pd.read_parquet(folder / name) for name in ("runs", "contacts", "jobs", "clients"))
    show("How the runs ended", pd.crosstab(runs["method"], runs["status"]))

    contacts["seconds"] = contacts["end"] - contacts["start"]
    show("How long a contact takes", contacts.groupby("method")["seconds"].describe(percentiles=[0.5, 0.95]))

    # Each seed has its own fleet, so a client is known by its seed and its id.
    used = jobs[jobs["outcome"] == "used"].merge(clients[["seed", "client", "samples"]], on=["seed", "client"])
    used["seconds"] = used["end"] - used["start"]
    show("The clients that each method uses", used.groupby("method")[["seconds", "samples"]].mean())


def with_results(folder: Path) -> None:
    """Compare methods through `summary`: a plain mean of `time_to_target` would skip the seeds that missed."""
    results = fd.load(folder)
    baseline = results.methods[0]

    # A target chosen afterwards: the loss that the first method's median seed has halfway through.
    curves = results.curves("train_loss")
    target = {"train_loss": curves.loc[curves["method"] == baseline, "train_loss"].median()}
    columns = ["method", "seeds", "missed", "time_to_target", "time_to_target_low", "time_to_target_high"]
    show(f"Seconds to a loss of {target['train_loss']:.3g}", results.summary(target)[columns])
    show(f"Speed-up over {baseline}", results.speedup(baseline, target=target))

    dearer = results.reprice(arbitrary=10, random=1)
    show("Cost to that loss if choosing clients costs 10", dearer.summary(target)[["method", "cost_to_target"]])
    show("Where a job's time goes", results.activity.time_breakdown())

    figure = results.plot.curves("train_loss", x="rounds")
    figure.axes[0].set_title("The same runs, by rounds")
    figure.savefig(folder / "tour.png", dpi=150)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with_pandas(Path(sys.argv[1]))
    with_results(Path(sys.argv[1]))
