"""Every kind of work, on every backend, against a plain PyTorch loop."""

import numpy as np
import pytest
import torch

from fedsim_des.core.work import SGD, Adam, Descend, Gradient, Loss
from fedsim_des.engine.arrays import Tensors
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

ALL = frozenset({"loss", "squared_loss", "grad_norm"})
PROBLEMS = {
    "logistic": ({"l2": 0.01}, {"shape": (1, 2, 3)}),
    "binary": ({"model": {"kind": "binary_logistic", "bias": False}, "penalty": "nonconvex"}, {"outputs": 2}),
    "linear": ({"model": "linear"}, {"task": "regression", "outputs": 2}),
    "mlp": ({"model": {"kind": "mlp", "hidden": [6, 4]}, "l2": 0.01}, {}),
    "own loss": ({"model": "linear", "loss": lambda z, y: (z - y).cosh().log().sum(1)}, {"task": "regression"}),
    "quadratic": ({"l2": 0.1}, {"task": "quadratic", "shape": (2, 4)}),
    "log_sum": ({"penalty": {"kind": "log_sum", "alpha": 2}}, {"task": "quadratic", "shape": (2, 4)}),
}
DEVICES = ["cpu", "reference", "tensors", "pieces"]
DEVICES += [pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def make_engine(objective, instance, device):
    engine = Engine(
        objective, instance, {"cuda": "cuda", "tensors": "cpu:0"}.get(device, "cpu"), 1, device == "reference"
    )
    ((name, backend),) = engine.backends.items()
    if device == "pieces":
        backend.piece = 4
    assert name == ("reference" if device == "reference" else "quadratic" if instance.task == "quadratic" else "fused")
    assert isinstance(backend.arrays, Tensors) == (device in ("tensors", "cuda"))
    return engine


def all_work(rng, size):
    def vector():
        return rng.normal(size=size) * 0.2

    def descend(**options):
        return Descend(vector(), int(rng.integers(0, 5)), rng.uniform(0.01, 0.1), **options)

    return [
        descend(batch_size=8),
        descend(batch_size=5, shift=vector(), statistics=frozenset({"loss"})),
        descend(prox=0.5),
        descend(batch_size=5, epochs=True, statistics=ALL),
        descend(prox=0.3, anchor=vector(), shift=vector(), recentre=vector(), damping=0.7, batch_size=8),
        descend(prox=1.0, recentre=vector(), best=True, gradient_at_start=True, statistics=ALL),
        descend(batch_size=8, optimizer=SGD(momentum=0.9, weight_decay=0.1, clip=0.5)),
        descend(batch_size=8, optimizer=Adam(weight_decay=0.1, eps=1e-3), prox=0.1),
        Gradient((vector(), vector()), statistics=ALL),
        Gradient((vector(), vector()), batch_size=6),
        Gradient((vector(),)),
        Loss(vector()),
        Loss(vector(), batch_size=6),
    ]


@pytest.fixture(scope="module", params=PROBLEMS)
def case(request, kit):
    options, data = PROBLEMS[request.param]
    objective, rng = Objective(dtype="float64", **options), np.random.default_rng(1)
    instances = [kit.make_instance(**data, seed=seed) for seed in range(2)]
    size = objective.layout(instances[0]).size
    jobs = [(instances[0], 0, client) for client in range(5)] + [(instances[1], 1, 0)]
    tasks = [Task(*job, number, work) for job in jobs for number, work in enumerate(all_work(rng, size))]
    return objective, instances, tasks, [kit.plain_result(objective, task) for task in tasks]


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_work_matches_a_plain_loop(kit, case, device):
    objective, instances, tasks, expected = case
    engine = make_engine(objective, instances[0], device)
    one_data_set = sum(task.instance is instances[0] for task in tasks)
    for count in (len(tasks), one_data_set, 1):
        for found, plain in zip(engine.run(tasks[:count]), expected[:count], strict=True):
            kit.assert_same(found, plain)


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(("model", "outputs"), [("binary_logistic", 2), ("logistic", 30)])
def test_large_clients_match_whether_or_not_their_rows_are_consecutive(kit, model, outputs, in_order):
    objective, rng = Objective(model=model, dtype="float64", l2=0.01), np.random.default_rng(0)
    instance = kit.make_instance((3, 200), outputs, sizes=(70, 64, 60))
    if in_order:
        instance.train.rows[:] = 50 + np.arange(194)
    works = all_work(rng, objective.layout(instance).size)
    for clients in [(0, 1, 2), (1, 1)]:
        tasks = [Task(instance, 0, client, 0, work) for client in clients for work in works]
        for task, found in zip(tasks, Engine(objective, instance).run(tasks), strict=True):
            kit.assert_same(found, kit.plain_result(objective, task))


@pytest.mark.parametrize("device", DEVICES)
def test_evaluation_matches_a_plain_loop(kit, case, device):
    objective, instances, _, _ = case
    engine, rng = make_engine(objective, instances[0], device), np.random.default_rng(2)
    instances = [
        *instances,
        instances[0],
        kit.make_instance(*[instances[0].input_shape, instances[0].outputs, instances[0].task], sizes=(300, 5)),
    ]
    points = [(instance, rng.normal(size=engine.size) * 0.3, None) for instance in instances + instances[-1:]]
    names = objective.metric_names(instances[0])
    for (instance, vector, _), found in zip(points, engine.evaluate(points, names), strict=True):
        loop = kit.PlainLoop(objective, instance, vector, None)
        weights = np.repeat(instance.shares / np.maximum(instance.samples, 1), instance.samples)
        gradient, losses = loop.gradient(instance.train.rows, weights)
        expected = {"grad_norm": np.linalg.norm(gradient), "objective": weights @ losses + loop.regulariser().item()}
        for name in ("train", "test", "validation"):
            rows, share = getattr(instance, name).rows, weights if name == "train" else None
            expected[f"{name}_loss"] = np.average(loop.losses(rows).detach(), weights=share)
            if instance.task == "classification":
                z = loop.outputs(rows).detach().numpy()
                guesses = z.argmax(1) if z.shape[1] > 1 else z[:, 0] > 0
                expected[f"{name}_accuracy"] = np.average(guesses == instance.train.y[rows], weights=share)
        assert found == pytest.approx(expected, rel=1e-9)
    for name in names:
        assert engine.evaluate(points[-1:], [name]) == [{name: pytest.approx(expected[name], rel=1e-9)}]
