"""The simulator against the test bed's stored runs."""

from dataclasses import replace

import pytest

from benchmarks.testbed import compare, sets
from benchmarks.testbed.scenarios import scenario, total_time
from benchmarks.testbed.setting import MEASUREMENTS, Measured, Setting, read

# 1 MB takes 1 s down and 2 s up for the first client, and 0.5 s each way for the second.
PAIR = Setting("pair", [8, 16], [4, 16], [100, 50], [0.5, 0], [0.25, 0.45], [10**6], [2], rounds=2)


def stored(name):
    if not (runs := read(MEASUREMENTS / f"{name}.jsonl")):
        pytest.skip(f"{name} has not been measured")
    assert not any(run.disturbed for run in runs)
    return runs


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


@pytest.mark.parametrize("name", sets.RANDOM)
def test_round_times_are_those_of_real_tcp(name):
    runs = stored(name)
    assert len(runs) == sets.RANDOM[name][1]
    wrong = compare.errors(compare.round_times(runs, ("tcp",)))["tcp"].abs()
    assert wrong.median() <= 5
    assert wrong.max() <= 15


def test_a_fleet_with_cells_takes_its_real_time():
    runs = stored("cells")
    assert sorted(run.setting.name for run in runs) == sorted(setting.name for setting in sets.cell_set())
    assert compare.errors(compare.round_times(runs, ("tcp",)))["tcp"].abs().max() <= 10


def test_a_calibrated_fleet_predicts_other_runs_and_ranks_the_methods():
    runs, fitted = stored("calibration"), compare.calibrated(MEASUREMENTS / "calibration-log.csv")
    assert (compare.calibration(runs, fitted)["error %"].abs() <= 5).all()
    race = compare.race(runs, fitted)
    assert (race["measured rank"] == race["predicted rank"]).all()


def test_the_prototype_takes_its_real_time():
    assert (compare.prototype(stored("prototype"))["error %"].abs() <= 5).all()
