"""What a GPU needs, without one: `cpu:0` takes its code path, and a `meta` tensor refuses to mix with the host's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim_des.core.work import Descend
from fedsim_des.engine.arrays import DeviceError
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

WEIGHT = torch.tensor([1.0, 2.0, 3.0])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", WEIGHT)

    def forward(self, z, y):
        return functional.cross_entropy(z * self.scale, y, reduction="none")


def closure(z, y):
    return (WEIGHT[y] * functional.cross_entropy(z + WEIGHT, y, reduction="none")).mean()


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(WEIGHT), Scaled(), closure])
def test_a_losss_own_tensors_follow_the_outputs(kit, loss):
    engine = Engine(Objective(loss=loss), kit.make_instance(dtype="float32"), "cpu:0", reference=True)
    z, y = torch.zeros(4, 3, device="meta"), torch.zeros(4, dtype=torch.int64, device="meta")
    assert engine.backends["reference"].criterion(z, y).is_meta
    assert WEIGHT.is_cpu


def test_a_recurrent_module_avoids_cudnn_only_for_gradients_in_evaluation_mode(kit):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(5, 3, batch_first=True)

        def forward(self, x):
            seen.add((self.training, torch.is_grad_enabled(), torch.backends.cudnn.enabled))
            return self.lstm(x)[0][:, -1]

    seen, instance = set(), kit.make_instance((2, 5), dtype="float32")
    engine = Engine(Objective(model=Recurrent), instance, "cpu:0")
    start, _ = engine.initial(0)
    seen.clear()
    engine.run([Task(instance, 0, 0, 0, Descend(start, 1, 0.1))])
    engine.evaluate([(instance, start, None)], ["grad_norm"])
    assert seen == {(True, True, True), (False, False, True), (False, True, False)}


@pytest.mark.parametrize(("model", "shape"), [("logistic", (60,)), ("lenet5", (1, 12, 12))])
def test_many_seeds_train_as_one_block_and_come_back_as_numpy_arrays(kit, model, shape):
    instance = kit.make_instance(shape, 10, sizes=[30] * 3, dtype="float32")
    engine = Engine(Objective(model=model), instance, "cpu:0")
    (backend,), work = engine.backends.values(), Descend(engine.initial(0)[0], 2, 0.1, 8)
    tasks = [Task(instance, seed, client, 0, work) for seed in range(3) for client in range(3)]
    assert len(backend.plan(tasks)) == 1
    assert {type(result.x) for result in engine.run(tasks)} == {np.ndarray}


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_wrong_gradients_on_the_device_are_refused(kit, monkeypatch, factor):
    instance = kit.make_instance(dtype="float32")
    engine = Engine(Objective(), instance, "cpu:0")
    backend = engine.backends["fused"]

    def faulty(at, batch, *rest, right=backend.gradient):
        return right(at, batch._replace(weights=factor * batch.weights), *rest)

    monkeypatch.setattr(backend, "gradient", faulty)
    with pytest.raises(DeviceError, match="client 0's first step"):
        engine.run([Task(instance, 0, 0, 0, Descend(engine.initial(0)[0], 5, 0.1, 4))])
