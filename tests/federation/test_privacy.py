"""Epsilon against published values and recounts of the jobs table; the noise and the clip against the models."""

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim_des as fd
from fedsim_des.algorithms.fedavg import FedAvg
from fedsim_des.federation import accounting
from tests.study.support import ROUGH, TABLES, assert_same_results

rdp = pytest.importorskip("opacus.accountants.analysis.rdp")
gdp = pytest.importorskip("opacus.accountants.analysis.gdp")

RNG = np.random.default_rng(0)
X, Y, OWNER = RNG.normal(size=(60, 10)), RNG.normal(size=60), np.arange(60) % 6
POISSON = {"sampler": "poisson", "cohort": 4, "privacy": {}}
FLAKY = {"count": 12, "compute": {"kind": "exponential", "mean": 1, "per": "job"}, "dropout": {"probability": 0.2}}
DIURNAL = FLAKY | {"count": 40, "compute": "20min", "availability": {"kind": "diurnal", "share": 0.3}}


def linear(x=X, y=Y, owner=OWNER):
    return {"data": {"x": x, "y": y, "client": owner}, "model": {"kind": "linear", "bias": False}, "dtype": "float64"}


def train(simulate, method, problem=None, rounds=1, **scenario):
    results = simulate(
        {"problem": problem or linear(), "methods": {"m": method}, "stop": {"rounds": rounds}} | scenario
    )
    return results, np.concatenate([each.numpy().ravel() for each in results.model("m", seed=0).values()])


def of_turns(turns, noise=1):
    return gdp.eps_from_mu(mu=np.sqrt(turns) / noise, delta=1e-5)


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "delta", "published"),
    [(0.01, 4, 10_000, 1e-5, 1.035), (0.01, 1, 1000, 1e-5, 2.101), (5000 / 763_430, 1, 5000, 1e-9, 4.183)],
)
def test_epsilon_is_that_of_dp_accounting(rate, noise, rounds, delta, published):
    exposure = accounting.Exposure({rate: np.array([rounds])})
    assert published - 1e-3 < exposure.epsilon(noise, delta) < published * 1.005


@pytest.mark.parametrize(("rate", "noise"), [(0.003, 0.6), (0.015, 1), (0.05, 1), (0.1, 1), (0.3, 8), (0.9, 2)])
def test_the_orders_that_are_not_asked_for_are_bounded_and_cost_little(rate, noise):
    exact = rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=accounting.ORDERS.tolist())
    assert (accounting._divergences(rate, noise) >= exact * (1 - 1e-9)).all()
    for rounds in (1, 30, 500, 1000):
        least = accounting._renyi_epsilon(rounds * exact, 1e-5)
        assert accounting.Exposure({rate: np.array([rounds])}).epsilon(noise, 1e-5) < 1.06 * least


def test_a_run_reports_the_published_values(timeline):
    sampled = timeline({"count": 100, "compute": 1}, {"rounds": 1000}, POISSON | {"cohort": 1})
    assert sampled.runs["epsilon"][0] == pytest.approx(2.101, abs=0.005)
    assert sampled.metrics["epsilon"].iloc[0] == 0
    assert sampled.metrics["epsilon"].is_monotonic_increasing
    assert len(sampled.jobs) == pytest.approx(1000, abs=100)
    assert len(sampled.contacts) == pytest.approx(1000 * (1 - 0.99**100), abs=50)
    assert set(sampled.contacts["strategy"]) == {"random"}
    everyone = timeline({"count": 3, "compute": 1}, {"rounds": 10}, {"privacy": {}})
    assert everyone.runs["epsilon"][0] == pytest.approx(17.9, abs=0.05)


def test_each_client_pays_the_real_rate_of_the_rounds_that_it_was_online_for(timeline, monkeypatch):
    rounds, charge = [], fd.Federation.charge_sample
    monkeypatch.setattr(
        fd.Federation, "charge_sample", lambda fed, rate: (rounds.append(fed.is_available()), charge(fed, rate))
    )
    runs = timeline(DIURNAL, {"rounds": 100}, POISSON | {"privacy": {"noise": 2}}).runs
    orders, online = list(range(2, 12)), np.array(rounds)
    each = {n: rdp.compute_rdp(q=min(1, 4 / n), noise_multiplier=2, steps=1, orders=orders) for n in set(online.sum(1))}
    spent = online.T @ np.array([each[n] for n in online.sum(1)])
    worst = rdp.get_privacy_spent(orders=orders, rdp=spent.max(0), delta=1e-5)[0]
    assert len(each) > 5
    assert runs["epsilon"][0] == pytest.approx(worst, rel=0.02)


@pytest.mark.parametrize(
    "method",
    [
        {"cohort": 4, "deadline": 1},
        {"cohort": 6, "sampler": "weighted"},
        {"algorithm": "gd"},
        POISSON | {"over_selection": 1.5},
        POISSON | {"quorum": 3},
        POISSON | {"deadline": "quantile"},
        POISSON | {"secure_aggregation": {}},
        {"algorithm": "fedbuff", "concurrency": 12, "buffer": 8},
    ],
)
def test_without_a_secret_sample_turns_are_counted(timeline, method):
    results = timeline(FLAKY, {"rounds": 25}, method | {"privacy": {"noise": 3}})
    used = results.jobs.query("outcome == 'used' and steps > 0")
    together = used.groupby(["client", used["round"] + used["staleness"]]).size()
    assert (together.max() > 1) == (method.get("algorithm") == "fedbuff")
    assert results.runs["epsilon"][0] == pytest.approx(of_turns((together**2).groupby("client").sum().max(), 3))
    if "cohort" in method:
        assert set(used["weight"]) == {1 / method["cohort"]}


@pytest.mark.parametrize("shared", [{"server": {"ingress": "1MB/s"}}, {"costs": {"capacity": 4}}])
def test_a_sample_whose_clients_can_delay_each_other_until_they_are_gone_is_not_amplified(timeline, shared):
    results = timeline(DIURNAL, {"rounds": 10}, POISSON, **shared)
    turns = results.jobs.query("outcome == 'used'")["client"].value_counts().max()
    assert results.runs["epsilon"][0] == pytest.approx(of_turns(turns))
    assert not results.table("privacy")["amplified"].any()
    assert any("epsilon counts turns" in note for note in results.manifest["notes"])
    assert timeline({"count": 9, "compute": 1}, {"rounds": 1}, POISSON, **shared).table("privacy")["amplified"].all()


def test_nor_is_one_whose_clients_share_a_cell(timeline):
    results = timeline(DIURNAL | {"cell": {"backhaul": {"upload": "1MB/s"}}}, {"rounds": 3}, POISSON)
    assert not results.table("privacy")["amplified"].any()


@pytest.mark.parametrize("fault", ["two sums", "two samples", "replies twice", "divides by the replies"])
def test_a_sample_that_is_used_beyond_its_account_is_refused(timeline, fault):
    class Greedy(FedAvg):
        async def step(self, state, fed):
            for _ in range(1 + (fault == "two samples")):
                replies, weights = await self.run_round(state.memory, fed, self.descent(fed, state.x))
            if fault == "replies twice":
                replies, weights = 2 * replies, 2 * weights
            for _ in range(1 + (fault == "two sums")):
                fed.aggregate(replies, [1 / len(replies)] * len(replies) if "divides" in fault else weights)
            return state

    with pytest.raises(fd.InputError, match="exactly one"):
        timeline(FLAKY, {"rounds": 5}, POISSON | {"algorithm": Greedy})


@pytest.mark.parametrize("method", [{}, {"algorithm": "fedbuff", "concurrency": 6, "buffer": 6}])
def test_attackers_do_not_pass_on_an_honest_clients_update(simulate, method):
    fleet = [{"count": 3, "compute": 1}, {"count": 3, "compute": 1, "attack": {"kind": "little_is_enough", "z": 1}}]
    method = method | {"privacy": {"clip": 0.3, "noise": 0}, "batch_size": "full"}
    # With targets of zero, client 0 sends zeros.
    models = [train(simulate, method, linear(y=np.where(OWNER, 1, scale) * Y), fleet=fleet)[1] for scale in (0, 1e3)]
    assert np.linalg.norm(models[0] - models[1]) == pytest.approx(0.3 / 6)
    updates = np.array([0.2 * X[i::6].T @ Y[i::6] / 10 for i in range(1, 6)])
    updates[2:] = updates[2:].mean(0) - updates[2:].std(0, ddof=1)
    np.testing.assert_allclose(models[0], np.minimum(1, 0.3 / np.linalg.norm(updates, axis=1)) @ updates / 6)


@pytest.mark.parametrize("method", [POISSON, {"cohort": 4}, {"algorithm": "fedbuff", "concurrency": 4, "buffer": 3}])
def test_a_budget_is_spent_and_never_exceeded(timeline, method):
    method = method | {"privacy": {"noise": 3}}
    (run,) = timeline(FLAKY, {"epsilon": 4}, method).runs.itertuples()
    assert (run.status, run.reason) == ("budget", "epsilon budget spent")
    assert run.epsilon <= 4 < timeline(FLAKY, {"rounds": run.rounds + 1}, method).runs["epsilon"][0]


@pytest.mark.parametrize("method", [POISSON, {"algorithm": "fedbuff", "concurrency": 4, "buffer": 3}])
def test_the_noise_for_an_epsilon_lasts_exactly_to_the_end(simulate, method):
    results, _ = train(simulate, method | {"privacy": {"epsilon": 3}}, fleet=FLAKY | {"count": 6}, stop={"time": 30})
    assert results.runs["reason"][0] == "time budget spent"
    assert 2.98 < results.runs["epsilon"][0] <= 3
    assert results.table("privacy")["noise"][0] > 1


@pytest.mark.parametrize(
    ("method", "deviation"),
    [
        ({"cohort": 4}, 3 / 4),
        (POISSON | {"deadline": 0.5}, 3 / 4),  # No reply ever comes.
        ({"algorithm": "fedbuff", "concurrency": 6, "buffer": 5}, 3 / 5),
        ({"privacy": {"clip": "adaptive", "initial_clip": 1.5, "noise": 2}}, 3 / 6 / np.sqrt(0.9)),
    ],
)
def test_the_noise_has_its_stated_deviation(simulate, method, deviation):
    method = method | {"lr": 0} | ({} if method.get("privacy") else {"privacy": {"clip": 1.5, "noise": 2}})
    _, model = train(simulate, method, linear(np.ones((6, 20_000)), Y[:6], OWNER[:6]), fleet={"compute": 1})
    assert model.std() == pytest.approx(deviation, rel=0.02)
    assert abs(model.mean()) < 0.03 * deviation


def normalised(inputs, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(10), torch.nn.Linear(10, 1))


@pytest.mark.parametrize(
    "method",
    [
        {},
        {"compression": {"kind": "quantize", "bits": 1, "error_feedback": False}},
        {"secure_aggregation": {"bits": 8}},
        {"algorithm": "fedbuff", "concurrency": 6, "buffer": 6},
    ],
)
def test_one_client_moves_the_model_and_its_buffers_by_no_more_than_the_clip(simulate, method):
    def model(scale, rows):
        """Client 0 has that many rows, scaled. Only the others train without it."""
        keep = (OWNER != 0) | (np.arange(60) < 6 * rows)
        problem = linear((np.where(OWNER == 0, scale, 1)[:, None] * X)[keep], Y[keep], OWNER[keep])
        options = method | {"privacy": {"clip": 0.3, "noise": 0}, "batch_size": "full"}
        results, model = train(simulate, options, problem | {"model": normalised}, fleet={"compute": 1})
        assert results.runs["epsilon"][0] == np.inf
        assert results.model("m", seed=0)["0.running_mean"].any()
        return model

    # Replacing a client's data is taking it out and putting other data in.
    assert 0.1 / 6 < np.linalg.norm(model(1, 10) - model(1e4, 3)) <= 2 * 0.3 / 6


def test_the_sum_is_that_of_clipped_updates_over_the_cohort(simulate):
    updates = np.array([0.2 * X[i::6].T @ Y[i::6] / 10 for i in range(6)])
    clip = np.median(norms := np.linalg.norm(updates, axis=1))
    method = POISSON | {"privacy": {"clip": clip, "noise": 0}, "batch_size": "full"}
    results, model = train(simulate, method, fleet={"compute": [1, 1, 1, 1, 9, 9]}, defaults={"deadline": 2})
    used = results.jobs.query("outcome == 'used'")["client"]
    assert 0 < len(used) < len(results.jobs)
    np.testing.assert_allclose(model, (np.minimum(1, clip / norms) @ np.diag(np.isin(range(6), used)) @ updates) / 4)


def test_an_adaptive_clip_finds_its_quantile_and_its_count_is_noisy(simulate):
    norms = np.sort([np.linalg.norm(0.2 * X[i::6].T @ Y[i::6] / 10) for i in range(6)])
    still = {"batch_size": "full", "server_optimizer": {"kind": "sgd", "lr": 1e-9}}
    privacy = {"clip": "adaptive", "initial_clip": 1e-3, "noise": 0, "quantile": 0.75}
    clips = train(simulate, still | {"privacy": privacy}, rounds=100)[0].table("privacy")["clip"]
    assert clips.iloc[-1] == pytest.approx(norms[4], rel=0.03)
    noisy = train(simulate, {"lr": 0, "privacy": {"clip": "adaptive", "noise": 1}}, rounds=300)[0].table("privacy")
    assert np.log(noisy["clip"]).diff().std() == pytest.approx(0.2 / 6 / 2 / np.sqrt(0.1), rel=0.15)


class Own(fd.Algorithm):
    peeks: bool = False

    async def step(self, state, fed):
        replies = await fed.ask(fd.Selection(np.arange(2)), fd.Descend(state.x, 1, 0.1))
        return fd.State(replies[0].x if self.peeks else state.x + fed.aggregate(replies[::-1], [0.2, 0.8]))


def test_an_own_algorithm_is_private_or_is_refused(simulate):
    assert train(simulate, {"algorithm": Own, "privacy": {}}, rounds=10)[0].runs["epsilon"][0] == pytest.approx(
        of_turns(10)
    )
    for key in ("privacy", "secure_aggregation"):
        with pytest.raises(fd.InputError, match="sees only the sum"):
            train(simulate, {"algorithm": Own, "peeks": True, key: {}})


@pytest.mark.parametrize(
    ("method", "named"),
    [
        *(({"algorithm": name}, name) for name in ("scaffold", "feddyn", "scaffnew")),
        *(({"algorithm": name, "cohort": 2}, name) for name in ("icgm", "saber")),
        ({"algorithm": "fedasync", "concurrency": 2}, "fedasync"),
        *(({"sampler": name, "cohort": 2}, name) for name in ("oort", "power_of_choice", "adaptive", "tiered")),
        ({"combine": "median"}, "median"),
        ({"cohort": 2, "aggregation": "unbiased"}, "1 / cohort"),
        ({"privacy": {"noise": 1, "epsilon": 1}}, "not both"),
        ({"privacy": None}, "would not end"),
    ],
)
def test_what_would_leak_is_refused_by_name(simulate, method, named):
    with pytest.raises(fd.InputError, match=named):
        train(simulate, {"privacy": {}} | method, stop={"epsilon": 5})


def test_the_clip_can_be_tuned_and_the_results_say_what_epsilon_leaves_out(simulate):
    method = {"privacy": {"noise": 0.1}, "tune": {"privacy.clip": [1e-6, 1]}}
    scenario = {"clients": 5, "problem": {"data": "digits"}, "methods": {"m": method}, "stop": {"rounds": 3}}
    results = simulate(scenario | {"tune": {"seeds": 1}})
    assert results.table("tuning").query("chosen")["setting"].item() == '{"privacy.clip": 1}'
    assert any("trials that chose its setting" in note for note in results.manifest["notes"])


def test_a_run_saved_after_every_round_is_the_same(simulate, monkeypatch):
    methods = {
        "poisson": POISSON | {"privacy": {"clip": "adaptive", "epsilon": 20}, "compression": "top_k"},
        "secure": {
            "cohort": 5,
            "privacy": {},
            "secure_aggregation": {"neighbours": 2},
            "deadline": 9,
            "late": "finish",
        },
        "buffered": ROUGH["methods"]["buffered"] | {"privacy": {}},
    }
    scenario = ROUGH | {"methods": methods, "seeds": 1, "stop": {"rounds": 6}}
    unbroken = simulate(scenario)
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", -1)
    assert_same_results(unbroken.folder, simulate(scenario).folder, (*TABLES, "privacy"))
    pd.testing.assert_series_equal(unbroken.runs["epsilon"], simulate(scenario, timing_only=True).runs["epsilon"])
