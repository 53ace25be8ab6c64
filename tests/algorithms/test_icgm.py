"""I-CGM: its iterates against plain NumPy, its identities, its ledger, its delegates and its parameters."""

import math
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from fedsim_des.algorithms.shared.estimators import Saga, Svrg
from fedsim_des.algorithms.shared.polls import Gradients, Poll

PROX, SMOOTHNESS, BETA = 3, 5, 0.4
GIVEN = {"algorithm": "icgm", "prox": PROX, "smoothness": SMOOTHNESS, "local_steps": {"kind": "geometric", "mean": 4}}
LOSSY = {"fleet": {"compute": "1s", "dropout": {"probability": 0.3}}}


def same(one, other):
    np.testing.assert_allclose(one, other, rtol=0, atol=1e-11)


def solve(run, client, x, g, steps):
    iterates = [x]
    for _ in range(steps):
        y = iterates[-1]
        iterates.append(
            (SMOOTHNESS * y + PROX * x + run.local(client, x) - g - run.local(client, y)) / (PROX + SMOOTHNESS)
        )
    return iterates[1:]


class Unbiased:
    """G_t as the paper states it."""

    def __init__(self, run, kind):
        self.run, self.kind, self.anchor = run, kind, run.zero

    def at(self, t, x, cohort, synchronised):
        run = self.run
        if self.kind == "exact":
            return run.full(x)
        if self.kind == "svrg":
            self.anchor = x if synchronised else self.anchor
            correction = run.sampled(cohort, x) - run.sampled(cohort, self.anchor) if cohort else 0
            return run.full(self.anchor) + correction
        if t < 2:
            self.table = np.array([run.sampled([i], x) for i in range(6)])
            return run.full(x)
        estimate = run.sampled(cohort, x) - self.table[cohort].mean(0) + self.table.mean(0)
        self.table[cohort] = [run.sampled([i], x) for i in cohort]
        return estimate


@pytest.mark.parametrize("fleet", [{}, LOSSY], ids=["reliable", "lossy"])
@pytest.mark.parametrize("estimator", ["rg_saga", "rg_svrg", "saga", "svrg", "sarah", "storm", "exact"])
def test_iterates(course, estimator, fleet):
    beta = {"beta": BETA} if estimator.startswith(("rg", "storm")) else {}
    run = course(GIVEN | beta | {"estimator": estimator, "on_failure": "wait"}, **fleet)
    x, g, unbiased = run.zero, run.full(run.zero), Unbiased(run, estimator.removeprefix("rg_"))
    for t, found in enumerate(run.iterates[1:]):
        calls = run.contacts(t + 1, "delegate")[-1][0]
        same(found, new := solve(run, 0, x, g, calls - 1)[-1])
        cohort = [client for contact in run.contacts(t + 1, "random") for client in contact]
        refreshed = bool(run.contacts(t + 1, "arbitrary"))
        if estimator == "storm":
            g = run.sampled(cohort, new) + (1 - BETA) * (g - run.sampled(cohort, x))
        elif estimator == "sarah":
            g = g + run.sampled(cohort, new) - run.sampled(cohort, x)
        elif beta:
            old = unbiased.at(t, x, cohort, refreshed)
            g = (1 - BETA) * g + BETA * old + run.sampled(cohort, new) - run.sampled(cohort, x)
        else:
            g = unbiased.at(t + 1, new, cohort, not cohort)
        x = new


def test_a_set_of_delegates_averages_each_ones_best_iterate(course):
    run = course(GIVEN | {"estimator": "exact", "local_steps": 6, "delegate": [1, 4]})
    for x, found in zip(run.iterates, run.iterates[1:], strict=False):
        g, ends = run.full(x), []
        for i in (1, 4):
            tried = solve(run, i, x, g, 6)
            slopes = [np.linalg.norm(run.local(i, y) + g - run.local(i, x) + PROX * (y - x)) for y in tried]
            ends.append(tried[np.argmin(slopes)])
        same(found, np.average(ends, axis=0, weights=run.shares[[1, 4]]))


def test_damping_scales_the_correction(course):
    run = course(GIVEN | {"local_steps": 1, "damping": 0.25}, 1)
    same(run.iterates[1], -(0.75 * run.local(0, run.zero) + 0.25 * run.full(run.zero)) / (PROX + SMOOTHNESS))


@pytest.mark.parametrize("estimator", ["rg_saga", "rg_svrg", "storm"])
def test_beta_zero_is_sarah(course, estimator):
    same(course(GIVEN | {"estimator": estimator, "beta": 0}).iterates, course(GIVEN | {"estimator": "sarah"}).iterates)


@pytest.mark.parametrize(
    "estimator", ["rg_saga", "rg_svrg", "saga", "svrg", "sarah", "storm", "sample", {"kind": "rg", "around": "exact"}]
)
def test_a_cohort_of_everyone_gives_exact_gradients(course, estimator):
    found = course(GIVEN | {"estimator": estimator}, costs={"capacity": "unlimited"})
    same(found.iterates, course(GIVEN | {"estimator": "exact"}).iterates)


@pytest.mark.parametrize("estimator", [Saga(), Svrg()])
def test_unbiased_over_all_cohorts(course, estimator):
    run = course(GIVEN, 3)
    stale, x = run.iterates[1], run.iterates[3]

    def replies(clients, points):
        return [SimpleNamespace(client=i, gradients=[run.local(i, point) for point in points]) for i in clients]

    def combine(vectors, weights, name):
        return np.array(weights) @ np.array(list(vectors))

    async def ask(clients, work):
        found = replies(clients, work.points)
        for reply in found if work.mix else ():
            reply.gradients = [combine(reply.gradients, work.mix, "")]
        return found

    estimates = []
    for cohort in combinations(range(6), 2):
        fed = SimpleNamespace(shares=run.shares, ask=ask, combine=combine, combines_by_sum=True, round=5)
        fed.everyone, fed.random = lambda: SimpleNamespace(clients=range(6)), lambda _, cohort=cohort: cohort
        fed.rng = lambda purpose: SimpleNamespace(random=lambda: 1)
        poll = Poll(fed, 2)
        first = estimator.start(stale, Gradients(fed, replies(range(6), [stale]), run.shares), poll)
        with pytest.raises(StopIteration) as answer:
            estimator.update(first, stale, x, poll, 0).send(None)
        estimates.append(answer.value.value.g)
    same(np.mean(estimates, axis=0), run.full(x))
    assert np.std(estimates, axis=0).max() > 1e-3


@pytest.mark.parametrize(("capacity", "rounds"), [(2, 2), (4, 9), (5, 20), (6, 3)])
def test_rg_sagas_ledger(course, capacity, rounds):
    run = course(GIVEN, rounds, costs={"arbitrary": 7, "random": 3, "capacity": capacity})
    assert run.cost == 2 * math.ceil(6 / capacity) * 7 + (3 + 1) * rounds
    assert "parameters" not in run.rows.extra


def test_a_cheap_start_is_one_random_contact(course):
    assert course(GIVEN | {"start": "cheap"}).cost == 3 + (3 + 1) * 12


def test_sagas_table_keeps_its_mean_through_dropouts(course):
    run = course(GIVEN | {"start": "cheap"}, 30, **LOSSY)
    table = run.state.estimate.memory
    same(table.mean, run.shares @ [table[client] for client in range(6)])


def solvers(run):
    """The client, and the strategy, of each round's solve."""
    strategies = {row[1]: row[3] for row in run.rows.standard["contacts"]}
    return [(row[3], strategies[row[1]]) for row in run.rows.standard["jobs"] if row[10] == 1]


def test_the_fastest_client_is_found_from_its_replies(course):
    run = course(GIVEN | {"delegate": "fastest"}, 3, fleet={"compute": [5, 4, 6, 1, 3, 2]})
    assert solvers(run) == [(3, "delegate")] * 3


@pytest.mark.parametrize("on_failure", ["replace", "wait"])
def test_a_delegate_that_goes_offline(course, on_failure):
    away = {"kind": "windows", "online": [[0, 25], [1000, 2000]]}
    fleet = [{"count": 1, "compute": 1, "availability": away}, {"count": 5, "compute": [2, 2, 1, 2, 2]}]
    run = course(GIVEN | {"on_failure": on_failure}, fleet=fleet)
    assert solvers(run)[0] == (0, "delegate")
    assert solvers(run)[-1] == ((3, "arbitrary") if on_failure == "replace" else (0, "delegate"))
    assert (run.time > 1000) == (on_failure == "wait")


def test_measuring_finds_a_quadratics_constants_and_is_charged(course):
    problem = {"data": {"kind": "quadratic", "dimension": 1, "terms": 1, "flat": 0}, "dtype": "float64"}
    run = course("icgm", 2, problem=problem, instance=3, costs={"arbitrary": 7, "random": 3, "capacity": 6})
    curvatures, (found,) = run.data.train.x[:, 0, 0], run.rows.extra["parameters"]
    expected = curvatures[0], abs(curvatures[0] - curvatures.mean()), curvatures.std()
    assert min(expected) > 0.1
    assert [found[name] for name in ("smoothness", "delegate_dissimilarity", "dissimilarity")] == pytest.approx(
        expected
    )
    assert run.cost == 2 * 7 + (3 + 1) * 2 + 4 + 3


def test_the_theorems_parameters(course):
    constants = {"algorithm": "icgm", "smoothness": 5, "delegate_dissimilarity": 0.5, "dissimilarity": 0.1}
    prox = 3 * 0.5 + 113 * math.sqrt(3) * 0.1 * math.sqrt((6 - 2) / (5 * 2))
    steps = {"kind": "geometric", "mean": 8 * (5 + prox) / (prox - 0.5)}
    by_hand = course(GIVEN | {"prox": prox, "beta": 1 / (112 * 3), "local_steps": steps})
    run = course(constants | {"parameters": "theorem"})
    same(run.iterates, by_hand.iterates)
    assert run.cost == by_hand.cost


@pytest.mark.parametrize(
    ("problem", "metric", "fall"),
    [
        ({"data": {"kind": "quadratic", "dimension": 50, "flat": 0}, "penalty": "log_sum"}, -1, 1e-3),
        ({"data": "digits", "partition": {"kind": "dirichlet", "alpha": 0.3}}, -2, 0.4),
        ({"data": "digits", "model": {"kind": "mlp", "hidden": [16]}}, -2, 0.4),
    ],
)
def test_the_name_alone_converges(course, problem, metric, fall):
    evaluate = {"every": 60, "metrics": ["train_loss", "grad_norm"]}
    run = course("icgm", 60, clients=20, problem=problem, costs={"capacity": 4}, evaluate=evaluate)
    first, last = run.rows.standard["metrics"]
    assert last[metric] < fall * first[metric]


def test_beta_in_the_defaults_skips_estimators_without_one(course):
    assert course(GIVEN | {"estimator": "saga"}, 1, defaults={"beta": 0.5}).method.beta is None
    assert course(GIVEN, 1, defaults={"beta": 0.5}).method.beta == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "saga", "beta": 0.5}, "no use for beta"),
        ({"estimator": "sarah", "start": "cheap"}, "never correct"),
        ({"estimator": {"kind": "rg", "around": "sarah"}}, "must be an unbiased estimator"),
        ({"delegate": 6}, "ids run from 0 to 5"),
        ({"delegate": [1, 1]}, "different ids"),
        ({"delegate": [1, 2, 3]}, "capacity is 2"),
        ({"cohort": 3}, "capacity is 2"),
    ],
)
def test_refusals(course, options, message):
    with pytest.raises(ValueError, match=message):
        course(GIVEN | options)
