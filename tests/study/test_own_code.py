"""The user's code runs as it now is, in every worker, and its usual mistakes do not pass unseen."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim_des as fd

SAMPLER = """
import fedsim_des as fd
{top}

class Mine(fd.Sampler):
    needs = ()

    def select(self, memory, fed, count):
        {inside}
        return [CLIENT]
"""
TIMED = {"clients": 4, "fleet": {"compute": [1, 2, 3, 4]}, "stop": {"rounds": 1}}


def picked_by(sampler, rounds=1):
    return TIMED | {"methods": {"m": {"sampler": sampler, "cohort": 1}}, "stop": {"rounds": rounds}}


@pytest.mark.parametrize(
    ("top", "inside", "helper"),
    [
        ("from knobs import CLIENT", "", "knobs.py"),
        ("from parts.knobs import CLIENT", "", "parts/knobs.py"),
        ("", "from late_knobs import CLIENT", "late_knobs.py"),
    ],
)
def test_a_neighbouring_module_is_reloaded_and_its_edit_refused(simulate, tmp_path, top, inside, helper):
    def project(name, client):
        (tmp_path / name / "parts").mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "mine.py").write_text(SAMPLER.format(top=top, inside=inside))
        (tmp_path / name / helper).write_text(f"CLIENT = {client}\n" + "#" * client)
        return picked_by(f"{tmp_path / name}/mine.py:Mine")

    first = simulate(project("a", 1), timing_only=True)
    with pytest.raises(fd.InputError, match="has changed"):
        simulate(project("a", 2), timing_only=True, out=first.folder)
    later = [simulate(project(name, client), timing_only=True) for name, client in (("a", 2), ("b", 3), ("a", 2))]
    assert [results.jobs["client"].item() for results in (first, *later)] == [1, 2, 3, 2]


SCRIPT = """
import dataclasses, fedsim_des as fd

@dataclasses.dataclass(slots=True)
class Config:
    client: int

config, choose = Config(0), min

class Mine(fd.Sampler):
    needs = ()
    _extra: int = 0

    def select(self, memory, fed, count):
        return [choose(config.client + self._extra, 3)]

fd.run({"clients": 4, "methods": {"m": {"sampler": Mine, "cohort": 1}}, "stop": {"rounds": 1}}, "out", progress=False,
       timing_only=True, report=False)
"""


def test_a_script_resumes_in_a_new_process_until_it_is_edited(tmp_path):
    def run(old="", new=""):
        (tmp_path / "script.py").write_text(SCRIPT.replace(old, new))
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True).stderr

    assert run() == run() == ""
    for edit in [("Config(0)", "Config(1)"), (", min", ", max"), ("int = 0", "int = 1")]:
        assert "Mine has changed" in run(*edit)


class Counting(fd.Sampler):
    needs = ()
    _calls: int = 0

    def select(self, memory, fed, count):
        self._calls += 1
        return [self._calls % 4]


class Masking(fd.Sampler):
    needs = ()

    def select(self, memory, fed, count):
        return fed.available() > 1


class Global(fd.Sampler):
    needs = ()

    def select(self, memory, fed, count):
        return np.random.choice(4, 1)  # noqa: NPY002


class Remembering(Global):
    def select(self, memory, fed, count):
        self.calls = 1


class Constructed(Global):
    def __init__(self, k=2):
        self.k = k


class HandingOn(Global):
    def __init__(self, **options):
        super().__init__(**options)


def test_an_init_in_place_of_fields_is_explained(simulate):
    for sampler in (Constructed, {"kind": Constructed, "k": 3}):
        with pytest.raises(fd.InputError, match="Declare options as class fields"):
            simulate(picked_by(sampler), timing_only=True)
    with pytest.raises(ValueError, match="Declare options as class fields"):
        Constructed()
    assert len(simulate(picked_by(HandingOn), timing_only=True).jobs) == 1


def test_a_model_that_cannot_be_built_is_told_its_arguments(simulate):
    problem = {"data": "digits", "model": lambda in_features, num_classes: torch.nn.Linear(in_features, num_classes)}
    with pytest.raises(fd.InputError, match=r"called with \(input_shape=\(64,\), outputs=10\).*TypeError"):
        simulate(TIMED | {"problem": problem, "methods": {"m": {}}})


@pytest.mark.parametrize(
    ("sampler", "words"),
    [(Counting, "keep state in what `init` returns"), (Remembering, "state in what `init` returns"), (Masking, "mask")],
)
def test_a_sampler_that_would_be_silently_wrong_fails(simulate, sampler, words):
    assert words in simulate(picked_by(sampler), timing_only=True, crashes=True).runs["reason"].item()


def test_a_global_generator_is_repeatable(simulate):
    first, second = (simulate(picked_by(Global, 30), timing_only=True).jobs for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    assert first["client"].nunique() == 4


X = np.random.default_rng(0).normal(size=(60, 2))


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        ({"data": (X, X[:, 0]), "model": "linear", "loss": lambda o, t: (o[:, 0] - t) ** 2}, "every other"),
        ({"data": (X, X[:, 0]), "model": "linear", "metrics": {"e": lambda o, t: o[:, 0] - t}}, "every other"),
    ],
)
def test_a_loss_that_would_mean_something_else_is_refused(simulate, problem, words):
    with pytest.raises(fd.InputError, match=words):
        simulate(TIMED | {"problem": problem, "methods": {"m": {}}})


def test_a_dict_of_clients_is_data(simulate):
    data = {"a": (X[:10], X[:10, 0] > 0), "b": (X[10:], X[10:, 0] > 0)}
    results = simulate({"problem": {"data": data}, "methods": {"m": {}}, "stop": {"rounds": 1}})
    assert results.clients["samples"].tolist() == [10, 50]


def test_standardising_comes_before_rounding_to_float32(simulate):
    def loss(offset):
        data = {"kind": lambda: (X + offset, X[:, 0] > 0), "standardize": True}
        return simulate(TIMED | {"problem": {"data": data}, "methods": {"m": {}}}).metrics["train_loss"].iloc[-1]

    assert loss(1.7e9) == pytest.approx(loss(0), rel=1e-5)


def test_running_statistics_follow_the_clients_that_give_gradients(simulate, tmp_path):
    method = {"algorithm": "icgm", "smoothness": 1e9, "prox": 1}
    client = np.repeat(np.arange(10), 20)
    np.savez(tmp_path / "rows.npz", x=client[:, None] + np.tile([-1.0, 1.0], 100)[:, None], y=client % 2, client=client)
    problem = {
        "data": {"kind": "npz", "path": tmp_path / "rows.npz"},
        "model": lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 2)),
    }
    model = simulate({"problem": problem, "methods": {"m": method}, "stop": {"rounds": 4}}).model("m")
    # The clients' means are 0 to 9. The delegate, whose mean is 0, is one more reply beside those ten.
    assert 4 < model["0.running_mean"].item() < 4.501


@pytest.mark.parametrize("name", ["jobs", "models", "instances", "Bases"])
def test_a_table_cannot_take_a_name_that_the_folder_uses(simulate, tmp_path, name):
    (tmp_path / "mine.py").write_text(SAMPLER.format(top="CLIENT = 0", inside=f"fed.record('{name}', value=1)"))
    runs = simulate(picked_by(f"{tmp_path}/mine.py:Mine"), crashes=True, timing_only=True).runs
    assert f"'{name}' cannot name a table" in runs["reason"].item()
