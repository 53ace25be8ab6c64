"""The weights of the replies that come, when others are lost."""

import numpy as np
import pytest

from fedsim_des.algorithms.shared.attendance import Attendance
from fedsim_des.algorithms.shared.weights import Weigher

SLOW = {"kind": "exponential", "mean": 1}


def weigh(rates, firsts, cohort, rounds, rule="normalised"):
    """Each client's total weight, and each round's weights, where clients arrive at these rates."""
    rng, weigher = np.random.default_rng(0), Weigher(Attendance(firsts))
    totals, each = np.zeros(len(rates)), []
    for _ in range(rounds):
        drawn = rng.choice(len(rates), cohort, replace=False)
        arrived = drawn[rng.random(cohort) < rates[drawn]].tolist()
        each.append(weigher.weights(dict.fromkeys(drawn.tolist(), 1 / cohort), arrived, rule, "reweight"))
        totals[arrived] += each[-1]
    return totals, each


@pytest.mark.parametrize("compute", [SLOW, SLOW | {"per": "job"}])
def test_over_selection_takes_the_plain_mean(timeline, compute):
    jobs = timeline({"compute": compute}, {"rounds": 100}, {"cohort": 8, "over_selection": 1.25}, clients=30).jobs
    np.testing.assert_allclose(jobs.query("outcome == 'used'")["weight"], np.full(800, 0.125))


@pytest.mark.parametrize(("clients", "groups", "rate"), [(20, 1, 0.7), (100, 4, 0.3), (40, 40, 0.8), (2000, 2, 0.97)])
def test_like_clients_get_like_weights(clients, groups, rate):
    _, each = weigh(np.full(clients, rate), list(range(0, clients, clients // groups)), 10, 400)
    assert all(weights == pytest.approx([1 / len(weights) for _ in weights]) for weights in each)


@pytest.mark.parametrize("rule", ["normalised", "unbiased"])
@pytest.mark.parametrize(("cohort", "rounds"), [(10, 2000), (100, 100)])
def test_a_group_that_loses_most_jobs_keeps_its_share(rule, cohort, rounds):
    totals, _ = weigh(np.repeat([1, 0.2], 5000), [0, 5000], cohort, rounds, rule)
    np.testing.assert_allclose(totals.reshape(2, -1).sum(axis=1) / rounds, 0.5, atol=0.03)


def test_clients_of_one_group_are_told_apart_by_their_own_records():
    totals, _ = weigh(np.repeat([1, 0.2], 200), [0], 40, 300)
    assert totals[200:].sum() / totals.sum() == pytest.approx(0.5, abs=0.03)


def test_clients_that_never_arrive_leave_the_step_its_size():
    _, each = weigh(np.repeat([1, 0.0], 20), [0], 20, 200)
    np.testing.assert_allclose([sum(weights) for weights in each[50:]], 1, atol=0.03)


def test_a_rare_reply_does_not_overshoot():
    _, each = weigh(np.repeat([1, 0.02], 50), [0, 50], 6, 1500)
    assert max(max(weights, default=0) for weights in each) == 1
    assert np.mean([sum(weights) for weights in each if weights]) == pytest.approx(1, abs=0.05)


def test_the_fleets_groups_are_the_pools(timeline):
    fleet = [{"count": 5000, "compute": 1}, {"count": 5000, "compute": 1, "dropout": {"probability": 0.8}}]
    used = timeline(fleet, {"rounds": 80}, {"cohort": 100}).jobs.query("outcome == 'used'")
    assert np.average(used["client"] >= 5000, weights=used["weight"]) == pytest.approx(0.5, abs=0.04)


def test_oort_keeps_its_plain_mean_when_replies_are_lost(simulate):
    scenario = {
        "problem": {"data": {"kind": "synthetic", "samples": 200, "features": 2, "classes": 2}, "partition": "iid"},
        "fleet": [{"count": 5, "compute": 1}, {"count": 5, "compute": 1, "dropout": {"probability": 0.7}}],
        "methods": {"m": {"sampler": "oort", "cohort": 8}},
        "stop": {"rounds": 20},
        "seeds": 1,
    }
    weights = simulate(scenario).jobs.query("outcome == 'used'").groupby("round")["weight"]
    np.testing.assert_allclose(weights.max(), 1 / weights.size())
