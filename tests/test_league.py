"""The league's scenarios and script."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fedsim_des as fd
from fedsim_des.scenario.loading import load

LEAGUE = runpy.run_path(str(Path(__file__).parents[1] / "analysis" / "league.py"))
Family = LEAGUE["Family"]


@pytest.mark.parametrize("name", LEAGUE["FAMILIES"])
def test_methods_have_equal_trials_and_equal_concurrency(name, shared_data, tmp_path):
    family = Family(name, shared_data, tmp_path, 1)
    trials = [family.trials(method) for method in (*LEAGUE["RIVALS"], LEAGUE["OURS"])]
    assert len({len(own) for own in trials}) == 1
    settings = [setting for own in trials for setting in own.values()]
    busy = {each.get("concurrency") or np.ceil(each["cohort"] * each.get("over_selection", 1)) for each in settings}
    assert len(busy) == 1


def test_each_instance_races_to_the_loss_that_uniform_ends_with(tmp_path):
    class Small(Family):
        def _changes(self):
            sizes = {"clients": 20, "problem.data.samples": 400, "defaults.local_steps": 2, "stop.time": "30s"}
            return sizes | {"seeds": 2, "tune.seeds": 1, "defaults.tune": {"lr": [1e-6, 0.05]}}

    family = Small("simulation-1", tmp_path, tmp_path, 1)
    runs = family.entry("time_aware", family.trials("time_aware"))
    uniform = fd.load(tmp_path / "simulation-1" / "uniform-final").metrics.groupby("seed")["train_loss"].last()
    assert runs["target"].tolist() == uniform.tolist()
    assert set(runs["setting"]) == {'{"lr": 0.05}'}
    assert runs["reached"].all()
    assert (runs["loss"] <= runs["target"]).all()


def reserved(**options):
    partition = {"kind": "fedsim_des.problems.reserved:Reserved", **options}
    problem = {"data": "digits", "partition": partition}
    (point,) = load({"clients": 10, "problem": problem, "methods": {"m": {}}, "stop": {"rounds": 1}})
    return point.scenario.problem.instance(10, 0)


def test_only_the_last_clients_hold_the_reserved_classes():
    data = reserved(classes=2, holders=3)
    labels = data.train.y[data.train.rows]
    assert set(labels[: data.offsets[7]]) == set(range(8))
    assert set(labels[data.offsets[7] :]) == {8, 9}


@pytest.mark.parametrize("options", [{"classes": 10, "holders": 3}, {"classes": 2, "holders": 10}])
def test_reserving_everything_is_refused(options):
    with pytest.raises(fd.InputError, match="not reserved"):
        reserved(**options)
