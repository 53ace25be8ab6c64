"""The mathematics of adaptive sampling, against enumeration, a grid and each other."""

from itertools import product

import numpy as np
import pytest

from fedsim_des.samplers import convex, optimal

STEPS = np.arange(1, 600) / 600
GRID = np.array([(a, b, 1 - a - b) for a in STEPS for b in STEPS if a + b < 0.999])
"""Distributions over three clients."""


def drawn(seed, clients):
    rng = np.random.default_rng(seed)
    return rng.exponential(size=clients), rng.lognormal(size=clients) / clients


def on_grid(times, importance, c):
    return GRID @ times * ((importance**2 / GRID).sum(axis=1) + c)


def test_round_time_is_the_mean_over_all_draws():
    q, times = np.array([0.5, 0.1, 0.15, 0.25]), np.array([3.0, 1, 3, 0.5])
    mean = sum(q[list(ids)].prod() * times[list(ids)].max() for ids in product(range(4), repeat=3))
    assert optimal.round_time(q, times, 3) == pytest.approx(mean)
    assert optimal.round_time(q, times) == pytest.approx(q @ times)


@pytest.mark.parametrize(("seed", "c"), [(0, 0), (1, 0.3), (2, 3), (3, 30)])
def test_both_solvers_agree_with_brute_force(seed, c):
    times, importance = drawn(seed, 3)
    values = on_grid(times, importance, c)
    for q in (optimal.solve(times, importance, c), convex.scan(times, importance, c)):
        assert values.min() * 0.998 < optimal.bound(q, times, importance, c) < values.min() * (1 + 1e-5)
        np.testing.assert_allclose(q, GRID[values.argmin()], atol=0.006)


@pytest.mark.parametrize("c", [0, 1, 100])
def test_the_scan_agrees_with_the_exact_solver_on_many_clients(c):
    times, importance = drawn(4, 100)
    exact, scanned = (solver(times, importance, c) for solver in (optimal.solve, convex.scan))
    assert optimal.bound(scanned, times, importance, c) == pytest.approx(
        optimal.bound(exact, times, importance, c), 1e-4
    )
    np.testing.assert_allclose(scanned, exact, rtol=0.03)


@pytest.mark.parametrize("c", [0, 1, 1e12])
def test_a_faster_and_more_important_client_is_drawn_more(c):
    times, importance = drawn(5, 200)
    q = optimal.solve(times, importance, c)
    dominates = (times[:, None] <= times) & (importance[:, None] >= importance)
    assert (q[:, None] >= q)[dominates].all()
    assert q.min() > 0
    assert q.sum() == pytest.approx(1)


def test_the_closed_forms():
    np.testing.assert_allclose(optimal.solve([2, 2, 2], [1, 3, 4], c=7), [1 / 8, 3 / 8, 4 / 8])
    np.testing.assert_allclose(optimal.solve([1, 4, 16], [1, 4, 4], c=1e-9), [1 / 4, 2 / 4, 1 / 4])
    np.testing.assert_allclose(optimal.closed_form([1, 4, 4], [1, 4, 16]), [1 / 4, 2 / 4, 1 / 4])


ENERGY = np.array([5.0, 1, 2])


@pytest.mark.parametrize(
    ("limits", "allowed"),
    [
        ({"floor": 0.2}, lambda q: q.min(axis=-1) - 0.2),
        ({"cap": 0.45}, lambda q: 0.45 - q.max(axis=-1)),
        ({"limits": [(ENERGY, 2.5)]}, lambda q: 2.5 - q @ ENERGY),
        ({"most_variance": 1.2}, lambda q: 1.2 - (np.array([0.3, 0.3, 0.4]) ** 2 / q).sum(axis=-1)),
    ],
)
def test_limits_give_the_best_q_that_keeps_them(limits, allowed):
    problem = np.array([0.1, 1, 4]), np.array([0.3, 0.3, 0.4]), 1
    assert allowed(optimal.solve(*problem)) < 0
    best = on_grid(*problem)[allowed(GRID) >= -1e-9].min()
    for solver in (convex.scan, optimal.solve)[: 1 + ("most_variance" in limits)]:
        q = solver(*problem, **limits)
        assert allowed(q) > -1e-6
        assert optimal.bound(q, *problem) == pytest.approx(best, rel=0.004)


def test_limits_that_nothing_meets():
    with pytest.raises(convex.InfeasibleError):
        convex.scan([1, 2, 3], [1, 1, 1], 0, limits=[(ENERGY, 0.9)])


@pytest.mark.parametrize("seed", range(4))
def test_the_exact_round_time_as_the_objective(seed):
    times, importance = drawn(seed, 3)
    order = times.argsort()
    slowest = np.diff(GRID[:, order].cumsum(axis=1) ** 4, prepend=0) @ times[order]
    best = (slowest * ((importance**2 / GRID).sum(axis=1) + 2)).min()
    q = optimal.solve_for_slowest(times, importance, 2, draws=4)
    assert optimal.bound(q, times, importance, 2, draws=4) == pytest.approx(best, rel=0.002)


def test_c_is_recovered_from_round_counts():
    shares, norms, scale = np.array([0.7, 0.2, 0.1]), np.array([1.0, 2, 3]), np.array([10, 25, 80])
    uniform, weighted = 3 * (0.49 + 0.16 + 0.09), 0.7 + 0.8 + 0.9
    np.testing.assert_allclose(optimal.estimate_c(shares, norms, scale * (uniform + 5), scale * (weighted + 5)), 5)
    assert np.isnan(optimal.estimate_c(shares, norms, [9], [9])).all()


@pytest.mark.parametrize("problem", [([0, 1], [1, 1], 0), ([1, 1], [1, np.nan], 0), ([1], [1, 1], 0), ([1], [1], -1)])
def test_bad_problems_are_refused(problem):
    with pytest.raises(ValueError, match=r"must be|one entry"):
        optimal.solve(*problem)
