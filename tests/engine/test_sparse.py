"""Sparse data, against the reference on dense copies."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.datasets import dump_svmlight_file

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import SGD, Descend, Gradient, Loss
from fedsim_des.engine.accelerators.fused.sparse import LazyDescent
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems import sparse
from fedsim_des.problems.problem import Problem

RNG = np.random.default_rng(0)
X = sp.random_array((90, 150), density=0.02, format="csr", rng=RNG)
X = sp.hstack([X, np.eye(90, 1)], "csr")  # LIBSVM finds the width from the last column that is used.
Y = RNG.integers(3, size=90)


@pytest.fixture(autouse=True)
def small_data_stays_sparse(monkeypatch):
    monkeypatch.setattr(sparse, "LEAST_VALUES", 0)
    monkeypatch.setattr(sparse, "LEAST_FEATURES", 0)


def works(start, other):
    statistics = frozenset({"loss", "squared_loss"})
    return [
        Descend(start, 70, 0.2, 4, statistics=statistics),
        Descend(start, 9, 0.3, 7, epochs=True, prox=0.5, anchor=other, shift=other / 9),
        Descend(start, 5, 0.1, recentre=other),
        Descend(start, 3, 1.0, 2, prox=0.9),  # With l2, a step keeps nothing.
        Descend(start, 5, 0.1, 4, optimizer=SGD(momentum=0.5), statistics=frozenset({"grad_norm"})),
        Gradient((start, other), 5),
        Gradient((start,)),
        Loss(start),
    ]


def numbers(problem, piece=None, **options):
    problem.check(instance := problem.instance(3, 0))
    engine = Engine(problem, instance, **options)
    for backend in engine.backends.values() if piece else ():
        backend.piece = piece
    start, other = np.random.default_rng(1).normal(0, 0.2, (2, engine.size)).astype(problem.dtype)
    results = engine.run([Task(instance, 0, client, 0, work) for work in works(start, other) for client in range(3)])
    parts = [part for r in results for part in (r.x, *r.gradients, r.loss, r.squared_loss, r.grad_norm)]
    scores = engine.evaluate([(instance, start, None), (instance, other, None)], problem.metric_names(instance, True))
    return np.hstack([*(part for part in parts if part is not None), *(list(own.values()) for own in scores)]), engine


def gelu(input_shape, outputs):
    return torch.nn.Sequential(torch.nn.Linear(input_shape[0], 4), torch.nn.GELU(), torch.nn.Linear(4, outputs))


@pytest.mark.parametrize(
    ("y", "options", "engine"),
    [
        (Y, {"l2": 0.1}, {}),
        (Y, {"dtype": "float32"}, {}),
        (Y, {"l2": 0.1}, {"piece": 8}),
        (Y, {"l2": 0.1, "model": {"kind": "mlp", "hidden": 5}}, {}),
        (Y, {"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1), "penalty": "nonconvex"}, {}),
        (Y > 0, {"model": {"kind": "binary_logistic", "bias": False}}, {}),
        (Y[:, None] > [0, 1], {"l2": 0.1}, {}),
        (Y / 2, {"model": "linear", "l2": 0.1}, {}),
        (Y, {"model": gelu}, {}),
        (Y, {}, {"reference": True, "piece": 8}),
        (Y, {}, {"device": "cpu:0"}),
    ],
)
def test_all_work_matches_the_reference_on_a_dense_copy(y, options, engine):
    options = {"dtype": "float64", "test_fraction": 0.2, "partition": "dirichlet", **options}
    found, used = numbers(Problem(data=(X, y), **options), **engine)
    expected, _ = numbers(Problem(data=(X.toarray(), y), **options), reference=True)
    np.testing.assert_allclose(found, expected, atol=1e-5 if options["dtype"] == "float32" else 1e-9)
    assert type(used.instance.train.x) is sparse.SparseRows
    assert ("sparse" in used.used) == (options.get("model") is not gelu and engine.keys() <= {"piece"})


def test_every_source_stays_sparse(tmp_path):
    dump_svmlight_file(X.toarray(), Y, str(tmp_path / "x.txt"), zero_based=False)
    np.save(tmp_path / "y.npy", Y)
    parts = {name: getattr(X, name) for name in ("data", "indices", "indptr", "shape")} | {"y": Y}
    np.savez(tmp_path / "all.npz", **parts, **{f"{name}_test": part for name, part in parts.items()})
    sources = [
        {"kind": "libsvm", "path": tmp_path / "x.txt"},
        {"kind": "npz", "path": tmp_path / "all.npz"},
        lambda: [(sp.coo_matrix(X[:40]), Y[:40]), (X[40:].toarray(), Y[40:])],
        {"train": (X, Y), "test": (X.toarray(), Y)},
    ]
    for form in ("csr", "csc", "coo"):
        sp.save_npz(tmp_path / f"{form}.npz", X.asformat(form))
        sources.append({"kind": "npz", "path": tmp_path / f"{form}.npz", "labels": tmp_path / "y.npy"})
    for source in sources:
        instance = Problem(data=source).instance(2, 0)
        for split in filter(None, (instance.train, instance.test)):
            np.testing.assert_allclose(split.x.matrix.toarray(), X.toarray(), 1e-6)
            assert (split.y == Y).all()
    np.savez(tmp_path / "all.npz", **parts | {"indices": X.indices + 9})
    for source, cause in [(sources[1], "indices must be"), (sources[-1] | {"labels": None}, "in 'labels'")]:
        with pytest.raises(InputError, match=cause):
            Problem(data=source).instance(2, 0)


def test_memory_and_steps_follow_the_non_zeros(monkeypatch):
    x, y = sp.random_array((200_000, 10**6), density=1e-6, format="csr", rng=RNG), np.arange(200_000) % 2
    with pytest.raises(InputError, match="stay sparse without 'standardize'"):
        Problem(data={"kind": lambda: (x, y), "standardize": True}).instance(2, 0)
    problem, read, catch_up = Problem(data=(x, y), l2=0.1), [], LazyDescent._catch_up
    monkeypatch.setattr(LazyDescent, "_catch_up", lambda own, at: (read.append(own.done[at].size), catch_up(own, at)))
    tracemalloc.start()
    engine = Engine(problem, instance := problem.instance(2, 0))
    (result,) = engine.run([Task(instance, 0, 0, 0, Descend(engine.initial(0)[0], 50, 0.1, 8))])
    engine.evaluate([(instance, result.x, None)], ["train_loss"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27
    assert sum(read[:-1]) < 50 * 8 * 2


@pytest.mark.parametrize("l2", [0, 0.01])
def test_a_patch_is_short_and_gives_the_same_model_to_the_bit(l2):
    problem = Problem(data={"x": X, "y": Y}, l2=l2)
    problem.check(instance := problem.instance(3, 0))
    engine = Engine(problem, instance)
    work = Descend(RNG.normal(size=engine.size).astype("f4"), 3, 0.2, 2)
    whole, patched = engine.run([Task(instance, 0, 1, 0, work, takes_patch=takes) for takes in (False, True)])
    assert patched.x is None
    assert len(patched.patch.values) < engine.size / 5
    np.testing.assert_array_equal(patched.patch.applied(work.start), whole.x, strict=True)
