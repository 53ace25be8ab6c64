"""time_aware: a hand-worked run, its fixed point, and its three rules."""

from collections import Counter

import numpy as np
import pytest
import torch

from fedsim_des.algorithms.time_aware.absentees import Absentees
from fedsim_des.algorithms.time_aware.method import TimeAware
from fedsim_des.testing import check_algorithm

TIMING = {"algorithm": "time_aware", "without": ["importance"]}


@pytest.fixture
def regression(simulate, tmp_path):
    """Runs on least squares with exact gradients, and gives the results and the final weights."""

    def run(x, y, client, fleet, stop, **method):
        np.savez(tmp_path / "rows.npz", x=x, y=y, client=client)
        data = {"kind": "npz", "path": tmp_path / "rows.npz"}
        problem = {"data": data, "model": {"kind": "linear", "bias": False}, "dtype": "float64"}
        method = {"algorithm": "time_aware", "batch_size": "full"} | method
        results = simulate({"problem": problem, "fleet": fleet, "stop": stop, "methods": {"m": method}})
        return results, results.model("m")["weight"].numpy().ravel()

    return run


def two_camps(fast, slow, steepness):
    """Clients of unequal sizes and curvatures. The slow ones, which come last, have their optima far off."""
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(fast + slow), rng.integers(6, 14, fast + slow))
    is_slow = client[:, None] >= fast
    x = rng.normal(size=(len(client), 3)) * np.where(is_slow, 1, 1 / steepness)
    y = (x * (rng.normal(size=(fast + slow, 3))[client] + 10 * is_slow)).sum(axis=1)
    return x, y, client


def test_two_rounds_by_hand(regression):
    # The losses are (w - 2)^2 and (w - 6)^2, and a step at rate 1/4 halves the distance to where it is heading.
    # Round 1 ends at y = 1.5 and 4.5, so z = 3, c_i = -3 and -9, and c = -6.
    # Round 2 starts at 3 + 1.5 and heads for 2 - 1.5 and 6 - 4.5, so y = 1.5 and 2.25. Then z = 3 + (0 + 0.75) / 2,
    # and the model takes 9/10 of that move.
    rows = np.ones((2, 1)), np.array([2.0, 6.0]), np.arange(2)
    _, found = regression(*rows, {"compute": "1s"}, {"rounds": 2}, cohort=2, local_steps=2, lr=0.25)
    assert found == pytest.approx([3 + 0.9 * 0.375])


def test_with_one_step_and_everyone_in_step_it_is_gradient_descent(regression):
    x, y, client = two_camps(3, 1, 1)
    x, y, client = (rows[np.r_[tuple(np.flatnonzero(client == i)[:6] for i in range(4))]] for rows in (x, y, client))
    expected = np.zeros(3)
    for _ in range(6):
        expected -= 0.3 * 2 * x.T @ (x @ expected - y) / len(y)
    options = {"cohort": 4, "lr": 0.3, "without": ["averaging", "restarts"]}
    assert regression(x, y, client, {"compute": "1s"}, {"rounds": 6}, **options)[1] == pytest.approx(expected)


def test_clients_that_never_come_online_do_not_slow_it(regression):
    x, y, client = two_camps(3, 9, 1)
    here, away = {"count": 3, "compute": "1s"}, {"availability": {"kind": "windows", "online": [["10h", None]]}}
    options = {"stop": {"rounds": 6}, "cohort": 3, "local_steps": 3, "lr": 0.05}
    _, alone = regression(x[client < 3], y[client < 3], client[client < 3], [here], **options)
    assert regression(x, y, client, [here, away], **options)[1] == pytest.approx(alone)


FLAKY = {"dropout": {"probability": 0.3}, "availability": {"kind": "markov", "mean_online": 60, "mean_offline": 15}}


@pytest.mark.parametrize(
    ("fast", "slow", "cohort", "steepness", "trouble", "rounds"),
    [(8, 4, 4, 1, {}, 400), (8, 4, 4, 2, FLAKY, 600), (1, 1, 2, 2, {}, 700)],
)
def test_it_finds_the_true_optimum_though_the_slow_clients_want_another(
    regression, fast, slow, cohort, steepness, trouble, rounds
):
    x, y, client = two_camps(fast, slow, steepness)
    fleet = [{"count": fast, "compute": "1s", **trouble}, {"count": slow, "compute": "10s", **trouble}]
    _, found = regression(x, y, client, fleet, {"rounds": rounds}, cohort=cohort, local_steps=5, lr=0.1)
    assert found == pytest.approx(np.linalg.lstsq(x, y)[0], abs=1e-5)


def test_without_the_correction_it_does_not(regression):
    x, y, client = two_camps(8, 4, 1)
    fleet = [{"count": 8, "compute": "1s"}, {"count": 4, "compute": "10s"}]
    options = {"cohort": 4, "local_steps": 5, "lr": 0.1, "without": ["correction"]}
    _, found = regression(x, y, client, fleet, {"rounds": 100}, **options)
    assert np.linalg.norm(found - np.linalg.lstsq(x, y)[0]) > 1


def test_damping_holds_a_far_slower_steeper_client(regression):
    x, y, client = two_camps(1, 1, 3)
    fleet, optimum = {"compute": ["1s", "40s"]}, np.linalg.lstsq(x, y)[0]

    def error(*without):
        options = {"cohort": 2, "local_steps": 5, "lr": 0.1, "without": ["restarts", *without]}
        return np.linalg.norm(regression(x, y, client, fleet, {"rounds": 500}, **options)[1] - optimum)

    assert error() < 1 < error("damping")


def test_a_correction_that_runs_away_is_discarded(simulate):
    scenario = {
        "clients": 20,
        "problem": {"data": "digits", "model": {"kind": "mlp", "hidden": [16, 16]}, "partition": "classes"},
        "fleet": {"compute": {"kind": "exponential", "mean": "1s"}},
        "defaults": {"algorithm": "time_aware", "cohort": 4, "local_steps": 10, "batch_size": 8, "lr": 0.3},
        "methods": {"leashed": {}, "free": {"without": ["restarts"]}},
        "stop": {"rounds": 120},
    }
    results = simulate(scenario)
    final = results.metrics.groupby("method")["train_loss"].last()
    assert final["leashed"] < 0.5
    assert not final["free"] < 1


def test_corrections_that_outgrow_plain_jobs_cut_the_rate(regression):
    # A plain job moves 1 - (1 - 2 lr)^10, and c_i tends to 2, so the cap is a tenth of that move, or half the rate.
    rows = np.ones((2, 1)), np.array([-1.0, 1.0]), np.arange(2)
    works = []

    class Watched(TimeAware):
        def _job(self, state, fed, client):
            works.append(super()._job(state, fed, client))
            return works[-1]

    for lr, last in ((0.05, 0.05), (0.15, 0.0972), (0.4, 0.2)):
        regression(*rows, {"compute": "1s"}, {"rounds": 100}, algorithm=Watched, cohort=2, local_steps=10, lr=lr)
        assert works[-1].lr == pytest.approx(last, rel=1e-2)


def test_it_keeps_the_cohort_busy_and_pays_for_one_vector_each_way(timeline):
    fleet = {"compute": {"kind": "exponential", "mean": "1s"}, "upload": "0.1s", "dropout": {"probability": 0.2}}
    results = timeline(fleet, {"time": "60s"}, TIMING | {"cohort": 5}, clients=30)
    jobs = results.jobs
    busy = [((jobs["start"] <= time) & (time < jobs["end"])).sum() for time in jobs["start"]]
    assert set(busy) == {5}
    assert set(jobs.query("outcome == 'used'")[["bytes_down", "bytes_up"]].stack()) == {1e6}
    assert set(results.contacts["strategy"]) == {"arbitrary"}
    assert results.runs["cost"].item() == jobs["start"].nunique()


def test_turns_follow_a_speed_reversal(timeline):
    def group(before, after):
        return {"share": 0.5, "compute": "1s", "speed": {"kind": "steps", "points": [[0, before], [1000, after]]}}

    jobs = timeline([group(1, 1 / 9), group(1 / 9, 1)], {"time": "2500s"}, TIMING | {"cohort": 2}, clients=40).jobs
    first_half = jobs["client"] < 20
    # Nine times as fast earns three times the turns.
    assert first_half[jobs["start"].between(300, 1000)].mean() == pytest.approx(0.75, abs=0.06)
    assert first_half[jobs["start"] > 1700].mean() == pytest.approx(0.25, abs=0.06)


def test_a_stalled_job_is_given_up_and_a_slow_one_gets_through_in_the_end(timeline):
    fleet = [{"count": 6, "compute": "1s"}, {"count": 1, "compute": "20s"}, {"count": 1, "upload": "0Mbit/s"}]
    jobs = timeline(fleet, {"time": "300s"}, TIMING | {"cohort": 3}).jobs
    waits = (jobs["end"] - jobs["start"]).groupby(jobs["client"]).agg(list)
    assert waits[6][:2] == pytest.approx([5, 20])
    assert waits[7][0] == pytest.approx(5)
    assert waits[7][1] >= 30
    assert set(jobs.query("client == 7")["outcome"]) <= {"late", "unfinished"}


def test_clients_with_no_delays_do_not_shut_the_others_out(timeline):
    fleet = [{"count": 4}, {"count": 2, "compute": "1s"}]
    jobs = timeline(fleet, {"rounds": 1500}, TIMING | {"cohort": 1}).jobs
    assert set(jobs.query("outcome == 'used'")["client"]) == set(range(6))


def test_a_fleet_that_stalls_for_good_ends_the_run(timeline):
    fleet = {"compute": "1s", "speed": {"kind": "steps", "points": [[0, 1], [10, 0]]}}
    assert timeline(fleet, {"rounds": 100}, TIMING | {"cohort": 2}, clients=4).runs["status"].item() == "stalled"


@pytest.mark.parametrize("clients", [300, 100_000])
def test_new_clients_come_first(timeline, clients):
    jobs = timeline({"compute": "1s"}, {"rounds": 10}, TIMING | {"cohort": 20}, clients=clients).jobs
    assert len(jobs) == 200
    assert jobs["client"].nunique() >= 195


@pytest.mark.parametrize(
    "options", [{"local_epochs": 1}, {"without": ["importance", "folding"]}, {"without": ["times", "averaging"]}]
)
def test_the_contract(options):
    check_algorithm("time_aware", **options)


def leaving(stay, leave, after):
    windows = {"kind": "windows", "online": [[0, after]]}
    return [{"count": stay, "compute": "1s"}, {"count": leave, "compute": "1s", "availability": windows}]


def test_a_departed_gradient_is_followed_until_its_loss_is_used_up(regression):
    # The client that stays has a loss of 0 everywhere. The other leaves with (w - 2)^2 = 4 and a slope of -4 at w = 0.
    # That line has fallen by twice 4 at w = 2. A round closes the gap by about 0.4 (gap / 2)^2, which leaves 1 / 15.
    rows = np.array([[0.0], [1.0]]), np.array([0.0, 2.0]), np.arange(2)
    options = {"fleet": leaving(1, 1, "1.5s"), "stop": {"rounds": 150}, "cohort": 2, "lr": 0.1}
    assert regression(*rows, **options, without=["restarts"])[1] == pytest.approx([2 - 1 / 15], abs=0.015)
    assert regression(*rows, **options, without=["restarts", "fading"])[1] > 20


def lowered(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs, targets, reduction="none") - 100


def test_it_keeps_what_it_learnt_from_clients_that_left(simulate):
    scenario = {
        "problem": {"data": "digits", "partition": "classes"},
        "fleet": leaving(6, 18, "20s"),
        "seeds": 3,
        "defaults": {"local_steps": 10, "batch_size": 16, "lr": 0.1},
        "methods": {"time_aware": {"cohort": 6}, "fedbuff": {"concurrency": 6, "buffer": 6}},
        "stop": {"time": "200s"},
        "evaluate": {"every": "20s", "metrics": ["test_accuracy"]},
    }
    accuracy = simulate(scenario).metrics.groupby(["method", "seed"])["test_accuracy"]
    last, peak = (each.groupby("method").mean() for each in (accuracy.last(), accuracy.max()))
    assert last["time_aware"] >= max(peak["time_aware"] - 0.03, last["fedbuff"])


def test_a_constant_in_the_loss_changes_nothing(simulate):
    def model(**loss):
        problem = {"data": "digits", "dtype": "float64", **loss}
        scenario = {"problem": problem, "fleet": leaving(2, 6, "4s"), "stop": {"rounds": 30}}
        return simulate(scenario | {"methods": {"time_aware": {"cohort": 2, "lr": 0.5}}}).model("time_aware")["weight"]

    assert model(loss=lowered).numpy() == pytest.approx(model().numpy(), abs=1e-8)


def test_a_round_weighs_a_few_absentees_however_many_there_are(simulate, monkeypatch):
    weighed, weigh = Counter(), Absentees._weigh
    monkeypatch.setattr(Absentees, "_weigh", lambda *given: weighed.update([given[1].round]) or weigh(*given))
    scenario = {"problem": {"data": "digits"}, "fleet": leaving(2, 198, "50s"), "stop": {"rounds": 70}}
    simulate(scenario | {"methods": {"time_aware": {"cohort": 2}}})
    assert 8 <= max(weighed.values()) <= 10


@pytest.mark.parametrize("method", [TIMING | {"cohort": 3}, {"algorithm": "fedasync", "concurrency": 3}])
def test_a_client_whose_reply_waits_gets_no_second_job(timeline, method):
    fleet, server = {"compute": {"kind": "exponential", "mean": "1s"}}, {"aggregation_time": "2s"}
    jobs = timeline(fleet, {"rounds": 30}, method, clients=4, server=server).jobs.sort_values("start")
    applied = (jobs["round"] + jobs["staleness"]).groupby(jobs["client"]).shift()
    assert applied.notna().sum() > 20
    assert not (jobs["round"] < applied).any()


def test_dead_links_leave_half_the_places_to_the_others(timeline):
    dead = {"kind": "steps", "points": [[0, "1Gbit/s"], [20, "0Mbit/s"]]}
    fleet = [{"count": 20, "compute": "1s"}, {"count": 20, "compute": "1s", "upload": dead}]
    method = {"algorithm": "time_aware", "cohort": 10, "without": ["importance"]}
    assert timeline(fleet, {"time": "300s"}, method).runs["rounds"].item() > 0.45 * 300
