"""Long timing-only runs against closed forms and invariants."""

import numpy as np
import pandas as pd
import pytest

ROUGH_FLEET = {
    "compute": {"kind": "lognormal", "median": 1, "sigma": 1, "per": "job"},
    "upload": {"kind": "lognormal", "median": "8Mbit/s", "sigma": 0.5},
    "stragglers": {"probability": 0.1, "slowdown": 4},
    "dropout": {"probability": 0.1},
    "availability": {"kind": "windows", "online": [[0, 20]], "period": 25},
}


def within_four_errors(sample, expected):
    return abs(sample.mean() - expected) < 4 * sample.std() / np.sqrt(len(sample))


def test_mean_round_time_of_draws_with_replacement(timeline):
    times, q, draws = np.array([1, 2, 4, 8, 16]), np.array([0.4, 0.3, 0.15, 0.1, 0.05]), 3
    method = {"cohort": draws, "sampler": {"kind": "fixed", "probabilities": q.tolist()}}
    contacts = timeline({"compute": times.tolist()}, {"rounds": 4000}, method, clients=5).contacts
    expected = np.diff(np.cumsum(q) ** draws, prepend=0) @ times
    assert within_four_errors(contacts["end"] - contacts["start"], expected)


def test_the_slowest_of_k_exponentials_is_harmonic(timeline):
    fleet = {"compute": {"kind": "exponential", "mean": 2, "per": "job"}}
    contacts = timeline(fleet, {"rounds": 2000}, {"cohort": 6}, clients=50).contacts
    assert within_four_errors(contacts["end"] - contacts["start"], 2 * sum(1 / k for k in range(1, 7)))


def test_fedbuff_obeys_littles_law(timeline):
    fleet = {"compute": {"kind": "exponential", "mean": 2, "per": "job"}}
    results = timeline(fleet, {"time": 1000}, {"algorithm": "fedbuff", "concurrency": 12, "buffer": 4}, clients=50)
    arrivals, expected = 4 * results.runs["rounds"].item(), 12 / 2 * 1000
    assert abs(arrivals - expected) < 4 * np.sqrt(expected)
    assert results.runs["mean_concurrency"].item() == pytest.approx(12)


@pytest.mark.parametrize("sampler", ["uniform", "weighted", {"kind": "uniform", "replacement": True}])
@pytest.mark.parametrize(
    "method",
    [
        {"cohort": 4, "deadline": 3, "late": "finish", "over_selection": 1.5},
        {"algorithm": "fedbuff", "concurrency": 6, "buffer": 4},
        {"algorithm": "fedasync", "concurrency": 8},
    ],
)
def test_no_client_has_two_jobs_and_the_books_balance(timeline, method, sampler):
    server = {"ingress": "20Mbit/s", "detect_after": 0.5, "aggregation_time": 0.05}
    results = timeline(ROUGH_FLEET, {"time": 150}, method | {"sampler": sampler}, clients=8, server=server)
    jobs, run = results.jobs.sort_values("start"), results.runs.iloc[0]
    assert not (jobs["start"] < jobs.groupby("client")["end"].shift()).any()
    assert jobs["bytes_down"].sum() + jobs["bytes_up"].sum() == pytest.approx(run["bytes"])
    assert (jobs.query("outcome == 'used'")["bytes_up"] == 1e6).all()
    assert results.contacts["cost"].sum() == run["cost"]
    assert results.contacts["clients"].sum() == len(jobs)


def test_methods_meet_the_same_draws_for_the_same_job(simulate):
    methods = {"sync": {"cohort": 3}, "async": {"algorithm": "fedasync", "concurrency": 5}}
    fleet = {key: ROUGH_FLEET[key] for key in ("compute", "stragglers", "dropout")}
    jobs = simulate({"clients": 6, "fleet": fleet, "methods": methods, "stop": {"time": 300}}, timing_only=True).jobs
    jobs = jobs.sort_values("start").query("end < 300")
    jobs = jobs.assign(number=jobs.groupby(["method", "client"]).cumcount(), took=jobs["end"] - jobs["start"])
    paired = jobs.pivot_table(index=["client", "number"], columns="method", values="took").dropna()
    assert len(paired) > 100
    np.testing.assert_allclose(paired["sync"], paired["async"], atol=1e-8)


@pytest.mark.parametrize("method", [{"cohort": 3, "deadline": 4}, {"algorithm": "fedbuff", "concurrency": 4}])
def test_nothing_before_a_change_depends_on_it(timeline, method):
    def past(later_rate):
        upload = {"kind": "steps", "points": [[0, "8Mbit/s"], [40, later_rate]]}
        jobs = timeline(ROUGH_FLEET | {"upload": upload}, {"time": 80}, method, clients=8).jobs
        return jobs.query("end < 40").sort_values(["contact", "client"], ignore_index=True)

    columns = ["client", "start", "compute_end", "end"]
    pd.testing.assert_frame_equal(past("1kbit/s")[columns], past("1Gbit/s")[columns])
