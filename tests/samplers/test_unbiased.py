"""Aggregation weights, averaged over every possible draw."""

from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest

from fedsim_des.algorithms.shared.weights import planned_weights
from fedsim_des.federation.records import Selection
from fedsim_des.samplers.draws import inclusion_probabilities, systematic

SHARES = np.array([0.1, 0.2, 0.3, 0.4])
Q = np.array([0.6, 0.25, 0.1, 0.05])


def mean_weights(draws, rule="unbiased", available=(0, 1, 2, 3)):
    ids = np.array(available)
    fed = SimpleNamespace(
        shares=SHARES, all_available=len(ids) == 4, available=lambda: ids, everyone=lambda: Selection(ids)
    )
    mean = np.zeros(4)
    for chance, selection in draws:
        for client, weight in planned_weights(selection, fed, rule).items():
            mean[client] += chance * weight
    return mean


def test_draws_with_replacement():
    draws = [(Q[list(ids)].prod(), Selection(ids, 3 * Q[list(ids)])) for ids in product(range(4), repeat=3)]
    np.testing.assert_allclose(mean_weights(draws), SHARES)
    assert mean_weights(draws, "normalised").sum() == pytest.approx(1)
    np.testing.assert_allclose(mean_weights(draws, "mean"), Q)


def test_uniform_draws_among_those_online():
    draws = [(1 / 3, Selection(ids, strategy="random")) for ids in combinations((0, 1, 3), 2)]
    np.testing.assert_allclose(mean_weights(draws, available=(0, 1, 3)), np.array([0.1, 0.2, 0, 0.4]) / 0.7)


def test_systematic_draws_without_replacement():
    inclusion = inclusion_probabilities(Q, 2)
    np.testing.assert_allclose(inclusion, [1, 0.625, 0.25, 0.125])
    picks = [systematic(inclusion, (offset + 0.5) / 8) for offset in range(8)]
    assert all(len(picked) == 2 for picked in picks)
    np.testing.assert_allclose(mean_weights([(1 / 8, Selection(ids, inclusion[ids])) for ids in picks]), SHARES)


@pytest.mark.parametrize("replacement", [True, False])
def test_the_sampler_draws_what_it_declares(timeline, replacement):
    method = {"cohort": 2, "sampler": {"kind": "fixed", "probabilities": Q.tolist(), "replacement": replacement}}
    jobs = timeline({}, {"rounds": 3000}, method, clients=4).jobs
    np.testing.assert_allclose(jobs.groupby("client")["weight"].sum() / 3000, 0.25, rtol=0.2)


@pytest.mark.parametrize(
    ("lost", "expected"), [("reweight", [0.5, 0.5]), ("rescale", [0.8, 0.2]), ("ignore", [0.5, 0.2])]
)
def test_what_lost_replies_do_to_the_weights(timeline, lost, expected):
    fleet = [{"count": 1, "compute": 1}, {"count": 1, "compute": 1, "dropout": {"probability": 0.6}}]
    jobs = timeline(fleet, {"rounds": 2000}, {"lost": lost}).jobs
    np.testing.assert_allclose(jobs.groupby("client")["weight"].mean(), expected, atol=0.03)
