"""FedAvg and the asynchronous methods against plain NumPy, on softmax regression with exact gradients."""

import numpy as np
import pandas as pd
import pytest

SIZES = [5, 9, 14, 22]
SHARES = np.array(SIZES) / sum(SIZES)
OWNER = np.repeat(range(4), SIZES)
_rng = np.random.default_rng(1)
X, Y = _rng.normal(size=(50, 3)) + OWNER[:, None] / 4, _rng.integers(3, size=50)
L2 = 0.01


@pytest.fixture
def train(simulate, tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y, client=OWNER)
    problem = {"data": {"kind": "npz", "path": tmp_path / "data.npz"}, "l2": L2, "dtype": "float64"}

    def run(method, rounds=6, fleet=None, **options):
        defaults = {"local_steps": 3, "batch_size": "full", "lr": 0.2}
        scenario = {"problem": problem, "fleet": fleet or {"compute": [1, 1.7, 2.3, 3.1]}, "defaults": defaults}
        return simulate(scenario | {"methods": {"m": method}, "stop": {"rounds": rounds}}, **options)

    return run


def final(results):
    model = results.model("m", seed=0)
    return np.column_stack([model["weight"], model["bias"]])


def local(start, client, lr=0.2, steps=3, prox=0.0):
    inputs, w = np.column_stack([X, np.ones(50)])[client == OWNER], start
    for _ in range(steps):
        odds = np.exp(inputs @ w.T)
        errors = odds / odds.sum(1, keepdims=True) - np.eye(3)[Y[client == OWNER]]
        w = w - lr * (errors.T @ inputs / len(inputs) + L2 * w + prox * (w - start))
    return w


def mean_update(w, **options):
    return sum(share * (local(w, client, **options) - w) for client, share in enumerate(SHARES))


def test_sampled_rounds_with_a_decaying_rate(train):
    results = train({"cohort": 2, "lr": {"kind": "inverse", "initial": 0.3}, "prox": 0.5})
    w = np.zeros((3, 4))
    for number, jobs in results.jobs.groupby("round"):
        models = [local(w, client, lr=0.3 / number, prox=0.5) for client in jobs["client"]]
        w = np.average(models, axis=0, weights=SHARES[jobs["client"]])
    np.testing.assert_allclose(final(results), w, atol=1e-12)


@pytest.mark.parametrize("kind", ["momentum", "adam", "yogi"])
def test_server_optimizers(train, kind):
    w, first, second = np.zeros((3, 4)), 0, 1e-6
    for _ in range(6):
        update = mean_update(w)
        first = 0.9 * first + update * (1 if kind == "momentum" else 0.1)
        if kind == "adam":
            second = 0.99 * second + 0.01 * update**2
        else:
            second = second - 0.01 * update**2 * np.sign(second - update**2)
        w = w + 0.05 * (first if kind == "momentum" else first / (np.sqrt(second) + 1e-3))
    np.testing.assert_allclose(final(train({"server_optimizer": {"kind": kind, "lr": 0.05}})), w, atol=1e-12)


def test_top_k_with_error_feedback(train):
    results = train({"compression": {"kind": "top_k", "fraction": 0.25}}, fleet={"upload": "36B/s"})
    w, kept_back = np.zeros((3, 4)), np.zeros((4, 3, 4))
    for _ in range(6):
        wanted = np.array([local(w, client) - w for client in range(4)]) + kept_back
        sent = np.array([np.where(abs(u) >= np.sort(abs(u), axis=None)[-3], u, 0) for u in wanted])
        w, kept_back = w + np.tensordot(SHARES, sent, 1), wanted - sent
    np.testing.assert_allclose(final(results), w, atol=1e-12)
    assert set(results.jobs["bytes_up"]) == {3 * (8 + 4)}
    assert results.runs["time"].item() == 6


@pytest.mark.parametrize(("bits", "feedback"), [(1, True), (2, True), (6, False)])
def test_quantised_training_stays_near_the_uncompressed(train, bits, feedback):
    results = train({"compression": {"kind": "quantize", "bits": bits, "error_feedback": feedback}, "lr": 0.02}, 150)
    assert set(results.jobs["bytes_up"]) == {-(-12 * bits // 8) + 16}
    np.testing.assert_allclose(final(results), final(train({"lr": 0.02}, 150)), atol=0.03)


def test_epochs_set_steps_and_time(train):
    jobs = train({"local_epochs": 2, "batch_size": 4}, 1, {"compute": "1s/sample"}).jobs
    assert jobs["steps"].tolist() == [4, 6, 8, 12]
    assert jobs["end"].tolist() == [10, 18, 28, 44]


def test_partial_work_trains_only_the_steps_done(train):
    results = train({"deadline": 2.5, "partial_work": True}, 1, {"compute": ["0.1s/step"] * 3 + ["1s/step"]})
    models = [local(np.zeros((3, 4)), client, steps=steps) for client, steps in enumerate([3, 3, 3, 2])]
    np.testing.assert_allclose(final(results), np.tensordot(SHARES, models, 1), atol=1e-12)


def test_an_empty_round_keeps_the_model_and_takes_its_time(train):
    results = train({"deadline": 0.5}, 2)
    assert not final(results).any()
    assert results.runs["time"].item() == 1


def arrivals(results):
    return results.jobs.query("outcome == 'used'").sort_values("end").itertuples()


def test_fedasync(train):
    results, versions = train({"algorithm": "fedasync", "concurrency": 3}, 12), [np.zeros((3, 4))]
    for job in arrivals(results):
        mix = 0.6 / np.sqrt(len(versions) - job.round + 1)
        versions.append((1 - mix) * versions[-1] + mix * local(versions[job.round - 1], job.client))
    np.testing.assert_allclose(final(results), versions[-1], atol=1e-12)


def test_fedbuff(train):
    results = train({"algorithm": "fedbuff", "concurrency": 4, "buffer": 3}, fleet={"compute": [1, 1.71, 2.33, 3.19]})
    versions, buffer = [np.zeros((3, 4))], []
    for job in arrivals(results):
        start = versions[job.round - 1]
        buffer.append((local(start, job.client) - start) / np.sqrt(1 + len(versions) - job.round))
        if len(buffer) == 3:
            versions.append(versions[-1] + np.mean(buffer, axis=0))
            buffer = []
    np.testing.assert_allclose(final(results), versions[-1], atol=1e-12)


@pytest.mark.parametrize(
    "method", [{"cohort": 2, "compression": "top_k"}, {"algorithm": "fedbuff", "concurrency": 2, "buffer": 2}]
)
def test_timing_only_gives_the_same_timeline(train, method):
    fleet = {"compute": {"kind": "exponential", "mean": "1s/sample", "per": "job"}, "upload": "1kB/s"}
    fleet["dropout"] = {"probability": 0.2}
    pd.testing.assert_frame_equal(train(method, 20, fleet).jobs, train(method, 20, fleet, timing_only=True).jobs)
