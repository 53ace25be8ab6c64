"""A frozen base is built once, and stored once for a folder."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import fedsim_des as fd
from fedsim_des.core.errors import InputError
from fedsim_des.engine.engine import Engine
from fedsim_des.problems.problem import Problem

X, Y = load_digits(return_X_y=True)
X, Y = torch.tensor(X[:200] / 16).float(), torch.tensor(Y[:200])


def adapted():
    first, second = nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64).requires_grad_(False)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.BatchNorm1d(64), nn.Linear(64, 10))


def scenario(model=adapted, **keys):
    return {
        "clients": 4,
        "seeds": 2,
        "problem": {"data": (X, Y), "model": model},
        "fleet": {"compute": "1GFLOP/s"},
        "methods": {"a": {"lr": 0.1, "local_steps": 2}, "b": {"lr": 0.2, "local_steps": 2}},
        "stop": {"rounds": 2},
    } | keys


def test_the_factory_is_called_once_for_each_seed_and_again_in_the_next_study(simulate, monkeypatch):
    built = []
    monkeypatch.setattr(nn, "Tanh", lambda tanh=nn.Tanh: built.append(1) or tanh())
    simulate(scenario(sweep={"problem.l2": [0, 0.1]}))
    assert len(built) == 2
    simulate(scenario(seeds=1))
    assert len(built) == 3


def test_seeds_share_the_base_and_differ_in_the_rest():
    problem = Problem.model_validate(scenario()["problem"])
    instance = problem.instance(4, 0)
    first, second = (problem.module(instance, seed) for seed in (0, 1))
    assert first[0].weight.data_ptr() == second[2].weight.data_ptr()
    assert not first[4].weight.equal(second[4].weight)
    before = Engine(problem, instance).initial(1)[0]
    second[4].weight.data.zero_()
    assert (Engine(problem, instance).initial(1)[0] == before).all()


def test_the_base_is_stored_once_and_every_model_loads(simulate):
    study = scenario(methods={"a": {"local_steps": 2, "tune": {"lr": [0.1, 0.2]}}})
    folder = simulate(study).folder
    results = simulate(study | {"stop": {"rounds": 3}}, out=folder)
    (base,) = folder.glob("**/bases/*")
    assert 64 * 66 * 4 < base.stat().st_size < 64 * 128 * 4
    assert max(path.stat().st_size for path in folder.glob("**/models/*")) < 64 * 64 * 4
    module, trials = adapted().eval(), fd.Results(folder / "trials")
    module.load_state_dict(trials.model(trials.methods[0]))
    module.load_state_dict(results.model("a", seed=1))
    reported = results.metrics.query("seed == 1")["train_loss"].iloc[-1]
    assert nn.functional.cross_entropy(module(X), Y).item() == pytest.approx(reported, rel=1e-5)
    base.unlink()
    with pytest.raises(InputError, match="a result file is missing"):
        results.model("a")
    module.load_state_dict(simulate(study | {"stop": {"rounds": 3}}, out=folder).model("a"))


def test_a_base_that_changes_as_it_runs_is_refused(simulate):
    class Drifting(nn.Sequential):
        def forward(self, x):
            self[0].bias.data += 1
            return super().forward(x)

    with pytest.raises(InputError, match="changes a frozen parameter"):
        simulate(scenario(lambda: Drifting(*adapted())))
