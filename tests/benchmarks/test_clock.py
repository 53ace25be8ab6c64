"""The simulator against the test bed's stored runs."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.testbed import compare, sets
from benchmarks.testbed.scenarios import scenario, total_time
from benchmarks.testbed.setting import MEASUREMENTS, Measured, Setting, read
from fedsim_des.core.units import NS
from tests.world.worlds import run_all, world_of

# 1 MB takes 1 s down and 2 s up for the first client, and 0.5 s each way for the second.
PAIR = Setting("pair", [8, 16], [4, 16], [100, 50], [0.5, 0], [0.25, 0.45], [10**6], [2], rounds=2)


def stored(name):
    if not (runs := read(MEASUREMENTS / f"{name}.jsonl")):
        pytest.skip(f"{name} has not been measured")
    assert not any(run.disturbed for run in runs)
    return runs


def rounds_time(setting):
    """What `total_time` gives for synchronous rounds, without the cost of a results folder."""
    given, (size,) = scenario(setting), setting.payload
    world = world_of(given["fleet"], setting.clients, **given["server"])
    rounds = [run_all(world, down=size, up=size) for _ in range(setting.rounds)]
    return max(job.end for job in rounds[-1]) / NS


@pytest.mark.parametrize(
    ("changes", "seconds"),
    [
        ({}, 2 * 4.2),
        ({"deadline": 3}, 2 * 3),
        ({"draws": [[(1, 1)], [(0, 1)]]}, 2 + 4.2),
        ({"buffer": 2, "rounds": 1}, 2 * 2),
        ({"ingress": 2, "draws": [[(1, 1)]] * 2}, 2 * 5.5),
        # The second client's 1 MB takes 2 s down the backhaul and 4 s up the cell, with 0.5 s more latency each way.
        ({"cell_size": 1, "cells": [[99, 99, 99, 99, 0], [99, 2, 4, 99, 500]]}, 2 * 8),
        # The upload begins at 2.2 s, and its rate doubles at 3.2 s.
        ({"period": 6.4, "factor": 2, "rounds": 1}, 3.7),
    ],
)
def test_a_setting_becomes_the_scenario_that_was_worked_by_hand(changes, seconds):
    assert total_time(scenario(replace(PAIR, **changes), "ideal")) == pytest.approx(seconds)


def test_a_run_is_disturbed_by_lateness_alone_and_survives_its_table():
    punctual = {"packets": 1000, "late": 20, "mean_ms": 0.1, "overrun_s": 0.01}
    run = Measured(replace(PAIR, loss=0.01), [4, 8], punctual)
    assert Measured.of(run.line()) == run
    assert not run.disturbed
    for late in ({"late": 21}, {"mean_ms": 0.6}, {"overrun_s": 0.1}):
        assert replace(run, lateness=punctual | late).disturbed


@pytest.mark.parametrize(
    ("name", "median", "worst"),
    [("fit", 1.5, 21.5), ("held-out", 5, 15), ("cells", 3, 10), ("cells-held-out", 6, 11)],
)
def test_round_times_are_those_of_real_tcp(name, median, worst):
    runs = stored(name)
    assert {run.setting.name: run.setting for run in runs} == {each.name: each for each in sets.settings_of(name)}
    assert rounds_time(runs[0].setting) == pytest.approx(total_time(scenario(runs[0].setting)))
    wrong = 100 * np.abs([rounds_time(run.setting) / run.ends[-1] - 1 for run in runs])
    assert np.median(wrong) <= median
    assert wrong.max() <= worst


def test_a_calibrated_fleet_predicts_other_runs_and_ranks_the_methods():
    runs, fitted = stored("calibration"), compare.calibrated(MEASUREMENTS / "calibration-log.csv")
    assert (compare.calibration(runs, fitted)["error %"].abs() <= 5).all()
    race = compare.race(runs, fitted)
    assert (race["measured rank"] == race["predicted rank"]).all()


def test_the_prototype_takes_its_real_time():
    assert (compare.prototype(stored("prototype"))["error %"].abs() <= 5).all()
