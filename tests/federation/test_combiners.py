"""Combiners against NumPy and SciPy, and against clients that lie."""

import numpy as np
import pytest
import torch
from scipy.stats import trim_mean

import fedsim_des as fd
from fedsim_des.federation import combiners
from fedsim_des.federation.combiners import Median, Sum, TrimmedMean
from fedsim_des.testing import check_algorithm, check_combiner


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


@pytest.mark.parametrize("combiner", [Median(), TrimmedMean()])
def test_what_is_not_a_number_is_cut_off(combiner):
    vectors = np.array([[1, 1], [1, np.inf], [np.nan, 1], [1, 1], [-np.inf, 1]], "f4")
    np.testing.assert_allclose(combiner.total(vectors, [0.1, 0.2, 0.3, 0.2, 0.2], {}), np.ones(2, "f4"), strict=True)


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
