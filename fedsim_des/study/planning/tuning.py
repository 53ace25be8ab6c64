"""Choosing each method's setting from its grid, on seeds of its own and never on test data."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import plain
from fedsim_des.core.streams import stream
from fedsim_des.core.target import should_rise
from fedsim_des.federation.budget import Totals
from fedsim_des.scenario.document import Map
from fedsim_des.scenario.editing import assign
from fedsim_des.scenario.loading import MAX_POINTS, Point, checked_grid
from fedsim_des.scenario.messages import Origin
from fedsim_des.scenario.methods import build_method
from fedsim_des.scenario.schema import Scenario
from fedsim_des.study.planning.plan import Case
from fedsim_des.study.planning.setup import Setup

if TYPE_CHECKING:
    import pandas as pd

FIRST_TUNING_SEED = 1_000_000
_TO_TARGET = [f"{total}_to_target" for total in Totals._fields]


@dataclass(frozen=True)
class Search:
    """A method at one sweep point, with the settings that it may take. Without a grid there is one."""

    setup: Setup
    name: str
    grid: dict[str, list[Any]]
    candidates: list[tuple[dict[str, Any], Algorithm]]

    def case(self, chosen: int) -> Case:
        """The method at one of its settings."""
        search = {"tune": self.grid, "shared_tune": plain(self.setup.scenario.tune)} if self.grid else None
        return Case(self.setup, self.name, self.candidates[chosen][1], search)

    def trials(self, setup: Setup) -> list[Case]:
        return [Case(setup, f"{self.name} {json.dumps(values)}", method) for values, method in self.candidates]


def searches(point: Point, setup: Setup) -> list[Search]:
    """Every method of a point, with each of its settings validated."""
    found = []
    for name, options in point.methods.items():
        with point.origin.located("methods", name, "tune"):
            grid = checked_grid(options.get("tune") or {})
            picks = _spread([len(values) for values in grid.values()], point.scenario.tune.trials)
        candidates = []
        for indices in picks:
            values = {key: grid[key][index] for key, index in zip(grid, indices, strict=True)}
            trial = options
            for key, value in values.items():
                trial = assign(trial, key, value, getattr(grid, "places", {}).get(key, f"tune {key}"))
            methods = Map(point.origin.data["methods"])
            methods[name] = trial
            origin = Origin({**point.origin.data, "methods": methods}, point.origin.name) if values else point.origin
            with origin.located("methods", name):
                setup.check_method(method := build_method(trial))
            candidates.append((plain(values), method))
        found.append(Search(setup, name, plain(grid), candidates))
    if any(search.grid for search in found):
        with point.origin.located("tune"):
            _check(setup)
    return found


def tuning_seeds(scenario: Scenario) -> tuple[int, ...]:
    seeds = scenario.tune.seeds
    return tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds)) if isinstance(seeds, int) else seeds


def trial_setup(setup: Setup, whole: bool = False) -> Setup:
    """The study as its trials run it: evaluated on the criterion alone and, unless `whole`, stopped at the target."""
    scenario, racing = setup.scenario, _criterion(setup.scenario) in _TO_TARGET
    stop = scenario.stop.model_copy(update={"at_target": racing and not whole})
    target = scenario.target.model_copy(update={"metric": _metric(setup)}) if racing and scenario.target else None
    evaluate = scenario.evaluate.model_copy(update={"clients": "never"})
    scenario = scenario.model_copy(update={"stop": stop, "target": target, "evaluate": evaluate})
    return replace(setup, scenario=scenario, setting=replace(setup.setting, stop=stop), metrics=(_metric(setup),))


def goes_past_target(scenario: Scenario) -> bool:
    """Whether trials stop at the target and the study's runs go on, so that a setting may yet lose it."""
    return _criterion(scenario) in _TO_TARGET and not scenario.stop.at_target and bool(scenario.stop.budgets())


def judge(
    search: Search, runs: "pd.DataFrame", metrics: "pd.DataFrame", lost: Mapping[int, int]
) -> list[dict[str, Any]]:
    """A row of the tuning table for each setting, from the trials' tables at this point. Fewest misses come first.

    `lost` has, for the settings that were run on past the target, the seeds that lost it again. They count as misses.
    """
    criterion, metric = _criterion(search.setup.scenario), _metric(search.setup)
    if search.candidates[0][1].is_baseline:  # It is in no race, so its final value counts.
        criterion = metric
    rises = should_rise(metric, search.setup.scenario.target)
    tried = [case.name for case in search.trials(search.setup)]
    ended_well = not runs.loc[runs["method"].isin(tried), "status"].isin(["diverged", "error"]).all()
    if ended_well and metrics.loc[metrics["method"].isin(tried), metric].isna().all():
        raise InputError(f"no trial of '{search.name}' has a value of {metric}: choose another `tune.criterion`")
    rows, ranks = [], []
    for index, ((values, _), case) in enumerate(zip(search.candidates, search.trials(search.setup), strict=True)):
        own = runs[runs["method"] == case.name]
        final = metrics[metrics["method"] == case.name].groupby("seed")[metric].last().mean()
        failed = int(own["status"].isin(["diverged", "error"]).sum())
        racing = criterion in _TO_TARGET
        missed = int(own[criterion].isna().sum()) + lost.get(index, 0) if racing else failed
        score = own[criterion].mean() if racing else final
        ranks.append(np.nan_to_num([missed, failed, score * racing, -final if rises else final], nan=math.inf).tolist())
        rows.append({"setting": json.dumps(values), "criterion": criterion, "score": score, "missed": missed})
    best = ranks.index(min(ranks))
    return [row | {"chosen": index == best} for index, row in enumerate(rows)]


def warnings_for(search: Search, chosen: int, missed: int) -> list[str]:
    values, method = search.candidates[chosen]
    who = f"'{search.name}'" + (f" at {search.setup.values}" if search.setup.values else "")
    notes = [f"tuning {who}: even the best setting missed, lost the target or diverged on {missed} tuning seeds"]
    notes = notes if missed else []
    if method.seams().privacy and not search.setup.data_per_seed:
        notes.append(f"tuning {who}: each epsilon is that of one run; the trials that chose its setting are not in it")
    for key, value in values.items():
        grid = search.grid[key]
        numeric = len(grid) > 1 and all(type(each) in (int, float) for each in grid)
        if numeric and value != 0 and value in (min(grid), max(grid)):
            notes.append(
                f"tuning {who}: the best {key}, {value}, is on the edge of its grid; a wider one may do better"
            )
    return notes


def _spread(sizes: list[int], budget: int | None) -> list[tuple[int, ...]]:
    """The whole grid, or a Latin hypercube of `budget` points in it, which covers each axis evenly."""
    size = math.prod(sizes)
    if budget is None and size > MAX_POINTS:
        raise InputError(f"this grid has {size:,} settings; set `tune.trials` to try some of them")
    if budget is None or size <= budget:
        return list(itertools.product(*map(range, sizes)))
    rng = stream(0, "tuning")
    picks: dict[tuple[int, ...], None] = {}
    while len(picks) < budget:
        axes = [((rng.permutation(budget) + rng.random(budget)) * each / budget).astype(int).tolist() for each in sizes]
        picks |= dict.fromkeys(zip(*axes, strict=True))
    return sorted(list(picks)[:budget])


def _criterion(scenario: Scenario) -> str:
    return scenario.tune.criterion or ("time_to_target" if scenario.target else "train_loss")


def _metric(setup: Setup) -> str:
    criterion, target = _criterion(setup.scenario), setup.scenario.target
    if not target or criterion not in _TO_TARGET:
        return criterion
    # Trials race to a test target's threshold on the validation rows.
    twin = re.sub("^test_", "validation_", target.metric)
    return twin if twin in setup.known_metrics else target.metric


def _check(setup: Setup) -> None:
    scenario, criterion = setup.scenario, _criterion(setup.scenario)
    if setup.setting.timing_only:
        raise InputError("tuning needs training, so a study with a `tune` grid cannot run timing-only")
    if criterion in _TO_TARGET and scenario.target is None:
        raise InputError("this criterion needs a `target`", ("criterion",))
    if _metric(setup).startswith("test_"):
        advice = "set `tune.criterion` to a train or validation metric, such as `validation_loss`"
        if scenario.problem and criterion in _TO_TARGET:
            advice = f"hold rows out with `problem.validation_fraction`, or {advice}"
        raise InputError(f"choosing by {_metric(setup)} would tune on the test data: {advice}", ("criterion",))
    if _metric(setup) not in setup.known_metrics:
        valid = [*_TO_TARGET, *(name for name in setup.known_metrics if not name.startswith("test_"))]
        raise InputError(unknown("criterion", criterion, valid), ("criterion",))
    if should_rise(_metric(setup), scenario.target) is None:
        raise InputError("a metric of your own must also be the target, which says what is better", ("criterion",))
    if criterion not in _TO_TARGET and not scenario.stop.budgets():
        raise InputError("a final value needs a budget in `stop`", ("criterion",))
    if shared := sorted(set(tuning_seeds(scenario)) & set(scenario.seeds)):
        raise InputError(f"seeds {shared} would be used both to tune and to report", ("seeds",))
