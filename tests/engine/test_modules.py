"""Users' modules: each takes the expected backend, and matches a plain PyTorch loop on it."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save
from safetensors.torch import load
from torch import nn
from torch.nn import functional

from fedsim_des.core.work import Descend, Gradient, Loss
from fedsim_des.engine.accelerators.fused import blas
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

IMAGES = {"shape": (2, 13, 10)}


class Classic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(2, 3, 3, padding=2), nn.Conv2d(3, 4, (2, 3)), nn.Linear(24, 3)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.max_pool2d(self.second(x), 2).relu()
        return self.last(x.view(x.size(0), -1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.last(self.inner(x).relu() + x)


class Centred(Residual):
    """Its samples depend on each other, so padding would change them."""

    def forward(self, x):
        return super().forward(x - x.mean(0))


class Branching(Residual):
    def forward(self, x):
        return self.last(self.inner(x) * (2 if x.sum() > 1e9 else 1))


class Overwrites(Residual):
    def forward(self, x):
        return super().forward(x.mul_(2))


class DropsInTraining(Residual):
    def forward(self, x):
        return self.last(functional.dropout(self.inner(x), 0.5, self.training))


class Recurrent(nn.Module):
    """The next token at each position, with the output layer tied to the embedding."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(outputs, 4), nn.LSTM(4, 4, batch_first=True)
        self.last = nn.Linear(4, outputs)
        self.last.weight = self.embedding.weight

    def forward(self, x):
        return self.last(self.lstm(self.embedding(x))[0])


def chain(*makers):
    return lambda: nn.Sequential(*(make(*arguments) for make, *arguments in makers))


def frozen():
    return nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.ReLU(), nn.Linear(4, 3))


def repeated():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(5, 3))


def hooked():
    layer = nn.Linear(5, 3)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


def transformer():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Embedding(3, 4), block, nn.Flatten(), nn.Linear(20, 3))


RELU, FLAT = (nn.ReLU,), (nn.Flatten,)
MODULES = {
    "linear": (lambda shape, outputs: nn.Linear(*shape, outputs), {}, "fused"),
    "activations": (
        chain((nn.Linear, 5, 4), (nn.Tanh,), RELU, (nn.Linear, 4, 4, False), (nn.Sigmoid,), (nn.Linear, 4, 3)),
        {},
        "fused",
    ),
    "regression": (chain((nn.Linear, 5, 4), RELU, (nn.Linear, 4, 3)), {"task": "regression"}, "fused"),
    "lenet5": ("lenet5", {"shape": (1, 12, 13)}, "convolutions"),
    "cnn": ({"kind": "cnn", "channels": [16, 3], "hidden": 5}, IMAGES, "convolutions"),
    "functional": (Classic, IMAGES, "convolutions"),
    "unpooled": (
        chain((nn.Conv2d, 2, 2, 4), RELU, (nn.Conv2d, 2, 1, 3, 1, (0, 1), 1, 1, False), FLAT, (nn.Linear, 56, 3)),
        IMAGES,
        "convolutions",
    ),
    "strided": (
        chain((nn.Conv2d, 2, 3, 3, 2), (nn.GELU,), (nn.AvgPool2d, 2), FLAT, (nn.Linear, 18, 3)),
        IMAGES,
        "convolutions",
    ),
    "residual": (Residual, {}, "mapped"),
    "overwrites": (Overwrites, {}, "mapped"),
    "frozen": (frozen, {}, "mapped"),
    "repeated": (repeated, {}, "mapped"),
    "hooked": (hooked, {}, "mapped"),
    "embedding": (chain((nn.Embedding, 3, 4), (nn.LayerNorm, 4), (nn.Linear, 4, 3)), {"task": "sequence"}, "mapped"),
    "centred": (Centred, {}, "shortcuts"),
    "branching": (Branching, {}, "shortcuts"),
    "dropout": (DropsInTraining, {}, "shortcuts"),
    "batchnorm": (chain((nn.Conv2d, 2, 2, 9), (nn.BatchNorm2d, 2), FLAT, (nn.Linear, 20, 3)), IMAGES, "shortcuts"),
    "tied lstm": (Recurrent, {"task": "sequence"}, "shortcuts"),
    "transformer": (transformer, {"task": "tokens"}, "shortcuts"),
}


def compare(kit, engine, instance, tolerance=1e-9):
    objective, (vector, buffers) = engine.objective, engine.initial(3)
    statistics = frozenset({"loss", "grad_norm"})
    works = [
        Descend(vector, 3, 0.1, 4, epochs=True),
        Descend(vector, 2, 0.1, prox=0.1, recentre=vector, statistics=statistics),
        Gradient((vector, vector / 2), 4),
        Loss(vector),
    ]
    tasks = [Task(instance, 3, client, 7, work, buffers) for work in works for client in range(len(instance.shares))]
    results = engine.run(tasks)
    for task, found in zip(tasks, results, strict=True):
        kit.assert_same(found, kit.plain_result(objective, task), tolerance)
    points = [(instance, result.x, result.buffers) for result in results[:2]]
    for point, scores in zip(points, engine.evaluate(points, ["test_loss", "grad_norm"]), strict=True):
        loop = kit.PlainLoop(objective, *point)
        loop.module.eval()
        weights = np.repeat(instance.shares / np.maximum(instance.samples, 1), instance.samples)
        assert scores["test_loss"] == pytest.approx(loop.losses(instance.test.rows).mean().item(), tolerance)
        assert scores["grad_norm"] == pytest.approx(
            np.linalg.norm(loop.gradient(instance.train.rows, weights)[0]), tolerance
        )
    return results[0]


@pytest.mark.parametrize("name", MODULES)
def test_module_matches_a_plain_loop_and_loads_again(kit, name):
    model, data, backend = MODULES[name]
    objective, instance = (
        Objective(model=model, dtype="float64", l2=0.01),
        kit.make_instance(**data, sizes=(9, 6, 0, 3, 1, 4, 5, 4)),
    )
    objective.check(instance)
    engine = Engine(objective, instance)
    kit.assert_first_backend(engine, backend)
    result = compare(kit, engine, instance)
    layout = objective.layout(instance)
    buffers = sum(np.prod(shape, dtype=int) for shape in layout.buffers.values())
    assert (layout.size, buffers) == (result.x.size, 0 if result.buffers is None else result.buffers.size)

    module = objective.module(instance, seed=9).eval()
    module.load_state_dict(load(save(engine.state_dict(result.x, result.buffers))))
    trained = kit.PlainLoop(objective, instance, result.x, result.buffers).module.eval()
    x = torch.tensor(instance.train.x[:4])
    torch.testing.assert_close(module(x.clone()), trained(x))


@pytest.mark.parametrize("name", ["lenet5", "frozen", "dropout", "batchnorm", "tied lstm"])
def test_the_reference_matches_a_plain_loop(kit, name):
    model, data, _ = MODULES[name]
    instance = kit.make_instance(**data, sizes=(9, 1, 0))
    compare(kit, engine := Engine(Objective(model=model, dtype="float64"), instance, reference=True), instance)
    assert engine.used == {"reference"}


@pytest.mark.parametrize("small_kernels", [True, False])
@pytest.mark.parametrize("name", ["lenet5", "functional", "unpooled"])
def test_both_kinds_of_convolution_match_with_ties_in_pooling(kit, monkeypatch, name, small_kernels):
    monkeypatch.setattr(blas, "has_small_kernels", lambda: small_kernels)
    model, data, _ = MODULES[name]
    instance = kit.make_instance(**data, sizes=(9, 6, 0))
    instance.train.x[:, :, :8] = 0  # A blank background, as in MNIST.
    engine = Engine(Objective(model=model, dtype="float64"), instance)
    assert list(engine.backends) == ["small_convolutions" if small_kernels else "grouped_convolutions"]
    compare(kit, engine, instance)


@pytest.mark.parametrize(
    "device",
    ["cpu:0", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
@pytest.mark.parametrize("name", ["functional", "residual", "batchnorm", "tied lstm"])
def test_modules_on_a_torch_device(kit, name, device):
    model, data, _ = MODULES[name]
    instance = kit.make_instance(**data, sizes=(9, 6, 0, 3, 1, 4, 5, 4))
    compare(kit, Engine(Objective(model=model, dtype="float64"), instance, device), instance)


@pytest.mark.parametrize("small_kernels", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 2e-5)])
@pytest.mark.parametrize("model", ["logistic", {"kind": "mlp", "hidden": [131, 7]}])
def test_wide_layers_match_with_few_steps_and_many(kit, monkeypatch, model, dtype, tolerance, small_kernels):
    monkeypatch.setattr(blas, "has_small_kernels", lambda: small_kernels)
    blas._tile.cache_clear()
    instances = [kit.make_instance((700,), 26, sizes=(37, 0, 5, 29), seed=seed, dtype=dtype) for seed in range(2)]
    objective, rng = Objective(model=model, dtype=dtype, l2=0.1), np.random.default_rng(0)
    engine = Engine(objective, instances[0])
    start, shift, anchor = (rng.normal(size=(3, engine.size)) * 0.02).astype(dtype)
    for steps, dual in [(0, False), (12, True)]:
        works = [
            Descend(start, steps + 1, 0.01, 24),
            Descend(start, steps + 1, 0.01, 24, prox=0.2, statistics=frozenset({"loss", "grad_norm"})),
            Descend(start, steps, 0.02, 24, prox=0.5, shift=shift),
            Descend(start, steps + 2, 0.01, 24, epochs=True, prox=0.5, anchor=anchor),
        ]
        tasks = [Task(instances[c % 2], 0, c, 0, work) for c in range(4) for work in works]
        assert dtype == "float64" or engine.backends["dual"].pays(37, 24 * steps) == dual
        for task, found in zip(tasks, engine.run(tasks), strict=True):
            assert found.x.dtype == dtype
            kit.assert_same(found, kit.plain_result(objective, task), tolerance)


def test_a_loss_that_couples_samples_sees_only_its_own_batch(kit):
    def balanced(z, y):
        return functional.cross_entropy(z, y, reduction="none") / (y[:, None] == y).sum(1)

    instance = kit.make_instance(sizes=(9, 6, 3, 1, 4, 5, 4, 7))
    compare(
        kit, Engine(Objective(model={"kind": "mlp", "hidden": 4}, loss=balanced, dtype="float64"), instance), instance
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cnn", "batchnorm"])
def test_read_only_data(kit, name):
    model, data, _ = MODULES[name]
    instance = kit.make_instance(**data, sizes=(200, 1))
    instance.train.x.flags.writeable = instance.train.y.flags.writeable = False
    compare(kit, Engine(Objective(model=model, dtype="float64"), instance), instance)


def test_batchnorm_trains_on_one_row_and_keeps_whole_counters(kit):
    objective = Objective(model=chain((nn.Linear, 5, 3), (nn.BatchNorm1d, 3)), dtype="float64")
    instance = kit.make_instance(sizes=(1, 5))
    engine = Engine(objective, instance)
    vector, buffers = engine.initial(0)
    single, short = engine.run([Task(instance, 0, c, 0, Descend(vector, 4, 0.1, 4, True), buffers) for c in range(2)])
    assert np.isfinite([single.x, short.x]).all()
    assert (single.x != vector).any()
    np.testing.assert_array_equal(single.buffers, buffers)
    assert short.buffers[-1] == 2  # Of the batches of 4, 1, 4 and 1 rows.
    counter = engine.state_dict(vector, 0.1 * single.buffers + 0.9 * short.buffers)["1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter) == (np.int64, (), 2)


def test_a_module_that_computes_in_bfloat16_trains(kit):
    class Mixed(Residual):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return functional.dropout(super().forward(x), 0.1, self.training)

    objective, instance = Objective(model=Mixed), kit.make_instance(dtype="float32")
    engine = Engine(objective, instance)
    task = Task(instance, 0, 0, 0, Gradient((engine.initial(0)[0],)))
    kit.assert_same(engine.run([task])[0], kit.plain_result(objective, task), 1e-2)
