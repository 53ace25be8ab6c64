"""Vectors that stay on a device, and recorded steps. Without a GPU, a stand-in keeps the rules of CUDA graphs."""

import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedsim_des.core.work import SGD, Adam, Descend
from fedsim_des.engine import graphs
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.resident import Resident
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

DEVICES = ["cpu:0", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
ON_DEVICE = [
    "a + b", "2 - a", "a * host", "host / b", "3 / a", "-abs(a)", "a**2 + abs(b) ** 0.5", "np.sign(a) * np.square(b)",
    "np.float64(0.1) * a", "a + host.astype(float)", "a.astype(float) / 3", "np.isfinite(a / 0)", "a.copy()",
]  # fmt: skip
ON_HOST = ["a @ b", "np.linalg.norm(a)", "a[[3, 1]]", "np.maximum(a, b)", "a.min()", "np.mean([a, b], 0)", "a > 0"]


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("expression", ON_DEVICE + ON_HOST)
def test_a_resident_vector_computes_as_numpy_does(device, expression):
    a, b, host = np.random.default_rng(0).normal(size=(3, 9)).astype("float32")
    moved = {name: Resident(vector, "float32", device) for name, vector in {"a": a, "b": b}.items()}
    found = eval(expression, {"np": np, "host": host} | moved)
    assert (type(found) is Resident) == (expression in ON_DEVICE)
    np.testing.assert_allclose(np.asarray(found), eval(expression), rtol=1e-6, strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_to_a_resident_vector_lands_or_fails(device):
    vector = alias = Resident(np.ones(2, "float32"), "float32", device)
    host, copy = np.ones(2), vector.copy()
    vector += np.array([1.0, 2.0])
    host -= vector
    np.minimum(vector, 2.5, out=vector)
    assert (alias.tolist(), alias.dtype, host.tolist(), copy.tolist()) == ([2, 2.5], np.float32, [-1, -2], [1, 1])
    assert pickle.loads(pickle.dumps(vector)).tolist() == [2, 2.5]
    with pytest.raises(ValueError, match="read-only"):
        vector[:1] += 1


class RecordedGraph(TorchDispatchMode):
    """As on a GPU, a recording has no effect and cannot talk to the host, and a replay uses the same memory."""

    FORBIDDEN = ("_local_scalar_dense", "lift_fresh", "nonzero", "equal", "is_nonzero")

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def capture_begin(self, **_):
        self.__enter__()

    def __torch_dispatch__(self, call, types, arguments=(), options=None):
        assert call.overloadpacket.__name__ not in self.FORBIDDEN
        if call._schema.is_mutable:
            written = options.get("out", arguments[0])
            self.undo.append((written, written.clone()))
        result = call(*arguments, **options)
        if not call.is_view:
            self.calls.append((call, arguments, options, result))
        return result

    @torch.no_grad()
    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)

    @torch.no_grad()
    def replay(self):
        for call, arguments, options, result in self.calls:
            for place, new in zip(tree_leaves(result), tree_leaves(call(*arguments, **options)), strict=True):
                if place is not None:
                    place.data.copy_(new)

    def pool(self):
        return None


@pytest.fixture(params=DEVICES)
def recording(request, monkeypatch):
    """A device, and its recorder."""
    if request.param == "cuda":
        recorder = graphs.Recorder(torch.device("cuda"))
    else:
        stream = SimpleNamespace(wait_stream=lambda _: None)
        fakes = {"Stream": lambda _: stream, "current_stream": lambda _: stream, "stream": nullcontext}
        for name, fake in (fakes | {"CUDAGraph": RecordedGraph}).items():
            monkeypatch.setattr(torch.cuda, name, fake)
        recorder = graphs.Recorder("cpu")
    monkeypatch.setattr(graphs, "recorder", lambda _: recorder)
    return request.param, recorder


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"l2": 0.01}, {}),
        ({"model": "binary_logistic", "penalty": "nonconvex"}, {"outputs": 2}),
        ({"model": "linear"}, {"task": "regression"}),
        ({"model": {"kind": "mlp", "hidden": [6]}}, {}),
        ({"model": "lenet5"}, {"shape": (1, 12, 12)}),
        ({"penalty": "log_sum"}, {"task": "quadratic", "shape": (2, 4)}),
    ],
)
def test_recorded_steps_match_a_plain_loop(kit, recording, options, data):
    (device, recorder), objective = recording, Objective(dtype="float64", **options)
    instance = kit.make_instance(**data, sizes=(11, 7, 0))
    engine, rng = Engine(objective, instance, device), np.random.default_rng(0)
    start, shift = rng.normal(size=(2, engine.path.size)) * 0.1
    for recorded, work in [
        (True, {"batch_size": 4, "epochs": True, "shift": shift, "statistics": frozenset({"loss"})}),
        (True, {"prox": 0.3, "statistics": frozenset({"squared_loss", "grad_norm"})}),
        (True, {"batch_size": 4, "optimizer": SGD(momentum=0.9, clip=0.5)}),
        (False, {"batch_size": 4, "optimizer": Adam(eps=1e-3)}),
        (False, {"best": True}),
    ]:
        before, lengths = recorder.graph, (19, 9, 10)
        tasks = [Task(instance, 0, c, 0, Descend(start, n, 0.02 + n / 999, **work)) for c, n in enumerate(lengths)]
        for task, found in zip(tasks, engine.run(tasks), strict=True):
            kit.assert_same(found, kit.plain_result(objective, task))
        assert (recorder.graph is not before) == recorded


@pytest.mark.parametrize(("model", "shape"), [("logistic", (60,)), ("lenet5", (1, 28, 28))])
def test_fifty_seeds_train_as_one_block_that_never_waits_for_the_host(kit, monkeypatch, model, shape):
    """A `meta` tensor has no values, so reading one on the host raises."""
    monkeypatch.setattr("fedsim_des.engine.arrays.check_device", lambda _: None)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    instance = kit.make_instance(shape, 10, sizes=[30] * 10, dtype="float32")
    engine = Engine(Objective(model=model), instance, "meta", resident=True)
    blocks, bind = [], engine.path.bind
    monkeypatch.setattr(engine.path, "bind", lambda flat: blocks.append(len(flat)) or bind(flat))
    work = Descend(engine.initial(0)[0], 2, 0.1, 24)
    results = engine.run([Task(instance, seed, client, 0, work) for seed in range(50) for client in range(10)])
    assert blocks == [500]
    assert {result.x.tensor.device.type for result in results} == {"meta"}
