import subprocess
import sys
import weakref

import cloudpickle
import numpy as np
import pytest
from pydantic import ValidationError

from fedsim_des.core.errors import InputWarning
from fedsim_des.core.options import plain
from fedsim_des.problems.describe import describe
from fedsim_des.problems.problem import Problem
from fedsim_des.problems.sources.base import CACHED_SETS


def test_synthetic_follows_its_definition(load):
    instance = load({"kind": "synthetic", "samples": 20509, "beta": 3}, 100)
    assert (instance.samples.sum(), len(instance.test.rows)) == (20509, 5127)
    assert (instance.input_shape, instance.outputs) == ((60,), 10)
    inputs = [instance.train.x[instance.rows_of(client)] for client in range(100)]
    variance = sum(x.var(axis=0) * len(x) for x in inputs) / (20509 - 100)
    assert variance == pytest.approx(np.arange(1, 61) ** -1.2, rel=0.05)
    means = np.array([x.mean(axis=0) for x in inputs])
    assert means.mean(axis=1).std() == pytest.approx(3, rel=0.2)
    assert means.std(axis=1).mean() == pytest.approx(1, rel=0.05)


def test_synthetic_labels_are_linear_and_shared_with_the_test_rows(load):
    from sklearn.linear_model import LogisticRegression

    instance = load({"kind": "synthetic", "samples": 4000, "features": 2, "beta": 0}, 1)
    assert np.bincount(instance.test.y).max() < 900
    fit = LogisticRegression(C=1e4, max_iter=2000).fit(instance.train.x, instance.train.y)
    assert fit.score(instance.test.x, instance.test.y) > 0.98


def test_synthetic_training_rows_depend_on_the_seed_alone(load):
    data = {"kind": "synthetic", "samples": 500}
    first, held = load(data, 7), load(data, 7, test_fraction=0, validation_fraction=0.5, dtype="float64")
    assert np.array_equal(first.train.x, held.train.x)
    assert np.array_equal(first.train.y, held.train.y)
    assert (held.train.x.dtype, held.test, len(held.validation.rows)) == (np.float64, None, 500)
    assert not np.array_equal(first.train.x, load(data, 7, seed=1).train.x)


def test_quadratic_has_similar_curvatures(load):
    instance = load({"kind": "quadratic", "flat": 0.02}, 100, dtype="float64")
    assert (instance.task, instance.train.x.shape, instance.test) == ("quadratic", (500, 2, 1000), None)
    a, b = instance.train.x.transpose(1, 0, 2)
    flat = a.max(axis=0) < 1e-3
    assert flat.sum() == 20
    assert 1 <= a[:, ~flat].min() < a.max() == 100
    assert (b.min(), b.mean(), b.max()) == pytest.approx((0, 5, 10), abs=0.02)
    unclipped = (a.min(axis=0) > 1) & (a.max(axis=0) < 100)
    assert a[:, unclipped].std(axis=0).mean() == pytest.approx(18 / 12**0.5, rel=0.01)


def test_digits_are_those_of_scikit_learn(load):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    instance = load("digits", 10)
    assert np.array_equal(instance.train.x, x / 16)
    assert np.array_equal(instance.train.y, y)
    assert len(instance.test.rows) == 359
    assert load("digits", 10, model="cnn").input_shape == (1, 8, 8)


def test_splits_are_disjoint_stratified_and_share_their_arrays(load):
    options = {"test_fraction": 0.1, "validation_fraction": 0.2}
    one, other = (load("digits", 10, seed, **options) for seed in (0, 1))
    assert sorted([*one.train.rows, *one.test.rows, *one.validation.rows]) == list(range(1797))
    assert np.bincount(one.test.y[one.test.rows]) == pytest.approx(np.bincount(one.train.y) * 0.1, abs=1.1)
    assert set(one.test.rows) != set(other.test.rows)
    assert one.train.x is other.train.x is other.test.x
    assert one.nbytes == 1797 * (64 * 4 + 8 + 8) + 11 * 8 + 10 * 8
    with pytest.raises(ValidationError, match="no rows to train on"):
        Problem(data="digits", validation_fraction=0.8)


def test_holding_out_empties_no_client(load, npz):
    client = [*range(10), *[10] * 30]
    instance = load(npz(x=np.zeros(40), y=np.arange(40) % 2, client=client), test_fraction=0.5)
    assert instance.samples.tolist() == [1] * 10 + [10]


def test_subset_of_rows_and_classes(load, refused):
    one, other = (load({"kind": "digits", "classes": "7..9", "samples": 99}, 3, seed) for seed in (0, 1))
    assert one.train.x is other.train.x
    assert set(one.train.rows) != set(other.train.rows)
    assert not set(one.train.rows) & set(one.test.rows)
    assert (one.class_names, one.samples.sum(), len(one.train.x)) == ([7, 8, 9], 99, 179 + 174 + 180)
    assert refused("only 1,438 rows", {"kind": "digits", "samples": 1500}).key == ("problem", "data", "samples")
    assert refused("unknown class '10'", {"kind": "digits", "classes": [1, 10]}).key == ("problem", "data", "classes")


def test_standardizing_uses_training_rows_only(load, npz):
    x = np.column_stack([np.random.default_rng(0).lognormal(5, 2, 50), np.full(50, 0.1)])
    instance = load(npz(x=x, y=np.arange(50) % 2) | {"standardize": True}, test_fraction=0.3, dtype="float64")
    seen, unseen = x[instance.train.rows, 0], x[instance.test.rows, 0]
    assert instance.test.x[instance.test.rows, 0] == pytest.approx((unseen - seen.mean()) / seen.std())
    assert instance.train.x[:, 1] == pytest.approx(0)


def test_own_test_split_wins_and_follows_test_clients(load, npz):
    data = npz(x=[0.0, 1], y=[0, 1], client=[5, 6], x_test=[2.0, 3, 4], y_test=[0, 1, 2], client_test=[6, 7, 5])
    assert load(data).test.rows.tolist() == [0, 2]
    with pytest.warns(InputWarning, match="its own test split"):
        instance = load(data, test_clients="all", test_fraction=0.5)
    assert (instance.test.rows.tolist(), len(instance.train.rows), instance.outputs) == ([0, 1, 2], 2, 3)


@pytest.mark.parametrize(
    ("y", "model", "task", "expected"),
    [
        ([3, 7, 3], "mlp", None, [0, 1, 0]),
        ([3, 7, 3], "linear", None, [[3.0], [7.0], [3.0]]),
        ([3, 7, 3], "mlp", "regression", [[3.0], [7.0], [3.0]]),
        ([3.0, 7.0, 3.0], "mlp", None, [[3.0], [7.0], [3.0]]),
        ([[1.0], [-1.0], [1.0]], "binary_logistic", None, [1, 0, 1]),
        ([b"b", b"a", b"b"], "mlp", None, [1, 0, 1]),
        ([True, False, True], "logistic", None, [1, 0, 1]),
    ],
)
def test_task_and_labels(load, npz, y, model, task, expected):
    instance = load(npz(x=np.eye(3, dtype=int), y=y) | {"task": task}, model=model)
    assert instance.train.y.tolist() == expected
    assert instance.task == ("regression" if isinstance(expected[0], list) else "classification")
    assert instance.train.x.dtype == np.float32


def test_labels_that_could_be_either_are_refused(refused, npz):
    refused("task: regression", npz(x=np.zeros(300), y=np.arange(300) * 1000), model="mlp")
    refused("one label is 0.5", npz(x=np.zeros(2), y=[0.5, 1]))
    refused("these are text", npz(x=np.zeros(2), y=["a", "b"]), model="linear")


def test_an_edited_file_is_read_again_and_the_cache_is_bounded(load, npz):
    kept = []
    for size in range(2, 12):
        data = npz(x=np.zeros(size), y=np.arange(size) % 2)
        assert load(data).train.x is load(data, seed=1).train.x
        assert load(data).samples.tolist() == [size]
        kept.append(weakref.ref(load(data).train.x))
    assert sum(array() is not None for array in kept) == CACHED_SETS


def test_preloaded_needs_no_file(npz):
    data = npz(x=np.arange(6.0), y=[0, 1] * 3)
    problem = Problem(data=data | {"samples": 4})
    assert problem.data.files() == [data["path"]]
    sent = cloudpickle.dumps(problem.model_copy(update={"data": problem.data.preloaded()}))
    data["path"].unlink()
    received = cloudpickle.loads(sent)
    instance = received.instance(2, 0)
    assert (instance.train.x.ravel().tolist(), instance.samples.tolist()) == ([0, 1, 2, 3, 4, 5], [2, 2])
    assert (received.data.files(), plain(received)) == ([], plain(problem))


def test_what_cannot_fit_names_the_setting(refused):
    refused("'samples'", {"kind": "synthetic", "samples": 10**9}, 10)
    refused("'dimension'", {"kind": "quadratic", "dimension": 10**9}, 10_000)
    refused("'clients'", "digits", 10**12)


def test_describe_by_hand(load, npz):
    instance = load(npz(x=np.zeros((4, 3)), y=["cat", "cat", "cat", "dog"], client=[0, 0, 1, 1]))
    assert describe(instance)[1:4] == [
        "task: classification from 3 features to 2 classes (cat, dog)",
        "clients: 2; rows each: min 2, median 2, max 2",
        "classes each: min 1, median 1.5, max 2",
    ]
    assert describe(instance)[4].startswith("label skew: 0.25")


def test_options_survive_plain():
    problem = Problem(data={"kind": "digits", "classes": "1..3"}, partition={"kind": "classes", "per_client": 2})
    assert Problem.model_validate(plain(problem)) == problem


def test_packaged_data_needs_no_slow_import():
    code = (
        "import sys; from fedsim_des.problems.problem import Problem\n"
        "for data in ('digits', 'synthetic', 'quadratic'): Problem(data=data).instance(5, 0)\n"
        "print(*{'torch', 'sklearn', 'scipy', 'pandas', 'pooch'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
