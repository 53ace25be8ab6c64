"""Combiners against NumPy and SciPy, and against clients that lie."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import trim_mean

import fedsim_des as fd
from fedsim_des.federation import combiners
from fedsim_des.federation.combiners import CenteredClip, GeometricMedian, Krum, Median, Sum, TrimmedMean
from fedsim_des.testing import check_algorithm, check_combiner

ROBUST = [Median(), TrimmedMean(), Krum(), Krum(keep="auto"), GeometricMedian(), CenteredClip()]


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_each_is_its_statistic_times_the_sum_of_the_weights(count, monkeypatch):
    monkeypatch.setattr(combiners, "BLOCK", 40)
    rng = np.random.default_rng(count)
    vectors, weights, even = rng.normal(size=(count, 33)), rng.random(count), [0.3] * count
    np.testing.assert_allclose(Sum().total(vectors, weights, {}), weights @ vectors)
    np.testing.assert_allclose(Median().total(vectors, weights, {}), weights.sum() * np.median(vectors, axis=0))
    np.testing.assert_allclose(TrimmedMean(share=0.3).total(vectors, even, {}), sum(even) * trim_mean(vectors, 0.3))
    np.testing.assert_allclose(TrimmedMean(share=0).total(vectors, weights, {}), weights @ vectors)
    cut = count // 5
    kept = [sorted(zip(column, weights, strict=True))[cut : count - cut] for column in vectors.T]
    expected = [np.average(pairs[:, 0], weights=pairs[:, 1]) for pairs in np.array(kept)]
    np.testing.assert_allclose(TrimmedMean().total(vectors, weights, {}), weights.sum() * np.array(expected))


def replies(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 33)) * rng.uniform(0.5, 3, (count, 1)), rng.dirichlet(np.full(count, 5))


@pytest.mark.parametrize(
    ("count", "attackers", "keep", "kept"), [(12, 3, 1, 1), (12, 3, 4, 4), (12, 3, "auto", 9), (7, 2, 9, 5)]
)
def test_krum(count, attackers, keep, kept):
    vectors, weights = replies(count)
    vectors = (vectors + 1000).astype("f4")
    nearest = [sorted(((vectors - each) ** 2).sum(1))[1 : count - attackers - 1] for each in vectors]
    chosen = weights * np.isin(range(count), np.argsort(np.sum(nearest, axis=1))[:kept])
    found = Krum(share=0.3, keep=keep).weigh(vectors, 2 * weights, {})
    np.testing.assert_allclose(found.weights, 2 * chosen / chosen.sum())
    np.testing.assert_allclose(found.vector, 2 * chosen @ vectors / chosen.sum(), rtol=1e-6)


def test_geometric_median(monkeypatch):
    monkeypatch.setattr(combiners, "BLOCK", 70)
    vectors, weights = replies(9)
    centre = np.median(vectors, axis=0)
    for _ in range(5):
        pulls = weights / np.linalg.norm(vectors - centre, axis=1)
        centre = np.average(vectors, axis=0, weights=pulls)
    found = GeometricMedian().weigh(vectors, weights, {})
    np.testing.assert_allclose(found.vector, centre)
    np.testing.assert_allclose(found.weights, pulls / pulls.sum())
    best = minimize(lambda point: weights @ np.linalg.norm(vectors - point, axis=1), centre).x
    np.testing.assert_allclose(GeometricMedian(iterations=50).total(vectors, weights, {}), best, atol=1e-3)


@pytest.mark.parametrize(("radius", "iterations"), [(None, 3), (8, 1)])
def test_centered_clip(radius, iterations):
    state, centre = {}, np.median(replies(9)[0], axis=0)
    for round in range(3):
        (vectors, weights), last = replies(9, round), centre
        for _ in range(iterations):
            lengths = np.linalg.norm(vectors - centre, axis=1)
            centre = centre + weights @ (
                (vectors - centre) * np.c_[np.minimum(1, (radius or np.median(lengths)) / lengths)]
            )
        found = CenteredClip(radius=radius, iterations=iterations).weigh(vectors, weights, state)
        np.testing.assert_allclose(found.vector, centre)
        np.testing.assert_allclose(found.weights @ vectors + (1 - sum(found.weights)) * last, centre)


@pytest.mark.parametrize("combiner", ROBUST)
@pytest.mark.parametrize("count", [3, 4])
def test_two_honest_replies_outvote_a_liar(combiner, count):
    vectors = np.array([[1e6, -1e6], [1, 2], [2, 1], [1, 1]])[:count]
    assert np.abs(combiner.total(vectors, [1 / count] * count, {})).max() < 5


def test_equal_values_share_what_is_kept_of_them():
    vectors = np.array([[0, 5], [0, 1], [0, 2], [1, 3], [9, 4]], float)
    np.testing.assert_allclose(Median().weigh(vectors, [0.2] * 5, {}).weights, [1 / 6, 1 / 6, 1 / 6, 1 / 2, 0])
    trimmed = TrimmedMean().weigh(vectors, [0.2] * 5, {})
    np.testing.assert_allclose(trimmed.weights, np.array([2 / 3, 2 / 3, 5 / 3, 2, 1]) / 6)
    np.testing.assert_allclose(trimmed.vector, [1 / 3, 3])


@pytest.mark.parametrize("combiner", ROBUST)
def test_no_size_of_lie_gets_through_and_no_cohort_is_too_small(combiner):
    honest = replies(8)[0].astype("f4")
    for lie in (1e4, 1e17, 3e38):
        found = combiner.weigh(np.vstack([np.full((2, 33), lie, "f4"), honest]), [0.1] * 10, {})
        assert np.linalg.norm(found.vector) < np.linalg.norm(honest, axis=1).max()
        assert sum(found.weights[:2]) < 0.01
    for count in range(1, 5):
        np.testing.assert_allclose(combiner.total([honest[0]] * count, [1] * count, {}), count * honest[0], rtol=1e-5)
        assert np.isfinite(combiner.total(honest[:count], [0] * (count - 1) + [1], {})).all()
    np.testing.assert_allclose(combiner.total([honest[0] * np.nan, honest[1]], [0.5, 0.5], {}), honest[1], rtol=1e-5)
    assert np.isnan(combiner.total(honest * np.inf, [1] * 8, {})).all()


@pytest.mark.parametrize("combiner", ROBUST)
def test_a_small_buffer_is_safe_beside_large_ones(combiner):
    buffers = np.column_stack([np.full(9, 500), np.linspace(900, 1100, 9), np.full(9, 0.01)])
    buffers[4, 2] = -1
    np.testing.assert_allclose(combiner.for_buffers().total(buffers, [1 / 9] * 9, {}), [500, 1000, 0.01])


@pytest.mark.parametrize("combiner", ROBUST)
def test_what_is_not_a_number_is_cut_off(combiner):
    vectors = np.array([[1, 1], [1, np.inf], [np.nan, 1], [1, 1], [-np.inf, 1]], "f4")
    found = combiner.weigh(vectors, [0.1, 0.2, 0.3, 0.2, 0.2], {})
    np.testing.assert_allclose(found.vector, np.ones(2, "f4"), rtol=1e-6, strict=True)
    assert not found.weights[[1, 2, 4]].any()


class Liar(fd.Channel):
    def apply(self, message, state, rng):
        if message.client:
            return message
        vectors = {name: -50 * vector for name, vector in message.vectors.items()}
        return fd.Message(vectors, message.buffers + 1000, message.layout, message.client)


def normed(input_shape, outputs):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, outputs))


@pytest.mark.parametrize(
    "method", [{}, {"algorithm": "scaffold"}, {"algorithm": "fedbuff", "concurrency": 10, "buffer": 10}]
)
def test_one_liar_harms_neither_the_weights_nor_the_buffers(simulate, method):
    scenario = {
        "clients": 10,
        "problem": {"data": "digits", "model": normed},
        "fleet": {"compute": 1},
        "defaults": method | {"local_steps": 3, "compression": Liar},
        "methods": {"plain": {}, "trimmed": {"combine": {"kind": "trimmed_mean", "share": 0.1}}},
        "evaluate": {"every": 100},
        "stop": {"rounds": 10},
    }
    accuracy = simulate(scenario).metrics.groupby("method")["test_accuracy"].last()
    assert accuracy["plain"] < 0.5
    assert accuracy["trimmed"] > 0.85


@pytest.mark.parametrize("kind", ["gd", "scaffnew", "feddyn", "icgm"])
def test_other_methods_keep_their_promises_under_a_median(kind):
    check_algorithm(kind, scenario={"stop": {"rounds": 6}}, combine="median")


class Apart(fd.Algorithm):
    async def step(self, state, fed):
        replies = await fed.ask(fed.random(3), fd.Descend(state.x, 1, 0.1))
        return fd.State(np.mean([reply.x for reply in replies], axis=0))


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ({"algorithm": "fedasync", "concurrency": 2}, "fedasync applies each reply alone"),
        ({"algorithm": "time_aware", "cohort": 2}, "time_aware applies each reply alone"),
        ({"algorithm": "saber"}, "saber applies each reply alone"),
        ({"algorithm": Apart}, "adds up its replies itself"),
    ],
)
def test_a_combiner_that_could_have_no_effect_is_refused(simulate, method, cause):
    scenario = {"clients": 4, "problem": {"data": "digits"}, "stop": {"rounds": 2}}
    with pytest.raises(fd.InputError, match=cause):
        simulate(scenario | {"methods": {"m": method | {"combine": "median"}}})


class Smoothed(fd.Combiner):
    def centre(self, vectors, weights, state):
        state["last"] = (weights @ vectors + state.get("last", weights @ vectors)) / 2
        return state["last"]


def test_a_users_combiner_keeps_its_state_through_a_resume():
    check_combiner(Smoothed)
