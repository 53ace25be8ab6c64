"""Brackets against the answer from every round, and what counts as losing a target."""

import numpy as np
import pytest

from fedsim_des.analysis.crossings import crossing, lost
from fedsim_des.core.target import Target

GRID = np.unique(np.append(0, np.geomspace(1, 400, 120).round())).astype(int)


def loss(threshold, sustain=1):
    return Target(metric="train_loss", threshold=threshold, sustain=sustain)


def first_streak(values, target):
    met = target.met(values)
    return next((start for start in range(len(met)) if met[start : start + target.sustain].sum() == target.sustain), -1)


def bracket(rounds, values, target):
    found = crossing(rounds, values, target)
    return rounds[found.possible] + found.skipped, rounds[found.sure] if found.sure >= 0 else np.inf


@pytest.mark.parametrize("sustain", [1, 2, 5])
def test_with_every_round_evaluated_the_crossing_is_exact(sustain):
    for values in np.random.default_rng(0).random((50, 30)):
        true = first_streak(values, target := loss(0.5, sustain))
        assert crossing(np.arange(30), values, target) == (true, true, true, False)


@pytest.mark.parametrize("sustain", [1, 3, 25])
@pytest.mark.parametrize("every", [2, 10])
def test_a_smooth_curve_is_bracketed_by_one_gap_whatever_the_sustain(every, sustain):
    rounds = np.arange(0, 101, every)
    assert bracket(rounds, 100.0 - rounds, loss(60.5, sustain)) == (41 - every, 40)


@pytest.mark.parametrize("sustain", [1, 3])
def test_brackets_on_noisy_curves_hold_the_true_crossing(sustain):
    rng, held = np.random.default_rng(1), []
    for _ in range(200):
        values = np.exp(-np.arange(401) / 60) + rng.normal(0, 0.04, 401)
        low, high = bracket(GRID, values[GRID], target := loss(rng.uniform(0.05, 0.6), sustain))
        held.append(low <= first_streak(values, target) <= high)
    assert np.mean(held) > 0.9


@pytest.mark.parametrize("rounds", [GRID, np.arange(401)])
def test_a_noisy_plateau_at_the_threshold_keeps_the_target_and_a_relapse_loses_it(rounds):
    rng, target, plateau, relapse = np.random.default_rng(2), loss(0.5), [], []
    for _ in range(100):
        values = (0.5 + 2 * np.exp(-rounds / 20)) * rng.lognormal(0, 0.05, len(rounds))
        plateau.append(lost(rounds, values, target, 100))
        relapse.append(lost(rounds, values * np.where(rounds > 200, rounds / 200, 1), target, 100))
    assert np.mean(plateau) <= 0.05
    assert all(relapse)


def test_a_last_model_that_collapsed_has_lost_the_target():
    target = Target(metric="test_accuracy", threshold=0.8)
    values = np.array([0.1, 0.5, 0.8, 0.85, 0.86, 0.87, 0.88, 0.88, 0.89])
    assert lost(np.arange(10), np.append(values, 0.1), target, 2)
    assert not lost(np.arange(10), np.append(values, 0.79), target, 2)
