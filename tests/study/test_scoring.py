"""When models are scored, and that the time to a target does not depend on it."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedsim_des.core.target import Target
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import BY_ROW
from fedsim_des.federation.records import Model
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.study.scoring import screen
from tests.study.support import ROUGH, STEADY, assert_same_results

TOTALS = ["time", "cost", "local_cost", "bytes"]


@pytest.mark.parametrize(("every", "rounds"), [(4, [0, 4, 8, 10]), ("10s", [0, 4, 7, 10]), ("5 cost", [0, 5, 10])])
def test_evaluation_grids(simulate, every, rounds):
    metrics = simulate(STEADY | {"stop": {"rounds": 10}, "evaluate": {"every": every}}).metrics
    assert metrics["round"].tolist() == rounds
    assert metrics["time"].tolist() == [3 * number for number in rounds]


def test_evaluation_changes_no_training(simulate):
    often, default = simulate(ROUGH | {"evaluate": {"every": 5, "metrics": ["grad_norm"]}}), simulate(ROUGH)
    assert_same_results(often.folder, default.folder, ["jobs", "contacts"])


def test_a_sustained_target_dates_from_the_start_of_its_streak(simulate):
    scenario = {"target": {"train_loss": 1, "sustain": 3}, "evaluate": {"every": 1}, "stop": {"at_target": True}}
    results = simulate(STEADY | scenario)
    assert results.runs["rounds_to_target"].item() == results.metrics.query("train_loss <= 1")["round"].min()
    assert results.runs["rounds"].item() == results.runs["rounds_to_target"].item() + 2


def test_an_unreachable_target_with_no_budget_stalls(simulate):
    scenario = STEADY | {"methods": {"m": {"lr": 0}}, "target": {"train_loss": 1}, "stop": {"at_target": True}}
    assert simulate(scenario).runs["status"].item() == "stalled"


def random_study(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    method = pick(
        {"cohort": pick(1, 3, 8)},
        {"cohort": 4, "deadline": "1s", "server_optimizer": "momentum"},
        {"algorithm": "fedasync", "concurrency": 12},
        {"algorithm": "fedbuff", "concurrency": 14, "buffer": 3},
    )
    return {
        "clients": 16,
        "seeds": [int(seed) for seed in rng.choice(1000, 2, replace=False)],
        "problem": {
            "data": pick("digits", {"kind": "synthetic", "samples": 4000}),
            "partition": pick("iid", {"kind": "dirichlet", "alpha": 0.2}),
            "model": pick("logistic", {"kind": "mlp", "hidden": [16]}),
            "test_fraction": 0.3,
        },
        "fleet": {
            "compute": {"kind": "exponential", "mean": 1, "per": "job"},
            "upload": "400kbit/s",
            "availability": pick(None, {"kind": "windows", "online": [[0, 9], [40, 1e6]]}),
        },
        "server": {"ingress": pick(None, "900kbit/s")},
        "methods": {"m": method | {"lr": pick(0.05, 0.3, 1.0), "local_steps": pick(1, 5)}},
        "stop": pick({"rounds": 150}, {"time": "70s"}, {"cost": 150}),
    }


@pytest.mark.parametrize("seed", range(12))
def test_any_grid_agrees_with_scoring_every_round(simulate, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    study = random_study(rng)
    every = simulate(study | {"evaluate": {"every": 1}}).metrics
    metric, sustain = ("train_loss", "test_loss", "test_accuracy")[seed % 3], int(rng.choice([1, 1, 2, 5]))
    threshold = float(every[metric].quantile(rng.uniform(0.05, 0.95))) - 1e-5
    met = every[metric] >= threshold if metric == "test_accuracy" else every[metric] <= threshold
    held = met.groupby(every["seed"]).transform(lambda own: own[::-1].rolling(sustain).min()[::-1]) == 1
    arrivals = every[held].groupby("seed").first().reindex(sorted(study["seeds"]))

    if seed % 2:
        monkeypatch.setattr("fedsim_des.study.scoring.grid.CHEAP", 0)
    study |= {"target": {metric: threshold, "sustain": sustain}}
    default = simulate(study)
    for results in (default, simulate(study | {"evaluate": {"every": 37}})):
        runs = results.runs.sort_values("seed")
        for total in TOTALS:
            np.testing.assert_allclose(runs[f"{total}_to_target"].astype(float), arrivals[total].astype(float))

    same = default.metrics.merge(every, on=["seed", "round"], suffixes=("", "_true"))
    for column in (*TOTALS, "train_loss"):
        np.testing.assert_allclose(same[column], same[f"{column}_true"], rtol=1e-5)
    growth = 1.25 if seed % 2 else 1.05
    for _, rows in default.metrics.groupby("seed"):
        gaps = rows["round"].diff() > 1
        for total in ("round", "time", "cost"):
            assert (rows[total] <= growth * rows[total].shift())[gaps].all()
    pd.testing.assert_series_equal(*(table.groupby("seed")["round"].max() for table in (default.metrics, every)))


def test_the_last_model_keeps_the_totals_of_when_it_was_made(simulate):
    scenario = {
        "clients": 11,
        "problem": {"data": "digits"},
        "payload": "1kB",
        "fleet": {"compute": [4, 4] + [1000] * 9, "power": {"compute": "1W"}},
        "methods": {"fedbuff": {"concurrency": 11, "buffer": 2}},
        "evaluate": {"every": 5},
        "stop": {"time": "11s"},
    }
    last = simulate(scenario).metrics.iloc[-1]
    # By 8 s there were 11 + 2 downloads and 4 uploads, and all 11 clients had computed throughout.
    assert last[["round", "time", "cost", "bytes", "energy"]].tolist() == [2, 8, 2, 17_000, 88]


def test_checking_every_round_reads_few_rows(simulate, monkeypatch):
    read, evaluate = [], Engine.evaluate

    def counting(self, points, metrics):
        split = metrics[0].partition("_")[0]
        read.extend(len(getattr(instance, split).rows) for instance, _, _ in points)
        return evaluate(self, points, metrics)

    monkeypatch.setattr(Engine, "evaluate", counting)
    scenario = {
        "clients": 20,
        "problem": {"data": {"kind": "synthetic", "samples": 20_000}, "test_fraction": 0},
        "methods": {"m": {"cohort": 5, "local_steps": 5, "lr": 0.001}},
        "evaluate": {"every": 1000},
        "target": {"train_loss": 0.9},
        "stop": {"rounds": 1000, "at_target": True},
    }
    run = simulate(scenario).runs.iloc[0]
    assert run["status"] == "target"
    assert sum(read) < 0.2 * run["rounds"] * 20_000


def test_a_loss_that_may_be_negative_is_scored_on_every_row(simulate):
    def shifted(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets, reduction="none") - 1

    scenario = STEADY | {"stop": {"rounds": 60}}
    usual = simulate(scenario | {"target": {"train_loss": 0.7}})
    own = simulate(scenario | {"problem": {"data": "digits", "loss": shifted}, "target": {"train_loss": -0.3}})
    assert own.runs["rounds_to_target"].item() == usual.runs["rounds_to_target"].item()


@pytest.mark.parametrize("outliers", [0, 3, 300])
def test_the_screen_keeps_its_odds_however_heavy_the_tail(monkeypatch, outliers):
    """At odds of 20, a model that just meets the target is passed over once in 20 times at most."""
    monkeypatch.setattr(screen, "_WON", np.log(20 * len(screen.STAKES)))
    rng, count = np.random.default_rng(outliers), 4000
    before = rng.exponential(size=count)
    before[:outliers] = 2000 / max(outliers, 1)
    after = np.where(np.arange(count) < outliers, 0, before * rng.lognormal(-0.5, 0.7, count))
    split, weights = Split(np.empty((count, 1)), np.empty(count), np.arange(count)), np.full(count, 1 / count)
    instance = Instance(split, np.array([0, count]), np.ones(1), "regression", 1)

    def rules_out(threshold, seed):
        test = screen.Screen(Target(metric="train_loss", threshold=threshold), instance, seed)
        deciding, answer = test.rules_out(Model(np.empty(0)), test.draw((before, weights), 0)), None
        try:
            while True:
                ((part, _, _),) = deciding.send(answer).items
                answer = [{"test_loss" + BY_ROW: (after[part.test.rows], None)}]
        except StopIteration as decided:
            return decided.value

    assert sum(rules_out(after.mean(), seed) for seed in range(200)) <= 10
    assert all(rules_out(0.6 * after.mean(), seed) for seed in range(20))
