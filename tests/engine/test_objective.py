"""Models and objectives as options, and what they refuse."""

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import plain
from fedsim_des.core.work import Loss
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

CODE = """
from torch import nn

def make(input_shape, outputs, width=4):
    return nn.Sequential(nn.Linear(*input_shape, width), nn.Linear(width, outputs))

ready = nn.Linear(5, 3)
"""


@pytest.mark.parametrize(
    ("model", "shape", "outputs", "count"),
    [
        ("logistic", (60,), 10, 610),
        ("binary_logistic", (112,), 2, 113),
        ("mlp", (1, 28, 28), 10, 199_210),
        ("lenet5", (1, 28, 28), 10, 61_706),
        ("lenet5", (3, 32, 32), 10, 62_006),
        ("cnn", (1, 28, 28), 10, 1_663_370),
    ],
)
def test_sizes_are_the_modules(kit, model, shape, outputs, count):
    objective, instance = Objective(model=model), kit.make_instance(shape, outputs, sizes=(2,))
    layout = objective.layout(instance)
    assert (layout.size, layout.bytes) == (count, 4 * count)
    assert layout.parameters == {name: each.shape for name, each in objective.module(instance).named_parameters()}
    assert sum(parameter.numel() for parameter in objective.module(instance).parameters()) == count


def test_only_trainable_parameters_and_saved_buffers_are_payload(kit):
    module = nn.Sequential(nn.Linear(5, 3).requires_grad_(False), nn.BatchNorm1d(3))
    module.register_buffer("mask", torch.full((4,), -torch.inf))
    module.register_buffer("table", torch.ones(9), persistent=False)
    layout = Objective(model=module).layout(kit.make_instance())
    assert (layout.size, len(layout.buffers), layout.bytes) == (6, 3, 6 * 4 + 6 * 4 + 8)


@pytest.mark.parametrize(
    ("name", "options", "count"), [("make", {}, 39), ("make", {"width": 2}, 21), ("ready", {}, 18)]
)
def test_code_in_a_file_is_written_back_and_survives_pickling(kit, tmp_path, name, options, count):
    (tmp_path / "my net.py").write_text(CODE)
    objective = Objective(model={"kind": f"{tmp_path}/my net.py:{name}", **options}, penalty="log_sum")
    assert Objective(**plain(objective)) == objective
    assert cloudpickle.loads(cloudpickle.dumps(objective)).layout(kit.make_instance()).size == count
    with pytest.raises(ValueError, match="unknown option of model"):
        Objective(model={"kind": f"{tmp_path}/my net.py:{name}", "widht": 3})


def test_a_given_module_is_every_seeds_start_and_is_left_alone(kit):
    module = nn.Linear(5, 3)
    engine = Engine(Objective(model=module, dtype="float64"), kit.make_instance())
    np.testing.assert_array_equal(engine.initial(1)[0][:15], module.weight.detach().flatten())
    assert module.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "data", "key", "message"),
    [
        ({"model": "lenet5"}, {}, "model", "needs images"),
        ({"model": "lenet5"}, {"shape": (1, 8, 8)}, "model", "too small"),
        ({"model": "binary_logistic"}, {}, "model", "needs two classes"),
        ({}, {"task": "regression"}, "model", "use 'linear'"),
        ({}, {"task": "tokens"}, "model", "a model of your own"),
        ({"model": "mlp"}, {"task": "quadratic", "shape": (2, 3)}, "model", "remove 'model'"),
        ({"model": lambda: nn.Linear(4, 3)}, {}, "model", "fails on a batch"),
        ({"model": lambda: nn.Linear(5, 2)}, {}, "model", "needs 3 outputs"),
        ({"model": lambda: 3}, {}, "model", "must return an nn.Module"),
        ({"model": nn.ReLU}, {}, "model", "no trainable parameters"),
        ({"loss": lambda z, y: z[0]}, {}, "loss", "a value for each sample"),
        ({"metrics": {"odd": lambda z: z}}, {}, "metrics", "metric odd fails"),
        ({"metrics": {"odd": lambda z, y: z[0]}}, {}, "metrics", "a value for each sample"),
    ],
)
def test_a_misfit_is_refused_by_key(kit, options, data, key, message):
    with pytest.raises(InputError, match=message) as caught:
        Objective(dtype="float64", **options).check(kit.make_instance(**data))
    assert caught.value.key[:2] == ("problem", key)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.CrossEntropyLoss, functional.cross_entropy])
def test_torchs_own_reducing_losses_are_taken_per_sample(kit, loss):
    instance = kit.make_instance()
    task = Task(instance, 0, 0, 0, Loss(np.linspace(-1, 1, 18)))
    (found,) = Engine(Objective(loss=loss, dtype="float64"), instance).run([task])
    kit.assert_same(found, kit.plain_result(Objective(dtype="float64"), task))


@pytest.mark.parametrize("reference", [False, True])
def test_own_metrics_are_per_sample_or_of_the_whole_split(kit, reference):
    metrics = {"hits": lambda z, y: z.argmax(1) == y, "median": lambda z, y: float(z[:, 0].median())}
    objective, instance = Objective(dtype="float64", metrics=metrics), kit.make_instance(sizes=(5000, 31))
    objective.check(instance)
    vector = np.linspace(-1, 1, 18) ** 3
    engine = Engine(objective, instance, reference=reference)
    (scores,) = engine.evaluate([(instance, vector, None)], objective.metric_names(instance))
    for split in ("train", "test", "validation"):
        assert scores[f"{split}_hits"] == pytest.approx(scores[f"{split}_accuracy"])
    assert scores["train_median"] == pytest.approx(
        np.median(instance.train.x[instance.train.rows] @ vector[:5]) + vector[15]
    )


def test_log_sum_reports_the_smallest_subgradient(kit):
    instance = kit.make_instance((2, 2), task="quadratic", sizes=(3,))
    instance.train.x[:] = [[1, 1], [1.5, 5]]  # Slopes of -1.5 and -5 at zero, against a kink of 2.
    engine = Engine(Objective(penalty={"kind": "log_sum", "alpha": 2}, dtype="float64"), instance)
    assert engine.evaluate([(instance, *engine.initial(0))], ["grad_norm"]) == [{"grad_norm": pytest.approx(3)}]
