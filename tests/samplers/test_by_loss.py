"""Oort and power-of-choice."""

import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.samplers.draws import successive
from fedsim_des.samplers.oort import Oort

SYNTHETIC = {"data": {"kind": "synthetic", "samples": 600, "features": 5, "classes": 3}}


def regression(tmp_path, losses):
    """Each client's rows have these losses under the zero model, but for a common factor."""
    y = np.sqrt(np.concatenate(losses, dtype=float))
    client = np.repeat(np.arange(len(losses)), [len(own) for own in losses])
    np.savez(tmp_path / "rows.npz", x=np.zeros((len(y), 1)), y=y, client=client)
    return {"data": {"kind": "npz", "path": str(tmp_path / "rows.npz")}, "model": "linear"}


def test_oort_utility_covers_every_batch(simulate, tmp_path):
    class Telling(Oort):
        def select(self, memory, fed, count):
            fed.record("utility", utility=memory.utility[0])
            return super().select(memory, fed, count)

    method = {"sampler": Telling(), "cohort": 1, "local_epochs": 1, "batch_size": 2, "lr": 0}
    problem = regression(tmp_path, [[3, 3, 0, 0]])
    results = simulate({"problem": problem, "methods": {"m": method}, "stop": {"rounds": 2}, "seeds": 4})
    factor = results.metrics["train_loss"][0] / 1.5
    np.testing.assert_allclose(results.table("utility")["utility"], [0, factor * 4 * np.sqrt(4.5)] * 4, rtol=1e-5)


def test_oort_explores_then_avoids_the_slow_until_its_pacer_relents(simulate):
    method = {"sampler": {"kind": "oort", "pacer_rounds": 10, "pacer_step": 10}, "cohort": 4, "lr": 0}
    fleet = [{"count": 10, "compute": 1}, {"count": 10, "compute": 30}]
    problem = SYNTHETIC | {"partition": "iid"}
    jobs = simulate({"problem": problem, "fleet": fleet, "methods": {"m": method}, "stop": {"rounds": 80}}).jobs
    assert jobs.query("round <= 8")["client"].nunique() == 20
    assert jobs.query("10 < round <= 30")["client"].max() < 10
    assert (jobs.query("round > 60")["client"] >= 10).mean() > 0.3
    assert (jobs["weight"] == 0.25).all()


def test_power_of_choice_pays_for_its_poll_and_takes_the_worst(simulate, tmp_path):
    scenario = {
        "problem": regression(tmp_path, [[1], [9], [4], [0.5]]),
        "fleet": {"compute": ["1s/step", "1s/step", "2s/step", "5s/step"]},
        "costs": {"arbitrary": 3, "capacity": 4},
        "methods": {"m": {"sampler": "power_of_choice", "cohort": 2, "local_steps": 10}},
        "stop": {"rounds": 1},
    }
    results = simulate(scenario)
    assert results.contacts[["clients", "end", "cost"]].to_numpy().tolist() == [[4, 5, 3], [2, 25, 3]]
    assert results.jobs.query("contact == 1")["client"].tolist() == [1, 2]
    scenario["methods"]["m"]["sampler"] = {"kind": "power_of_choice", "deadline": "1s"}
    assert simulate(scenario).jobs.query("contact == 1")["client"].tolist() == [0, 1]
    scenario["methods"]["m"]["sampler"] = {"kind": "power_of_choice", "candidates": 1}
    with pytest.raises(InputError, match="as many as the cohort"):
        simulate(scenario)


def test_successive_draws():
    rng, weights = np.random.default_rng(0), np.array([1, 0, 1, 2.0])
    counts = np.bincount(np.concatenate([successive(rng, weights, 2) for _ in range(4000)]))
    np.testing.assert_allclose(counts / 4000, [7 / 12, 0, 7 / 12, 5 / 6], atol=0.03)


def test_no_sampler_picks_a_busy_client(simulate):
    samplers = ["oort", "power_of_choice", "statistical", {"kind": "adaptive", "online": True}]
    scenario = {
        "clients": 8,
        "problem": SYNTHETIC,
        "fleet": {"compute": {"kind": "exponential", "mean": 1, "per": "job"}, "dropout": {"probability": 0.1}},
        "defaults": {"algorithm": "fedbuff", "concurrency": 6, "buffer": 2},
        "methods": {str(index): {"sampler": sampler} for index, sampler in enumerate(samplers)},
        "stop": {"rounds": 40},
    }
    results = simulate(scenario)
    assert (results.runs["rounds"] == 40).all()
    for _, own in results.jobs.sort_values("start").groupby(["method", "client"]):
        assert (own["start"].to_numpy()[1:] >= own["end"].to_numpy()[:-1]).all()
