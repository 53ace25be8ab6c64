"""How runs end, and what makes them repeatable."""

import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from ruamel.yaml import YAML

import fedsim_des as fd
from fedsim_des.study import dispatcher
from fedsim_des.study.storing import checkpoint
from tests.study.support import ROUGH, STEADY, assert_same_results


def test_tables_are_identical_for_any_worker_count_and_hash_seed(simulate, tmp_path):
    YAML().dump(ROUGH | {"stop": {"rounds": 150}}, tmp_path / "study.yaml")
    command = [sys.executable, "-m", "fedsim_des", "run", "study.yaml", "--out", "other", "--workers", "3"]
    subprocess.run([*command, "--no-report"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    assert_same_results(simulate(tmp_path / "study.yaml").folder, tmp_path / "other")


def test_timing_only_never_imports_torch(tmp_path):
    code = "import sys, fedsim_des as fd; fd.run('quickstart', timing_only=True, set={'seeds': 1}, workers=1)"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], cwd=tmp_path, check=True)


class Learning(fd.Sampler):
    def select(self, memory, fed, count):
        return fed.available()[:count]


def test_timing_only_refuses_a_method_that_reads_numbers(simulate):
    with pytest.raises(fd.InputError, match=r"methods\.m: fedavg with sampler Learning .* timing-only"):
        simulate(STEADY | {"methods": {"m": {"sampler": Learning(), "cohort": 2}}}, timing_only=True)


def test_unbiased_is_refused_without_expected_counts(simulate):
    with pytest.raises(fd.InputError, match="expected counts"):
        simulate(STEADY | {"methods": {"m": {"sampler": Learning, "cohort": 2, "aggregation": "unbiased"}}})


def test_a_diverged_run_disturbs_no_other(simulate):
    scenario = STEADY | {"problem": {"data": "digits", "l2": 1}, "stop": {"rounds": 60}}
    both = simulate(scenario | {"methods": STEADY["methods"] | {"wild": {"lr": 1e3}}})
    assert both.runs["status"].tolist() == ["budget", "diverged"]
    pd.testing.assert_frame_equal(both.metrics.query("method == 'm'"), simulate(scenario).metrics)


class Fragile(fd.Algorithm):
    async def step(self, state, fed):
        replies = await fed.ask(fed.random(1), fd.Descend(state.x, 1, 0.1))
        if (fed.seed, fed.round) == (1, 2):
            raise ZeroDivisionError("on purpose")
        return fd.State(replies[0].x)


def test_a_crash_is_recorded_with_its_traceback_and_the_others_finish(command, tmp_path):
    YAML().dump(
        STEADY | {"seeds": 4, "methods": {"m": f"{__file__}:Fragile"}, "stop": {"rounds": 5}}, tmp_path / "s.yaml"
    )
    status, printed = command("run", "s.yaml", "--workers", 1, "--no-report")
    runs = fd.load("runs/s").runs
    assert status == 1
    assert runs[["status", "rounds"]].to_numpy().tolist() == [["budget", 5], ["error", 2], ["budget", 5], ["budget", 5]]
    assert "ZeroDivisionError: on purpose" in printed
    assert "in step" in runs["reason"][1]


def test_a_fixed_instance_is_shared_by_all_seeds(simulate):
    scenario = ROUGH | {"stop": {"rounds": 1}}
    for instance, distinct in (("per_seed", 3), (5, 1)):
        clients = simulate(scenario | {"instance": instance}).clients
        assert (clients.groupby("client")["upload_rate"].nunique() == distinct).all()


def test_batch_norm_buffers_get_a_convex_average_outside_the_server_optimiser(simulate, tmp_path):
    def model(input_shape, outputs):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(1, momentum=1.0), torch.nn.Linear(1, outputs))

    np.savez(tmp_path / "d.npz", x=np.repeat([0.0, 4.0], [2, 6])[:, None], y=[0, 1] * 4, client=[0] * 2 + [1] * 6)
    problem = {"data": {"kind": "npz", "path": tmp_path / "d.npz"}, "model": model}
    method = {"server_optimizer": {"kind": "sgd", "lr": 5}, "aggregation": "mean", "batch_size": "full"}
    state = simulate({"problem": problem, "methods": {"m": method}, "stop": {"rounds": 2}}).model("m", seed=0)
    assert state["0.running_mean"].item() == 3
    assert state["0.num_batches_tracked"].dtype == torch.int64


def test_dropout_ignores_the_global_generator(simulate):
    def model(input_shape, outputs):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, outputs))

    folders = []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        folders.append(simulate(STEADY | {"problem": {"data": "digits", "model": model}, "stop": {"rounds": 3}}).folder)
    assert_same_results(*folders)


def test_what_a_run_holds_does_not_grow_with_its_rounds_or_leak(simulate, monkeypatch):
    sizes, dumps = [], checkpoint.dumps
    monkeypatch.setattr(checkpoint, "dumps", lambda tree: sizes.append(len(data := dumps(tree))) or data)
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 200)
    monkeypatch.setattr(dispatcher, "FIRST_SLICE", 1e3)
    scenario = ROUGH | {"seeds": 1, "methods": {"m": ROUGH["methods"]["buffered"]}, "target": None}
    simulate(scenario | {"stop": {"rounds": 500}})
    assert len(sizes) > 5
    assert max(sizes) < 1.5 * sizes[0]

    def handles():
        children = [child for child in psutil.Process().children() if "resource_tracker" not in str(child.cmdline())]
        return psutil.Process().num_fds(), len(children), threading.active_count()

    simulate(scenario | {"seeds": 2}, workers=2)
    before = handles()
    for _ in range(5):
        simulate(scenario | {"seeds": 2}, workers=2)
    assert all(after <= limit for after, limit in zip(handles(), before, strict=True))
