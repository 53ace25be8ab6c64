import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsim_des.core.errors import InputWarning
from fedsim_des.problems.dataset import Dataset, Samples
from fedsim_des.problems.describe import describe
from fedsim_des.problems.partitions import Classes, Contiguous, Dirichlet, Iid, Partition


def deal(partition, labels, clients, seed=0):
    data = Dataset(Samples(None, np.asarray(labels)), "classification", max(labels) + 1)
    return partition.owners(data, np.arange(len(labels)), clients, np.random.default_rng(seed))


partitions = st.one_of(
    st.sampled_from([Iid(), Contiguous()]),
    st.floats(5e-324, 1e308).map(lambda alpha: Dirichlet(alpha=alpha)),
    st.builds(
        lambda low, extra, exponent: Classes(per_client=(low, low + extra), exponent=exponent),
        st.integers(1, 40),
        st.integers(0, 40),
        st.floats(0, 10),
    ),
)


@pytest.mark.filterwarnings("ignore::fedsim_des.core.errors.InputWarning", "error::RuntimeWarning")
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(partitions, st.lists(st.integers(0, 30), min_size=1, max_size=200), st.integers(1, 300))
def test_every_row_gets_one_client(partition, labels, clients):
    owners = deal(partition, labels, clients)
    assert owners.shape == (len(labels),)
    assert 0 <= owners.min() <= owners.max() < clients


@pytest.mark.parametrize("partition", [Iid(), Contiguous(), Dirichlet(alpha=0.1), Classes()])
def test_a_hundred_thousand_clients(partition):
    sizes = np.bincount(deal(partition, np.arange(400_000) % 62, 100_000), minlength=100_000)
    assert (len(sizes), sizes.sum()) == (100_000, 400_000)


def test_contiguous_is_array_split_and_iid_shuffles_it():
    expected = [client for client, part in enumerate(np.array_split(range(44), 10)) for _ in part]
    assert deal(Contiguous(), [0] * 44, 10).tolist() == expected
    shuffled = deal(Iid(), [0] * 44, 10).tolist()
    assert shuffled != expected
    assert sorted(shuffled) == expected


@pytest.mark.parametrize("alpha", [0.05, 1, 20])
def test_dirichlet_counts_are_beta_binomial(alpha):
    classes, rows, clients = 4000, 12, 3
    labels = np.arange(classes * rows) % classes
    held = np.bincount(labels[deal(Dirichlet(alpha=alpha), labels, clients) == 1], minlength=classes)
    expected = stats.betabinom(rows, alpha, (clients - 1) * alpha).cdf(np.arange(rows + 1))
    assert np.cumsum(np.bincount(held, minlength=rows + 1)) / classes == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_classes_keeps_the_range_and_the_power_law(seed):
    labels = np.arange(15_000) % 10
    owners = deal(Classes(per_client=(2, 6)), labels, 100, seed)
    assert {len(set(labels[owners == client])) for client in range(100)} == {2, 3, 4, 5, 6}
    slope = np.polyfit(np.log(np.arange(1, 101)), np.log(np.sort(np.bincount(owners))[::-1]), 1)[0]
    assert slope == pytest.approx(-1, abs=0.1)


def test_classes_covers_every_class_with_few_clients():
    labels = np.arange(1000) % 10
    owners = deal(Classes(per_client=(1, 2)), labels, 5)
    assert [len(set(labels[owners == client])) for client in range(5)] == [2] * 5
    with pytest.warns(InputWarning, match="cannot hold all 10 classes"):
        assert set(deal(Classes(per_client=1), labels, 3)) == {0, 1, 2}


@pytest.mark.parametrize("weights", ["samples", "equal"])
def test_empty_clients_are_told_and_have_no_share(load, weights):
    with pytest.warns(InputWarning, match="no training rows"):
        instance = load(
            {"kind": "digits", "samples": 200}, 100, partition={"kind": "dirichlet", "alpha": 0.01}, weights=weights
        )
    assert len(set(instance.train.rows)) == instance.samples.sum() == 200
    expected = instance.samples if weights == "samples" else instance.samples > 0
    assert instance.shares == pytest.approx(expected / expected.sum())
    assert f"empty clients: {(instance.samples == 0).sum()}" in describe(instance)


def test_natural_clients_are_in_natural_order(load, npz):
    data = npz(x=np.arange(5.0), y=[0, 1, 0, 1, 0], client=["s10", "s2", "s10", "s1", "s2"])
    instance = load(data)
    assert instance.client_names == ["s1", "s2", "s10"]
    assert [instance.rows_of(client).tolist() for client in range(3)] == [[3], [1, 4], [0, 2]]


def test_another_number_of_clients_needs_a_choice(load, refused, npz):
    client = np.arange(40) % 10
    data = npz(x=client * 1.0, y=client % 2, client=client)
    assert refused("names 10 clients, not 4.*subset: true", data, 4).key == ("clients",)
    refused("names 10 clients, not 11", data, 11, partition={"kind": "natural", "subset": True})
    assert load(data, 8, partition="iid").samples.tolist() == [5] * 8
    some = load(data, 4, partition={"kind": "natural", "subset": True}, test_fraction=0.25)
    assert [set(some.train.x[some.rows_of(i), 0]) for i in range(4)] == [{name} for name in some.client_names]
    assert set(some.test.x[some.test.rows, 0]) == set(some.client_names)


def test_partitions_that_do_not_fit_the_data(refused):
    refused("needs one class a row", "quadratic", 3, partition="dirichlet")
    refused("names no clients", "digits", 3, partition="natural")


def test_own_partition_is_used_and_checked(load, refused):
    class ByParity(Partition):
        def owners(self, data, rows, clients, rng):
            return data.classes[rows] % 2

    instance = load("digits", 2, partition=ByParity())
    assert set(instance.train.y[instance.rows_of(1)]) == {1, 3, 5, 7, 9}
    refused("a client from 0 to 0", "digits", 1, partition=ByParity())
