"""The clients of test and validation rows."""

import numpy as np
import pytest

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3000, 2)), RNG.integers(5, size=3000)


def counts(instance, name, classes):
    table = np.zeros((len(instance.samples), classes.max() + 1))
    np.add.at(table, (instance.owners(name), classes[getattr(instance, name).rows]), 1)
    return table


@pytest.mark.parametrize("partition", [{"kind": "dirichlet", "alpha": 0.2}, {"kind": "classes", "per_client": 2}])
def test_a_client_is_tested_on_its_own_share_of_each_class(load, partition):
    instance = load((X, Y), 12, partition=partition, test_fraction=0.2, validation_fraction=0.1)
    train = counts(instance, "train", Y)
    for name in ("test", "validation"):
        held = counts(instance, name, Y)
        assert abs(held - train / train.sum(0) * held.sum(0)).max() < 1
        assert not held[train == 0].any()


def test_iid_rows_do_not_echo_the_chance_classes_of_small_clients(load):
    instance = load((X, Y), 1500, partition="iid", test_fraction=0.5)
    assert sorted(instance.owners("test")) == list(range(1500))
    assert (Y[instance.train.rows][instance.owners("test")] == Y[instance.test.rows]).mean() < 0.25


def test_contiguous_rows_stay_where_they_lay(load):
    instance = load((X, Y), 7, partition="contiguous", test_fraction=0.2)
    order = np.argsort(np.concatenate([instance.train.rows, instance.test.rows]))
    assert (np.diff(np.concatenate([instance.owners("train"), instance.owners("test")])[order]) >= 0).all()
    own_file = load({"train": (X, Y), "test": (X[:6], Y[:6])}, 3, partition="contiguous")
    assert own_file.owners("test").tolist() == [0, 0, 1, 1, 2, 2]


def test_named_rows_keep_their_owner(load, npz):
    data = npz(x=X[:4], y=[0, 1, 0, 1], client=list("bbaa"), x_test=X[:3], y_test=[0, 1, 1], client_test=list("bza"))
    assert load(data, test_clients="all").owners("test").tolist() == [1, -1, 0]


def test_unnamed_rows_follow_named_clients_and_a_new_class_goes_by_size(load, npz):
    data = npz(x=X[:4], y=[0, 0, 0, 1], client=list("bbba"), x_test=X[:6], y_test=[0, 1, 2, 2, 2, 2])
    owners = load(data).owners("test").tolist()
    assert (owners[:2], sorted(owners[2:])) == ([1, 0], [0, 1, 1, 1])


def test_dirichlet_skews_the_tenths_of_a_regression_target(load):
    options = {"partition": {"kind": "dirichlet", "alpha": 1e-9}, "model": "linear", "test_fraction": 0.2}
    instance = load((X, X[:, 0]), 2, **options)
    y = instance.train.y[:, 0]
    tenths = np.digitize(y, np.percentile(y[instance.train.rows], range(10, 100, 10)))
    train, test = (counts(instance, name, tenths) > 0 for name in ("train", "test"))
    assert (train.sum(0) == 1).all()
    assert (train == test).all()
