"""The statistical and adaptive samplers in whole runs."""

import numpy as np
import pandas as pd
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.samplers import optimal
from fedsim_des.samplers.adaptive import guard

TIMES = np.array([1, 1.5, 2, 3, 1, 4, 2, 6.0])
PROBLEM = {"data": {"kind": "synthetic", "samples": 800, "features": 8, "classes": 3}}
TRAINING = {"cohort": 3, "local_steps": 3, "batch_size": 8, "lr": {"kind": "inverse", "initial": 0.1}}


def study(rounds, methods=None, **more):
    base = {"clients": 8, "problem": PROBLEM, "fleet": {"compute": TIMES.tolist()}, "defaults": TRAINING}
    return base | {"methods": methods, "stop": {"rounds": rounds}, "evaluate": {"every": 1}} | more


def adaptive(**options):
    return {"sampler": {"kind": "adaptive", **options}}


def last_q(results, method="m"):
    rows = results.table("sampling").query("method == @method")
    return rows[rows["round"] == rows["round"].max()].set_index("client")


def test_statistical_follows_share_and_norm(simulate):
    rows = last_q(simulate(study(20, {"m": {"sampler": "statistical"}})))
    importance = rows["share"] * rows["grad_norm"]
    assert rows["grad_norm"].nunique() > 4
    np.testing.assert_allclose(rows["q"], importance / importance.sum())


def test_q_is_plotted_and_reported(simulate):
    results = simulate(study(6, {"uniform": {}, "m": adaptive(c=1)}), report=True)
    dots = results.plot.sampling("m").axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(dots, last_q(results)[["job_time", "q"]])
    assert "Sampling probabilities" in (results.folder / "report.html").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="recorded no q"):
        results.plot.sampling("uniform")


def test_a_given_c_skips_the_pilots_and_weights_follow_q(simulate):
    results = simulate(study(150, {"m": adaptive(c=0, guard=False)}))
    rows, jobs = last_q(results), results.jobs.query("round > 130")
    assert len(results.contacts) == 150
    assert "pilots" not in results.tables
    np.testing.assert_allclose(rows["job_time"], TIMES)
    ideal = rows["share"] * rows["grad_norm"] / np.sqrt(TIMES)
    np.testing.assert_allclose(rows["q"], ideal / ideal.sum())
    draws = jobs["weight"] * 3 * (rows["q"] / rows["share"])[jobs["client"]].to_numpy()
    np.testing.assert_allclose(draws, draws.round())
    np.testing.assert_allclose(draws.groupby(jobs["round"]).sum(), 3)


def test_charged_pilots_are_on_the_books_and_the_best_goes_on(simulate):
    exact = {"batch_size": "full", "cohort": 8}
    methods = {
        "m": adaptive(pilot_rounds=4, replacement=False) | exact,
        "everyone": {"sampler": "full", "batch_size": "full"},
    }
    results = simulate(study(12, methods, costs={"arbitrary": 2, "capacity": 8}))
    own, plain = (results.metrics.query("method == @name")["train_loss"].to_numpy() for name in methods)
    # With everyone drawn and exact gradients, each pilot repeats the plain run, schedule included.
    np.testing.assert_allclose(own, plain[[0, 1, 2, 3, 4, 1, 2, 3, 4, 5, 6, 7, 8]], rtol=1e-5)
    run = results.runs.set_index("method").loc["m"]
    polls = 1 + 2 * 2  # At the start, and after rounds 2 and 4 of each pilot.
    assert (run["time"], run["cost"]) == ((12 + polls) * 6, (12 + polls) * 2)
    # The pilots tie, so c is singular.
    assert 0 < last_q(results)["c"].iloc[0] < np.inf


def test_training_goes_on_from_the_better_pilot(simulate):
    training = {"lr": {"kind": "cosine", "initial": 0.1, "rounds": 2}, "cohort": 8, "batch_size": "full"}
    results = simulate(study(5, {"m": adaptive(pilot_rounds=2) | training}, seeds=6))
    losses = results.metrics.pivot(index="seed", columns="round", values="train_loss")
    # The rate is 0 from a model's third round on, so the last round shows which model was taken.
    assert (losses[2] < losses[4]).any()
    assert (losses[2] > losses[4]).any()
    np.testing.assert_allclose(losses[5], losses[[2, 4]].min(axis=1))


def test_free_pilots_leave_only_their_estimates(simulate):
    exact = {"batch_size": "full", "cohort": 8}
    methods = {"m": adaptive(pilot="free", replacement=False) | exact, "e": {"sampler": "full", "batch_size": "full"}}
    results = simulate(study(5, methods))
    for table in (results.metrics, results.jobs, results.contacts):
        own, plain = (table.query("method == @name").drop(columns="method").reset_index(drop=True) for name in methods)
        pd.testing.assert_frame_equal(own, plain, rtol=1e-5)
    first = results.table("sampling").query("round == 0")
    np.testing.assert_allclose(first["job_time"], TIMES)


def test_c_comes_from_the_pilots_race(simulate):
    results = simulate(study(1, {"m": adaptive(pilot="free", losses=[0.9, 0.8], guard=False)}))
    race, rows = results.table("pilots"), last_q(results)
    assert race["loss"].tolist() == [0.9, 0.8]
    assert (race[["uniform_rounds", "weighted_rounds"]].diff().iloc[1] > 0).all()
    p, g, r_u, r_w = rows["share"], rows["grad_norm"], race["uniform_rounds"], race["weighted_rounds"]
    c = ((r_w * 8 * (p**2 * g**2).sum() - r_u * (p * g**2).sum()) / (r_u - r_w)).mean()
    assert rows["c_estimate"].iloc[0] == pytest.approx(c)
    np.testing.assert_allclose(rows["q"], optimal.solve(rows["job_time"], p * g, max(c, 0)))


def test_a_client_is_unknown_until_its_reply_arrives(simulate):
    method = adaptive(online=True) | {"algorithm": "fedasync", "concurrency": 8}
    fleet = {"compute": [1] * 7 + [20]}
    results = simulate(study(400, {"m": method}, fleet=fleet, defaults={}, evaluate={}))
    slow, arrival = results.table("sampling").query("client == 7"), results.jobs.query("client == 7")["end"].min()
    assert set(slow["job_time"][slow["time"] < arrival]) == {1}
    assert slow["job_time"][slow["time"] > arrival].iloc[0] == 20


def test_the_oracle_knows_clients_that_were_never_drawn(simulate):
    method = adaptive(c=1, times="oracle") | {"cohort": 1, "local_epochs": 2}
    results = simulate(study(2, {"m": method}, fleet={"compute": "10ms/sample", "upload": "1s"}))
    np.testing.assert_allclose(last_q(results)["job_time"], 1 + 0.02 * results.clients["samples"])


@pytest.mark.parametrize("estimate", [np.nan, -5, 0, 1e12])
def test_any_estimate_of_c_is_made_usable(estimate):
    assert 4 * guard.C_RANGE[0] <= guard.usable_c(estimate, np.ones(2), guard=True) <= 4 * guard.C_RANGE[1]


def test_one_very_fast_client_does_not_take_over(simulate):
    methods = {
        "uniform": {"sampler": {"kind": "uniform", "replacement": True}, "aggregation": "unbiased"},
        "guarded": adaptive(c=10, times="oracle"),
        "bare": adaptive(c=10, times="oracle", guard=False),
    }
    scenario = study(60, methods, clients=20, fleet={"compute": [0.001] + [1] * 19}, seeds=4)
    results = simulate(scenario | {"defaults": TRAINING | {"cohort": 8, "lr": 0.05}})
    assert last_q(results, "bare")["q"].max() > 0.9
    assert last_q(results, "guarded")["guarded"].all()
    summary = results.summary().set_index("method")
    assert summary.loc["guarded", "time"] <= summary.loc["uniform", "time"]
    assert summary.loc["guarded", "final_train_loss"] < 1.02 * summary.loc["uniform", "final_train_loss"]


def test_the_online_form_beats_frozen_and_uniform_when_speeds_reverse(simulate):
    results = simulate({"extends": "speed-reversal", "seeds": 8, "stop": {"at_target": True}})
    for baseline in ("uniform", "frozen"):
        assert results.speedup(baseline).set_index("method").loc["online", "low"] > 1


def test_online_weights_are_unbiased_among_those_online(simulate):
    away = {"kind": "windows", "online": [["0s", "1s"]]}
    fleet = [{"count": 4, "compute": [1, 1, 3, 5]}, {"count": 4, "compute": 2, "availability": away}]
    problem = PROBLEM | {"partition": "iid"}
    results = simulate(study(1000, {"m": adaptive(online=True)}, fleet=fleet, problem=problem, evaluate={}))
    np.testing.assert_allclose(results.jobs.groupby("client")["weight"].sum()[:4] / 1000, 0.25, rtol=0.2)
    assert results.table("sampling")["round"].nunique() < 35


@pytest.mark.parametrize("times", ["measured", "oracle"])
def test_limits_hold(simulate, times):
    fleet = {"compute": TIMES.tolist(), "power": {"compute": ["9W", "9W", *["1W"] * 6]}}
    limits = {"floor": 0.05, "cap": 0.25, "energy": "10.5J"}
    rows = last_q(simulate(study(40, {"m": adaptive(c=1, times=times, limits=limits, guard=False)}, fleet=fleet)))
    assert rows["q"].between(0.05 - 1e-6, 0.25 + 1e-6).all()
    assert 3 * rows["q"] @ (TIMES * [9, 9, 1, 1, 1, 1, 1, 1]) == pytest.approx(10.5, rel=1e-3)


def test_rough_fleets_and_empty_clients(simulate):
    fleet = {"compute": 1, "dropout": {"probability": 0.4}, "availability": {"kind": "markov"}}
    problem = {"data": {"kind": "digits", "samples": 60}, "partition": {"kind": "dirichlet", "alpha": 0.01}}
    samplers = ["statistical", "adaptive", "oort", "power_of_choice", {"kind": "adaptive", "pilot": "free"}]
    methods = {str(index): {"sampler": sampler, "deadline": 1} for index, sampler in enumerate(samplers)}
    methods["scaffold"] = {"algorithm": "scaffold", "sampler": "adaptive"}
    results = simulate(study(25, methods, clients=30, fleet=fleet, problem=problem))
    assert (results.clients["samples"] == 0).any()
    assert (results.runs["rounds"] == 25).all()
    assert np.isfinite(results.metrics["train_loss"]).all()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (adaptive() | {"algorithm": "fedbuff", "concurrency": 4}, "pilots of sampler adaptive need synchronous"),
        (adaptive(c=1, pilot="charged"), "skips the pilots"),
        (adaptive(online=True, losses=[1]), "no pilots"),
        (adaptive(online=True, times="oracle"), "measures its own"),
        (adaptive(limits={"floor": 0.2}), "below 1/8"),
        (adaptive(limits={"energy": "1J"}), "needs `power`"),
    ],
)
def test_refusals(simulate, method, message):
    with pytest.raises(InputError, match=message):
        simulate(study(1, {"m": {"cohort": 2} | method if "algorithm" not in method else method}, defaults={}))
