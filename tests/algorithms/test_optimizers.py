"""Server and local optimisers, against torch and against fixed points."""

import numpy as np
import pytest
import torch

import fedsim_des as fd
from fedsim_des.algorithms.shared.server_optimizers import AmsGrad, Nesterov
from fedsim_des.core.work import SGD

UPDATES = np.random.default_rng(0).normal(size=(8, 5)) * np.array([3, 1, 0.1, 0.01, 2, 0.1, 0.1, 0.1])[:, None]


def applied(optimizer):
    x, moments = np.zeros(5), {}
    for number, update in enumerate(UPDATES):
        x = optimizer.apply(x, update, moments, number)
    return x


def descended(gradients, **options):
    x = torch.zeros(gradients.shape[1], dtype=torch.float64)
    optimizer = torch.optim.SGD([x], **options)
    for gradient in gradients:
        x.grad = torch.tensor(gradient)
        optimizer.step()
    return x.numpy()


def test_nesterov_is_torchs():
    expected = descended(-UPDATES, lr=0.5, momentum=0.8, nesterov=True)
    np.testing.assert_allclose(applied(Nesterov(lr=0.5, momentum=0.8)), expected)


def test_amsgrad_divides_by_the_largest_second_moment():
    x, first, second, largest = 0, 0, 1e-6, 0
    for update in UPDATES:
        first, second = 0.9 * first + 0.1 * update, 0.5 * second + 0.5 * update**2
        largest = np.maximum(largest, second)
        x = x + 0.01 * first / (np.sqrt(largest) + 1e-3)
    np.testing.assert_allclose(applied(AmsGrad(betas=(0.9, 0.5))), x)


def test_effective_steps_are_how_far_momentum_moves_on_a_slope():
    assert SGD(momentum=0.7).effective_steps(6) == pytest.approx(-descended(np.ones((6, 1)), lr=1, momentum=0.7)[0])


@pytest.mark.parametrize("algorithm", ["scaffold", "feddyn", "saber", "time_aware"])
def test_with_local_momentum_a_corrected_method_still_finds_the_optimum(simulate, algorithm):
    rng = np.random.default_rng(1)
    owner = np.arange(80) % 4
    x, y = rng.normal(size=(80, 3)) + 0.3 * owner[:, None], rng.normal(size=80) + owner
    method = {"algorithm": algorithm, "cohort": 4, "local_steps": 5, "batch_size": "full", "lr": 0.01}
    scenario = {
        "problem": {"data": {"x": x, "y": y, "client": owner}, "model": {"kind": "linear", "bias": False}},
        "fleet": {"compute": 1},
        "methods": {"plain": method, "heavy": method | {"optimizer": {"kind": "sgd", "momentum": 0.6}}},
        "stop": {"rounds": 150},
    }
    results = simulate(scenario)
    found = results.model("heavy", seed=0)["weight"].numpy().ravel()
    np.testing.assert_allclose(found, np.linalg.lstsq(x, y)[0], atol=1e-3)
    early = results.metrics.query("round == 1").set_index("method")["train_loss"]
    assert early["heavy"] != pytest.approx(early["plain"], rel=1e-3)


@pytest.mark.parametrize("algorithm", ["scaffold", "time_aware"])
def test_adam_is_refused_where_it_hides_the_gradient_and_a_default_passes_by(simulate, algorithm):
    scenario = {"clients": 3, "problem": {"data": "digits"}, "stop": {"rounds": 1}}
    with pytest.raises(fd.InputError, match=r"optimizer.*reads a client's gradient from its update"):
        simulate(scenario | {"methods": {algorithm: {"cohort": 2, "optimizer": "adam"}}})
    methods = {algorithm: {}, "fedavg": {}}
    results = simulate(scenario | {"defaults": {"cohort": 2, "optimizer": "adam"}, "methods": methods})
    assert (results.folder / "scenario.yaml").read_text().count("kind: adam") == 1
