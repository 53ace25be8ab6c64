"""The simulator's predictions beside the stored measurements. It needs no root."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ruamel.yaml import YAML

from benchmarks.testbed.scenarios import CLOCKS, scenario, simulate, total_time
from benchmarks.testbed.setting import Measured, read

RACE_UPDATES = 20
TITLES = {"tcp": "transport: tcp", "ideal": "transport: ideal", "simgrid": "SimGrid's formula"}


def round_times(runs: list[Measured], clocks: tuple[str, ...] = CLOCKS) -> pd.DataFrame:
    """Each setting's mean round time, as measured and by each clock."""
    rows = {}
    for run in runs:
        setting = run.setting
        features = [setting.congestion, "shared" if setting.egress else "lone"]
        features += ["new"] * (setting.connection == "new") + ["changing"] * bool(setting.period)
        features += ["loss"] * bool(setting.loss)
        totals = {"measured": run.ends[-1]} | {clock: total_time(scenario(setting, clock)) for clock in clocks}
        rows[setting.name] = {"clients": setting.clients, "kB": setting.payload[0] // 1000, "kind": " ".join(features)}
        rows[setting.name] |= {key: total / setting.rounds for key, total in totals.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def errors(times: pd.DataFrame) -> pd.DataFrame:
    """In percent of the measured time."""
    return 100 * (times.filter(CLOCKS).div(times["measured"], axis=0) - 1)


def summary(times: pd.DataFrame) -> pd.DataFrame:
    rows, wrong = {}, errors(times).abs()
    for kind in ("", "cubic", "bbr", "lone", "shared", "changing", "new", "loss"):
        if len(some := wrong[times["kind"].str.contains(kind)]):
            found = {f"{clock} {how}": some[clock].agg(how) for clock in some for how in ("median", "max")}
            rows[kind or "all"] = {"settings": len(some)} | found
    return pd.DataFrame.from_dict(rows, orient="index")


def calibrated(log: Path) -> dict[str, Any]:
    """The scenario keys that `calibrate` prints."""
    command = [sys.executable, "-m", "fedsim_des", "calibrate", log]
    return YAML(typ="safe").load(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def calibration(runs: list[Measured], fitted: dict[str, Any]) -> pd.DataFrame:
    """The time of the runs that the fit did not see, from the fitted fleet and from the true one."""
    rows = []
    for run in runs:
        if run.setting.name != "base":
            given = scenario(run.setting)
            rows.append((run.setting.name, run.ends[-1], total_time(given | fitted), total_time(given)))
    return _with_error(pd.DataFrame(rows, columns=["run", "measured", "predicted", "true fleet"]))


def race(runs: list[Measured], fitted: dict[str, Any]) -> pd.DataFrame:
    """Times to a number of updates, and to the loss that the real FedAvg passes half way through."""
    racers = {run.setting.name.removeprefix("race-"): run for run in runs if run.setting.name.startswith("race-")}
    goal = np.mean(racers["fedavg"].losses[RACE_UPDATES // 2 - 1 :][:2])
    rows = []
    for name, run in racers.items():
        metrics = simulate(scenario(run.setting) | fitted)["metrics"].query("round > 0")
        ends, losses = metrics["time"].to_numpy(), metrics["train_loss"]
        rows.append((f"{RACE_UPDATES} updates", name, run.ends[RACE_UPDATES - 1], ends[RACE_UPDATES - 1]))
        rows.append((f"loss {goal:.3f}", name, _reached(run.ends, run.losses, goal), _reached(ends, losses, goal)))
    table = pd.DataFrame(rows, columns=["to", "run", "measured", "predicted"]).sort_values(["to", "measured"])
    ranks = table.groupby("to")[["measured", "predicted"]].rank().add_suffix(" rank")
    return _with_error(table).join(ranks)


def prototype(runs: list[Measured]) -> pd.DataFrame:
    rows = []
    for run in runs:
        given = scenario(run.setting)
        rows.append(("the last round", run.setting.name, run.ends[-1], total_time(given)))
        if run.setting.target:
            goal, rounds = run.setting.target
            times = _reached(run.ends, run.losses, goal), total_time(given | {"stop": {"rounds": rounds}})
            rows.append((f"loss {goal}", run.setting.name, *times))
    return _with_error(pd.DataFrame(rows, columns=["to", "run", "measured", "predicted"])).sort_values(["to", "run"])


def _reached(ends: Any, losses: Any, goal: float) -> float:
    return next((end for end, loss in zip(ends, losses, strict=True) if loss <= goal), np.nan)


def _with_error(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**{"error %": 100 * (table["predicted"] / table["measured"] - 1)})


def draw(times: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    wrong = errors(times)
    figure = Figure(figsize=(3.3 * len(wrong.columns), 3.9), layout="constrained")
    span = np.array([0.7 * times["measured"].min(), 1.3 * times.filter(["measured", *CLOCKS]).max(axis=None)])
    panels = figure.subplots(1, len(wrong.columns), sharey=True, squeeze=False)[0]
    for axes, clock in zip(panels, wrong, strict=True):
        axes.fill_between(span, 0.85 * span, 1.15 * span, color="0.88", linewidth=0, label="within 15%")
        axes.plot(span, span, color="0.5", linewidth=0.6)
        for congestion, marker in (("cubic", "o"), ("bbr", "^")):
            some = times[times["kind"].str.contains(congestion)]
            axes.loglog(some["measured"], some[clock], marker, markersize=4, alpha=0.8, label=congestion.upper())
        off = wrong[clock].abs()
        axes.set_title(f"{TITLES[clock]}\nerror: median {off.median():.1f}%, worst {off.max():.1f}%", fontsize=10)
        axes.set(xlim=span, ylim=span, xlabel="measured round (s)", aspect="equal")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("predicted round (s)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def report(table: Path, clocks: tuple[str, ...], each: bool, picture: Path | None) -> None:
    runs = sorted(read(table), key=lambda run: run.setting.name)
    print(f"\n## {table.stem}: {len(runs)} runs")
    if not runs:
        return
    if table.stem == "calibration":
        fitted = calibrated(table.with_name("calibration-log.csv"))
        shown = [calibration(runs, fitted), race(runs, fitted)]
    elif table.stem == "prototype":
        shown = [prototype(runs)]
    else:
        times = round_times(runs, clocks)
        listed = times.drop(columns=list(clocks)).join(errors(times).add_suffix(" %"))
        listed = listed.sort_values(f"{clocks[0]} %", key=abs, ascending=False)
        shown = [
            summary(times).reset_index(names="error %"),
            listed.head(None if each else 5).reset_index(names="worst"),
        ]
        if picture:
            draw(times, picture)
    for part in shown:
        print(part.to_string(index=False, float_format="{:.2f}".format), end="\n\n")
