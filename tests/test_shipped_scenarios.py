"""Packaged scenarios validate, and those on real data learn."""

import pytest

from fedsim_des.scenario.loading import load
from fedsim_des.scenario.packaged import packaged
from fedsim_des.study.planning.study import Study


def needs_files(path):
    text = path.read_text()
    base = [
        packaged()[line.split()[1].removesuffix(".yaml")] for line in text.splitlines() if line.startswith("extends:")
    ]
    return "../data" in text or "mnist" in text.lower().partition("problem:")[2] or any(map(needs_files, base))


@pytest.mark.parametrize("name", [name for name, path in packaged().items() if not needs_files(path)])
def test_a_scenario_that_needs_no_download_is_valid(name):
    assert Study.of(load(name)).scenario.description


@pytest.mark.parametrize(
    ("name", "path", "rounds", "accuracy"),
    [
        ("mnist-logistic", "mnist", 10, 0.8),
        ("mnist-lenet", "mnist", 5, 0.5),
        ("mushrooms", "libsvm/mushrooms", 20, 0.9),
        ("femnist", "femnist", 15, 0.2),
    ],
)
def test_real_data_is_learnt(simulate, shared_data, name, path, rounds, accuracy):
    changes = {"problem.data.path": shared_data / path, "seeds": 1, "stop.rounds": rounds}
    results = simulate(name, set=changes | {"evaluate": {"every": 100, "metrics": ["test_accuracy"]}})
    assert results.metrics["test_accuracy"].iloc[-1] > accuracy


def test_writers_with_a_layer_of_their_own_send_less(simulate, shared_data):
    changes = {"problem.data.path": shared_data / "leaf-sample", "stop.rounds": 1, "defaults.cohort": 2}
    results = simulate("femnist-writers", set=changes)
    assert results.runs["bytes"].is_monotonic_decreasing
    assert results.metrics["test_accuracy_p10"].notna().all()


def test_real_traces_lose_jobs_and_slow_rounds(simulate, shared_data):
    paths = {"download": "belgium-4g", "upload": "norway-hsdpa", "availability": "flash/charging_intervals.json"}
    changes = {f"fleet.{key}.path": shared_data / path for key, path in paths.items()}
    results = simulate("real-traces", set=changes | {"seeds": 1, "stop.time": "2h"}, timing_only=True)
    rounds = results.runs.set_index("method")["rounds"]
    assert rounds["synchronous"] < rounds["deadline"] < rounds["fedbuff"]
    assert "dropped" in set(results.jobs["outcome"])
