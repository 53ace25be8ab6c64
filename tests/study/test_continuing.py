"""A larger budget carries a study on to the results of one unbroken run, and nothing is lost on the way."""

import os
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim_des as fd
from fedsim_des.study.executing import nearing
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.storing import folder
from tests.study.support import ROUGH, STEADY, TABLES, assert_same_results

GRIDDED = ROUGH | {"evaluate": {"every": 2}}
SMALL = GRIDDED | {"seeds": 1, "methods": {"buffered": ROUGH["methods"]["buffered"]}}


@pytest.fixture
def saved_often(monkeypatch):
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 10)
    monkeypatch.setattr(folder, "KEPT_BYTES_A_SECOND", 1e12)
    monkeypatch.setattr(os, "fsync", lambda file: None)


@pytest.fixture
def rounds_made(monkeypatch):
    made, advance = [], Driver.advance
    monkeypatch.setattr(Driver, "advance", lambda self: made.append(1) or advance(self))
    return made


@pytest.mark.usefixtures("saved_often")
@pytest.mark.parametrize(
    ("budget", "small", "large"),
    [("rounds", 6, 8), ("time", 30, 40), ("cost", 14, 18), ("bytes", "150kB", "200kB"), ("energy", 130, 170)],
)
def test_any_budget_continues_to_the_unbroken_run(simulate, rounds_made, budget, small, large):
    unbroken = simulate(GRIDDED | {"stop": {budget: large}})
    whole = len(rounds_made)
    first = simulate(GRIDDED | {"stop": {budget: small}})
    assert len(first.jobs) < len(unbroken.jobs)
    rounds_made.clear()
    simulate(GRIDDED | {"stop": {budget: large}}, out=first.folder)
    assert len(rounds_made) < 0.8 * whole
    assert_same_results(unbroken.folder, first.folder)
    assert {path.name for path in first.folder.iterdir()} == {path.name for path in unbroken.folder.iterdir()}


@pytest.mark.usefixtures("saved_often")
def test_edge_servers_continue_to_the_unbroken_run(simulate, rounds_made):
    fleet = {"compute": {"kind": "exponential", "mean": "1s"}, "cell": {"clients": 2, "backhaul": {"upload": "5kB/s"}}}
    method = {"deadline": "1s", "late": "finish", "backhaul_compression": "top_k"}
    scenario = SMALL | {"fleet": fleet, "methods": {"hierarchical": method}}
    unbroken, whole = simulate(scenario | {"stop": {"time": 20}}), len(rounds_made)
    path = simulate(scenario | {"stop": {"time": 15}}).folder
    rounds_made.clear()
    simulate(scenario | {"stop": {"time": 20}}, out=path)
    assert len(rounds_made) < 0.8 * whole
    assert_same_results(unbroken.folder, path, (*TABLES, "backhaul"))


def test_a_group_pauses_once_just_before_its_budget(simulate, rounds_made, monkeypatch):
    monkeypatch.setattr(nearing, "LEAST_SECONDS", 0)
    monkeypatch.setattr(nearing, "LEAST_SETUPS", 0)
    monkeypatch.setattr(folder, "KEPT_BYTES_A_SECOND", 1e12)
    scenario = STEADY | {"seeds": 1, "target": {"train_loss": 0.7}}
    path, unbroken = simulate(scenario | {"stop": {"rounds": 30}}).folder, simulate(scenario | {"stop": {"rounds": 60}})
    rounds_made.clear()
    longer = simulate(scenario | {"stop": {"rounds": 60}}, out=path)
    assert 30 < len(rounds_made) <= 32
    assert longer.runs["time_to_target"].notna().all()
    assert_same_results(unbroken.folder, path, ("runs", "jobs", "contacts"))


def test_a_checkpoint_that_outweighs_its_worth_is_not_kept(simulate, saved_often, monkeypatch):
    monkeypatch.setattr(folder, "KEPT_BYTES_A_SECOND", 0)
    scenario = SMALL | {"problem": {"data": "digits", "model": "mlp"}, "stop": {"rounds": 5}}
    assert not list(simulate(scenario).folder.glob("*checkpoints/*"))


def test_runs_that_stopped_at_the_target_are_not_made_again(simulate, rounds_made):
    scenario = STEADY | {"seeds": 1, "target": {"train_loss": 1.5}, "stop": {"rounds": 50, "at_target": True}}
    first = simulate(scenario)
    runs = first.runs
    rounds_made.clear()
    pd.testing.assert_frame_equal(simulate(scenario, out=first.folder, set={"stop.rounds": 99}).runs, runs)
    assert not rounds_made


@pytest.mark.usefixtures("saved_often")
def test_with_tuning_that_changes_its_mind_a_sweep_and_more_seeds(simulate):
    scenario = GRIDDED | {
        "methods": {"m": {"cohort": 4, "tune": {"lr": [0.03, 0.3]}}, "plain": {"cohort": 3}},
        "tune": {"seeds": 1},
        "sweep": {"server.detect_after": [0.5, 1]},
    }
    first = simulate(scenario | {"seeds": 1, "stop": {"rounds": 3}})
    longer = scenario | {"seeds": 3, "stop": {"rounds": 5}}
    simulate(longer, out=first.folder)
    unbroken = simulate(longer).folder
    assert_same_results(unbroken, first.folder, (*TABLES, "tuning"))
    assert_same_results(unbroken / "trials", first.folder / "trials")


@pytest.mark.usefixtures("saved_often")
def test_runs_of_a_setting_that_no_longer_wins_are_not_carried_on(simulate, monkeypatch):
    scenario = SMALL | {"methods": {"m": {"cohort": 6, "tune": {"lr": [0.03, 0.3]}}}, "tune": {"seeds": 1}}

    def judge(search, *_):
        best = search.setup.scenario.stop.rounds % 2
        return [{"setting": str(index), "score": np.nan, "missed": 0, "chosen": index == best} for index in (0, 1)]

    monkeypatch.setattr("fedsim_des.study.planning.tuning.judge", judge)
    path = simulate(scenario | {"stop": {"rounds": 4}}).folder
    simulate(scenario | {"stop": {"rounds": 5}}, out=path)
    assert_same_results(simulate(scenario | {"stop": {"rounds": 5}}).folder, path)


@pytest.mark.usefixtures("saved_often")
def test_an_interruption_at_any_step_leaves_the_old_results_or_the_new(simulate, monkeypatch):
    short, long = SMALL | {"stop": {"time": 15}}, SMALL | {"stop": {"time": 22}}
    path, old, new = simulate(short).folder, simulate(short), simulate(long)
    steps, seen = count(), set()

    def failing(move):
        def moved(source, target):
            # A later step each time, and then every step of the final move.
            if next(steps) >= allowed:
                raise KeyboardInterrupt
            return move(source, target)

        return moved

    for attempt in count(1):
        steps, allowed = count(), 2 if (path / "larger-budget/finished").exists() else attempt
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing(Path.replace))
            patch.setattr(Path, "rename", failing(Path.rename))
            try:
                simulate(long, out=path)
                break
            except KeyboardInterrupt:
                pass
        if (path / "larger-budget/finished/manifest.json").exists():
            seen.add("moving")
            with pytest.raises(fd.InputError, match="partly in place"):
                fd.load(path)
        else:
            expected = new if "moving" in seen else old
            seen.add("new" if "moving" in seen else "old")
            pd.testing.assert_frame_equal(fd.load(path).jobs, expected.jobs)
    assert seen >= {"old", "moving"}
    assert_same_results(new.folder, path)


@pytest.mark.usefixtures("saved_often")
def test_a_budget_that_was_too_large_can_be_taken_back(simulate, monkeypatch):
    path, advance, rounds = simulate(SMALL | {"stop": {"rounds": 4}}).folder, Driver.advance, count()

    def interrupted(self):
        if next(rounds) == 12:
            raise KeyboardInterrupt
        advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            simulate(SMALL | {"stop": {"rounds": 10**6}}, out=path)
    assert simulate(SMALL | {"stop": {"rounds": 4}}, out=path).runs["rounds"].tolist() == [4]
    simulate(SMALL | {"stop": {"rounds": 6}}, out=path)
    assert_same_results(simulate(SMALL | {"stop": {"rounds": 6}}).folder, path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"stop.rounds": 1}, "stop.rounds was 2 and is now 1"),
        ({"stop.rounds": 3, "stop.time": 50}, "stop.time was"),
        ({"stop.rounds": 3, "stop.at_target": True}, "stop.at_target was"),
        ({"stop.rounds": 3, "defaults.local_steps": 4}, "local_steps was 3"),
    ],
)
def test_anything_but_a_larger_budget_is_refused(simulate, change, words):
    scenario = SMALL | {"stop": {"rounds": 2, "time": 99}}
    path = simulate(scenario, timing_only=True).folder
    before = sorted(path.rglob("*"))
    with pytest.raises(fd.InputError, match=words):
        simulate(scenario, out=path, set=change, timing_only=True)
    assert sorted(path.rglob("*")) == before


@pytest.mark.usefixtures("saved_often")
def test_a_privacy_budget_continues_unless_the_noise_was_set_for_it(simulate):
    method = {"sampler": "poisson", "cohort": 4, "privacy": {"clip": 1, "noise": 2, "delta": 1e-3}}
    scenario = SMALL | {"methods": {"m": method}}
    path = simulate(scenario | {"stop": {"epsilon": 2}}).folder
    simulate(scenario | {"stop": {"epsilon": 2.5}}, out=path)
    assert_same_results(simulate(scenario | {"stop": {"epsilon": 2.5}}).folder, path)
    method["privacy"] = {"clip": 1, "epsilon": 2, "delta": 1e-3}
    path = simulate(scenario | {"stop": {"rounds": 2}}).folder
    with pytest.raises(fd.InputError, match="within the smaller budget"):
        simulate(scenario | {"stop": {"rounds": 3}}, out=path)
