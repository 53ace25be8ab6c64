"""The compiled loop in float32, against a plain PyTorch loop in float64."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from fedsim_des.core.work import Descend
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

LOSSES = frozenset({"loss", "squared_loss"})
ALL = LOSSES | {"grad_norm"}


def without_biases(shape, outputs):
    return nn.Sequential(nn.Linear(*shape, 16, bias=False), nn.ReLU(), nn.Linear(16, outputs, bias=False))


def mlp(*hidden):
    return {"kind": "mlp", "hidden": hidden}


# Sizes on both sides of the edges of a register, a strip and a tile.
MODELS = [
    ("logistic", {"shape": (2, 9), "outputs": 7}),
    ("logistic", {"shape": (63,), "outputs": 4}),
    ({"kind": "logistic", "bias": False}, {"shape": (1,), "outputs": 2}),
    ("binary_logistic", {"shape": (16,), "outputs": 2}),
    ("linear", {"shape": (85,), "outputs": 3, "task": "regression"}),
    (mlp(64, 3, 17), {"shape": (15,), "outputs": 18}),
    (mlp(70), {"shape": (64,), "outputs": 1, "task": "regression"}),
    (without_biases, {"shape": (130,), "outputs": 5}),
]


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize(("model", "data"), MODELS)
def test_descents_match_a_plain_loop(kit, monkeypatch, model, data, dual):
    monkeypatch.setattr(
        "fedsim_des.engine.accelerators.compiled.dual.Dual.pays", lambda _, rows, read: dual and rows > 0
    )
    exact, single = (Objective(model=model, l2=0.01, dtype=dtype) for dtype in ("float64", "float32"))
    instances = [kit.make_instance(**data, sizes=(30, 7, 1, 0, 65), dtype=dtype) for dtype in ("float64", "float32")]
    instances[1].train.x.flags.writeable = False
    engine = Engine(single, instances[1])
    start, shift, anchor = np.random.default_rng(3).normal(size=(3, engine.size)) * 0.1
    works = [
        Descend(start, 4, 0.05, 8),
        Descend(start, 0, 0.05, 8, statistics=ALL),
        Descend(start, 3, 0.02, 17, shift=shift, statistics=LOSSES),
        Descend(start, 2, 0.02, prox=0.5, statistics=ALL),
        Descend(start, 9, 0.02, 5, epochs=True, prox=0.3, anchor=anchor, statistics=LOSSES),
        Descend(start, 3, 0.02, 8, prox=0.3, shift=shift, recentre=anchor, damping=0.7, statistics=ALL),
    ]
    tasks = [Task(instances[1], 0, client, number, work) for client in range(5) for number, work in enumerate(works)]
    assert all(map(engine.backends["compiled"].takes, tasks))
    for task, found in zip(tasks, engine.run(tasks), strict=True):
        kit.assert_same(found, kit.plain_result(exact, replace(task, instance=instances[0])), tolerance=5e-6)
    assert ("dual" in engine.used) == dual


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is the run that it starts")
def test_the_narrowest_registers_give_the_same(tmp_path):
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("model", "outputs"), [("logistic", 7), ("binary_logistic", 2)])
def test_saturated_outputs_keep_their_loss(kit, model, outputs):
    instances = [kit.make_instance((18,), outputs, dtype=dtype) for dtype in ("float64", "float32")]
    engine = Engine(Objective(model=model), instances[1])
    work = Descend(np.random.default_rng(0).normal(size=engine.size) * 40, 3, 0.1, 8, statistics=ALL)
    expected = kit.plain_result(Objective(model=model, dtype="float64"), Task(instances[0], 0, 0, 0, work))
    assert expected.loss > 30
    kit.assert_same(engine.run([Task(instances[1], 0, 0, 0, work)])[0], expected, tolerance=5e-6)


@pytest.mark.parametrize(("model", "shape"), [("logistic", (5,)), ("logistic", (900,)), ("mlp", (5,))])
def test_divergence_shows_and_a_wrong_length_is_refused(kit, model, shape):
    instance = kit.make_instance(shape, dtype="float32")
    engine = Engine(Objective(model=model, l2=1), instance)
    start, _ = engine.initial(0)
    assert not np.isfinite(engine.run([Task(instance, 0, 0, 0, Descend(start, 50, 1e6, 8))])[0].x).all()
    for work in (Descend(start, 1, 0.1, shift=np.zeros(999)), Descend(start[1:], 1, 0.1)):
        with pytest.raises(ValueError, match="shape"):
            engine.run([Task(instance, 0, 0, 0, work)])


def test_data_in_column_order_gives_the_same(kit):
    instance = kit.make_instance((20,), dtype="float32")
    by_column = replace(instance, train=replace(instance.train, x=np.asfortranarray(instance.train.x)))
    engine, work = Engine(Objective(), instance), Descend(np.zeros(63), 3, np.array(0.1), 8)
    kit.assert_same(*engine.run([Task(each, 0, 0, 0, work) for each in (instance, by_column)]), tolerance=1e-6)


def test_random_shapes_match_the_reference_and_write_only_their_own_memory(kit, monkeypatch):
    from fedsim_des.engine.accelerators.compiled.kernel import Offsets

    def fenced(layout, workspace=Offsets.workspace):
        layers, places, memory, numbers = workspace(layout)
        fences.append(np.pad(memory, 67, constant_values=np.nan))
        return layers, places, fences[-1][67:-67], numbers

    rng, fences = np.random.default_rng(0), []
    monkeypatch.setattr(Offsets, "workspace", fenced)
    monkeypatch.setattr("fedsim_des.engine.accelerators.compiled.dual.Dual.pays", lambda _, rows, read: rows % 2)
    for _ in range(40):
        inputs, outputs, rows, batch, *hidden = rng.integers(2, 70, rng.integers(4, 7)).tolist()
        instance = kit.make_instance((inputs,), outputs, sizes=[rows], dtype="float32")
        engine = Engine(Objective(model=mlp(*hidden) if hidden else "logistic"), instance)
        work = Descend(engine.initial(0)[0], 4, 0.05, batch, epochs=True, prox=0.1, statistics=LOSSES)
        tasks = [Task(instance, 0, 0, 0, work)]
        kit.assert_same(
            engine.run(tasks)[0], Engine(engine.objective, instance, reference=True).run(tasks)[0], tolerance=1e-5
        )
        assert np.isnan(fences[-1]).sum() == 2 * 67


def test_compiled_code_is_renewed_when_a_module_that_it_inlines_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "outer.py").write_text(
        "import inner\nfrom fedsim_des.engine.accelerators.compiled.caching import cached_jit\n"
        "def f(): return inner.VALUE\nf = cached_jit(f, [inner])"
    )
    found = []
    for value in (1, 1, 2):
        (tmp_path / "inner.py").write_text(f"VALUE = {value}")
        function = importlib.import_module("outer").f
        found.append((function(), len(function.stats.cache_hits)))
        del sys.modules["outer"], sys.modules["inner"]
    assert found == [(1, 0), (1, 1), (2, 0)]
