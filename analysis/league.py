"""Run the league of docs/time-aware.md, print its tables as Markdown and draw its picture.

Each instance has its own target: the training loss that tuned uniform has at the scenario's `stop.time`.
Every method's outcome is kept under `--out`, so a second call runs only what is missing.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

import fedsim_des as fd
from fedsim_des.algorithms.time_aware.method import Part
from fedsim_des.analysis.intervals import Interval, Sample, ratio, typical
from fedsim_des.analysis.summary import sample_of
from fedsim_des.core.options import plain
from fedsim_des.scenario.loading import load
from fedsim_des.study.planning.study import Study
from fedsim_des.study.planning.tuning import tuning_seeds

FAMILIES = ("simulation-1", "prototype", "lenet", "links", "diurnal", "slow-classes")
OURS = "time_aware"
RIVALS = ("uniform", "adaptive", "oort", "over_selection", "fedbuff", "scaffold")
ABLATED, ABLATION_SEEDS = ("simulation-1", "lenet", "links", "slow-classes"), 8
TIERED = ("simulation-1", "prototype", "slow-classes")
UNITS = {"time": ("s", 1), "cost": ("contacts", 1), "bytes": ("MB", 1e6)}
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "league.png"
PATIENCE = 2
"""A reported run may take this many times the time that set its target; a trial only that time."""

Settings = dict[str, Any]


@dataclass
class Family:
    name: str
    data: Path
    out: Path
    workers: int | None

    @cached_property
    def study(self) -> Study:
        return Study.of(load(f"league-{self.name}", self._changes()))

    def _changes(self) -> dict[str, str]:
        """Points the scenario at the data under `--data`. MNIST downloads if it is not there."""
        paths = {} if self.name == "simulation-1" else {"problem.data.path": self.data / "mnist"}
        for group, folder in enumerate(("norway-hsdpa", "belgium-4g") if self.name == "links" else ()):
            paths |= {f"fleet.{group}.{link}.path": self.data / folder for link in ("download", "upload")}
        return {key: str(path.resolve()) for key, path in paths.items() if path.exists()}

    def trials(self, method: str) -> Settings:
        """Each setting of a method's grid, under a name."""
        search = next(search for search in self.study.searches if search.name == method)
        return {json.dumps(values): plain(algorithm) for values, algorithm in search.candidates}

    def run(self, folder: str, settings: Settings, seeds: tuple[int, ...], **changes: Any) -> Any:
        scenario = plain(self.study.scenario) | {"methods": settings, "defaults": {}, "seeds": seeds} | changes
        return fd.run(scenario, out=self.out / self.name / folder, workers=self.workers, report=False, progress=False)

    def kept(self, name: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        path = self.out / self.name / f"{name}.parquet"
        if not path.exists():
            make().to_parquet(path)
        return pd.read_parquet(path)

    def finish(self, stage: str, settings: Settings, seeds: tuple[int, ...]) -> pd.DataFrame:
        """Each run's loss at `stop.time`."""

        def make() -> pd.DataFrame:
            results = self.run(stage, settings, seeds, evaluate={"every": 10**9, "metrics": ["train_loss"]})
            return _with_loss(results.runs[["method", "seed", "status"]], results)

        return self.kept(stage, make)

    def race(self, stage: str, settings: Settings, targets: pd.Series, patience: float) -> pd.DataFrame:
        """What each run spent to reach its seed's target."""

        def on(seed: int, target: float) -> pd.DataFrame:
            stop = {"time": patience * self.study.scenario.stop.budgets()["time"], "at_target": True}
            results = self.run(f"{stage}/{seed}", settings, (seed,), stop=stop, target={"train_loss": target})
            return _with_loss(results.to_target(), results).assign(target=target)

        return self.kept(stage, lambda: pd.concat([on(seed, target) for seed, target in targets.items()]))

    @cached_property
    def pacemaker(self) -> tuple[str, pd.Series, pd.Series]:
        """Uniform's best setting, and its losses on the tuning seeds and on the reported ones."""
        scenario, trials = self.study.scenario, self.trials("uniform")
        losses = self.finish("uniform-trials", trials, tuning_seeds(scenario)).set_index(["method", "seed"])["loss"]
        best = np.log(losses).groupby("method").mean().idxmin()
        reported = self.finish("uniform-final", {best: trials[best]}, scenario.seeds)
        return best, losses[best], reported.set_index("seed")["loss"]

    def tuned(self, name: str, trials: Settings) -> Settings:
        """The setting that is soonest on the tuning seeds. A miss or a loss is later the further off it ends."""
        best, targets, _ = self.pacemaker
        if name != "uniform":
            runs = self.race(f"{name}-trials", trials, targets, 1)
            missed = ~runs["reached"] | runs["lost"]
            lateness = np.log(runs["time"]) + missed * np.log(2 * runs["loss"] / runs["target"])
            best = lateness.groupby(runs["method"]).mean().idxmin()
        return {best: trials[best]}

    def entry(self, name: str, trials: Settings) -> pd.DataFrame:
        """A method, tuned and then raced on the reported seeds."""
        runs = self.race(name, self.tuned(name, trials), self.pacemaker[2], PATIENCE)
        return runs.assign(setting=runs["method"], method=name, family=self.name)

    def league(self) -> pd.DataFrame:
        entries = [self.entry(name, self.trials(name)) for name in (*RIVALS, OURS)]
        if self.name in TIERED:
            sampled = {"sampler": "tiered"}
            entries.append(self.entry("tiered", {key: own | sampled for key, own in self.trials("uniform").items()}))
        return pd.concat(entries)

    def final_losses(self) -> dict[str, str]:
        ours = self.finish(f"{OURS}-final", self.tuned(OURS, self.trials(OURS)), self.study.scenario.seeds)
        losses = {"uniform": self.pacemaker[2], OURS: ours.set_index("seed")["loss"]}
        uniform, own = (Sample(each.to_numpy(), np.ones(len(each), bool)) for each in losses.values())
        lower = f"{(losses[OURS] < losses['uniform']).sum()} of {len(ours)}"
        cells = {"uniform": typical(uniform), OURS: typical(own), "ratio": ratio(own, uniform)}
        return {name: _cell(interval) for name, interval in cells.items()} | {"instances lower": lower}

    def ablation(self) -> dict[str, str]:
        """The time without each part, at the whole method's rate, over the whole method's time."""
        (setting,) = self.tuned(OURS, self.trials(OURS)).values()
        variants = {part: setting | {"without": [part]} for part in get_args(Part)}
        runs = self.race("ablation", variants, self.pacemaker[2].head(ABLATION_SEEDS), 0.5)
        whole = self.entry(OURS, self.trials(OURS)).head(ABLATION_SEEDS)
        return {part: _versus(runs[runs["method"] == part], whole, "time") for part in variants}


def _with_loss(runs: pd.DataFrame, results: Any) -> pd.DataFrame:
    last = results.metrics.groupby(["method", "seed"], observed=True)["train_loss"].last().rename("loss")
    runs = runs.join(last, on=["method", "seed"]).astype({"method": str})
    if (runs["status"] == "error").any():
        raise RuntimeError(f"a run crashed: see the runs table in {results.folder}")
    return runs.assign(loss=runs["loss"].mask(runs["status"] == "diverged", np.inf))


def _sample(runs: pd.DataFrame, measure: str) -> Sample:
    return sample_of(runs, measure, np.arange(len(runs)))


def _shortfall(runs: pd.DataFrame) -> str:
    counts = {"missed": (~runs["reached"]).sum(), "lost": runs["lost"].sum()}
    return "".join(f", {count} {name}" for name, count in counts.items() if count)


def _number(value: float) -> str:
    places = sum(value < limit for limit in (100, 2, 0.05))
    return f"{value:,.{places}f}"


def _cell(interval: Interval) -> str:
    estimate, low, high = map(_number, interval)
    return f"> {low}" if interval.estimate == np.inf else f"{estimate} ({low}-{high})"


def _versus(runs: pd.DataFrame, ours: pd.DataFrame, measure: str) -> str:
    return _cell(ratio(_sample(runs, measure), _sample(ours, measure))) + _shortfall(runs) * (measure == "time")


def _print(title: str, columns: dict[str, dict[str, str]]) -> None:
    table = pd.DataFrame(columns).fillna("")
    lines = [["", *table.columns], ["---"] * (len(columns) + 1), *table.itertuples()]
    print(f"\n{title}\n", *("| " + " | ".join(line) + " |" for line in lines), sep="\n")


def print_league(entries: dict[str, dict[str, pd.DataFrame]]) -> None:
    for measure, (unit, size) in UNITS.items():
        columns = {}
        for family, runs in entries.items():
            amount = Interval(*np.divide(typical(_sample(runs[OURS], measure)), size))
            columns[family] = {f"{OURS}, {unit}": _cell(amount) + _shortfall(runs[OURS])}
            columns[family] |= {name: _versus(own, runs[OURS], measure) for name, own in runs.items() if name != OURS}
        _print(f"{measure} to the target: {OURS}'s, and the others' as multiples of it", columns)
    chosen = {family: {name: own["setting"].iloc[0] for name, own in runs.items()} for family, runs in entries.items()}
    _print("Settings that tuning chose", chosen)


def speedups(entries: dict[str, dict[str, pd.DataFrame]]) -> pd.DataFrame:
    """Each rival's time over ours. Where the rival mostly missed, `shown` is the lower limit."""
    rows = [
        (family, name, *ratio(_sample(runs[name], "time"), _sample(runs[OURS], "time")))
        for family, runs in entries.items()
        for name in RIVALS
    ]
    table = pd.DataFrame(rows, columns=["family", "rival", *Interval._fields])
    return table.assign(shown=table["estimate"].where(table["estimate"] < np.inf, table["low"]))


def draw(table: pd.DataFrame) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3.8), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for axes, (family, rows) in zip(panels, table.groupby("family", sort=False), strict=False):
        bounded = rows["estimate"] == np.inf
        axes.hlines(rows["rival"], rows["low"], rows["high"].mask(bounded, rows["low"]), color="#0072b2")
        for marker, own in (("o", rows[~bounded]), (">", rows[bounded])):
            axes.plot(own["shown"], own["rival"], marker, color="#0072b2", markersize=5)
        axes.axvline(1, color="#555", linewidth=0.8)
        axes.set(xscale="log", title=family, ylim=(len(RIVALS) - 0.5, -0.5))
        axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
        axes.grid(axis="x", alpha=0.3)
    figure.supxlabel(f"time to the target, as a multiple of {OURS}'s (95% intervals; ▶ is a lower limit)", size=10)
    figure.savefig(PICTURE, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"by default all of: {', '.join(FAMILIES)}")
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds mnist, norway-hsdpa and belgium-4g")
    parser.add_argument("--out", type=Path, default=Path("runs/league"))
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    if unknown := set(given.families) - set(FAMILIES):
        parser.error(f"unknown family {min(unknown)}; choose from {', '.join(FAMILIES)}")
    families = [Family(name, given.data, given.out, given.workers) for name in given.families or FAMILIES]
    try:
        entries = {family.name: dict(list(family.league().groupby("method", sort=False))) for family in families}
    except fd.InputError as error:
        parser.error(str(error))
    print_league(entries)
    table = speedups(entries)
    shown = np.log(table.pivot(index="family", columns="rival", values="shown"))
    means = np.exp(shown.assign(best=shown.min(axis=1)).mean())
    _print("Geometric mean over families", {"speed-up": means.map(_number).to_dict()})
    _print("Training loss at `stop.time`", {family.name: family.final_losses() for family in families})
    _print("Time without a part", {family.name: family.ablation() for family in families if family.name in ABLATED})
    if not given.families:
        draw(table)


if __name__ == "__main__":
    main()
