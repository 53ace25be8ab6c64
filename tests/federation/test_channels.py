"""What channels do to bytes, time and numbers, against plain transcriptions."""

import numpy as np
import pytest
import torch

import fedsim_des as fd
from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.layout import Layout
from fedsim_des.federation.compression import Cast
from fedsim_des.testing import ContractError, check_algorithm, check_channel

RNG = np.random.default_rng(0)
X, Y, OWNER = RNG.normal(size=(60, 10)), RNG.normal(size=60), np.arange(60) % 3
PROBLEM = {"data": {"x": X, "y": Y, "client": OWNER}, "model": {"kind": "linear", "bias": False}, "dtype": "float64"}
TOP_2 = {"kind": "top_k", "fraction": 0.2}


def gradient(client, x):
    rows = client == OWNER
    return 2 * X[rows].T @ (X[rows] @ x - Y[rows]) / rows.sum()


def top_2(vector):
    return np.where(abs(vector) >= np.sort(abs(vector))[-2], vector, 0)


def train(simulate, method, rounds=6, **scenario):
    results = simulate({"problem": PROBLEM, "methods": {"m": method}, "stop": {"rounds": rounds}} | scenario)
    return results, results.model("m", seed=0)["weight"].numpy().ravel()


def test_fedbuff_with_top_k_keeps_each_clients_error(simulate):
    method = {"algorithm": "fedbuff", "concurrency": 3, "buffer": 2, "batch_size": "full", "compression": TOP_2}
    results, found = train(simulate, method, fleet={"compute": [1, 1.7, 4.1]})
    models, owed = [np.zeros(10)], np.zeros((3, 10))
    used = results.jobs.query("outcome == 'used'").sort_values("end")
    for start in range(0, len(used), 2):
        x = models[-1].copy()
        for job in used[start : start + 2].itertuples():
            owed[job.client] -= 0.1 * gradient(job.client, models[job.round - 1])
            x += (sent := top_2(owed[job.client])) / np.sqrt(1 + job.staleness) / 2
            owed[job.client] -= sent
        models.append(x)
    np.testing.assert_allclose(found, models[-1], atol=1e-12)
    assert set(used["bytes_up"]) == {2 * (8 + 4)}


def test_a_client_that_missed_downloads_gets_each_difference_or_the_whole_model(simulate):
    results, found = train(simulate, {"cohort": 1, "batch_size": "full", "download_compression": TOP_2}, rounds=40)
    x, shared, last, sizes = np.zeros(10), np.zeros(10), {}, []
    for job in results.jobs.itertuples():
        shared = shared + top_2(x - shared)
        sizes.append(min(80, 24 * (job.round - last.get(job.client, -99))))
        x, last[job.client] = x - 0.1 * gradient(job.client, shared), job.round
    np.testing.assert_allclose(found, x, atol=1e-12)
    np.testing.assert_allclose(results.jobs["bytes_down"], sizes)
    assert set(sizes) == {24, 48, 72, 80}


def test_a_lost_download_is_sent_again(timeline):
    fleet = {"count": 1, "compute": 1, "dropout": {"probability": 0.5}}
    jobs = timeline(fleet, {"rounds": 60}, {"download_compression": {"kind": "top_k", "fraction": 0.05}}).jobs
    known = jobs["round"].where(jobs["outcome"] == "used").ffill().shift()
    np.testing.assert_allclose(jobs["bytes_down"], np.fmin(1e6, 1e5 * (jobs["round"] - known)))


def test_scaffold_compresses_what_travels_and_not_what_a_client_holds(simulate):
    method = {"algorithm": "scaffold", "batch_size": "full", "compression": "cast", "download_compression": "cast"}
    results, found = train(simulate, method)

    def half(vector):
        return vector.astype(np.float16).astype(float)

    x, variates = np.zeros(10), np.zeros((3, 10))
    for _ in range(6):
        c = variates.mean(0)
        updates = np.array([half(-0.1 * (gradient(i, half(x)) + half(c) - variates[i])) for i in range(3)])
        x, variates = x + updates.mean(0), variates - c - updates / 0.1
    np.testing.assert_allclose(found, x, atol=1e-12)
    assert results.jobs[["bytes_down", "bytes_up"]].drop_duplicates().to_numpy().tolist() == [[40, 20]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cast_rounds_as_torch_does(dtype):
    vector = (RNG.normal(size=5000) * 10.0 ** RNG.integers(-6, 4, 5000)).astype("f4")
    vector[:3] = 0, 1 + 2**-8, 1 + 3 * 2**-8
    expected = torch.from_numpy(vector).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(Cast(dtype=dtype).compress(vector, RNG), expected, strict=True)


@pytest.mark.parametrize("kind", sorted(kind for kind, code in Algorithm.kinds.items() if not code.is_baseline))
def test_every_algorithm_keeps_its_promises_through_channels(kind):
    channels = {"compression": "cast", "download_compression": {"kind": "top_k", "fraction": 0.3}}
    check_algorithm(kind, scenario={"stop": {"rounds": 6}}, **channels)


class Slow(fd.Channel):
    def size(self, size, layout):
        return size / 4

    def seconds(self, layout):
        return 0.5, 0.125

    def apply(self, message, state, rng):
        return message


def test_a_channels_bytes_and_seconds_set_the_clock(timeline):
    jobs = timeline({"count": 2, "compute": 1, "upload": "1MB/s"}, {"rounds": 2}, {"compression": Slow}).jobs
    # 0.5 s to encode, 1 s to compute and 0.25 s to upload; then the server decodes two replies.
    assert jobs[["start", "end"]].to_numpy().tolist() == [[0, 1.75]] * 2 + [[2, 3.75]] * 2


class Frozen(fd.Channel):
    def apply(self, message, state, rng):
        update = message.vectors["update"].copy()
        message.layout.split(update)["1.bias"][:] = 0
        return fd.Message({"update": update}, 0 * message.buffers, message.layout, message.client)


def normed(input_shape, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(10, momentum=1.0), torch.nn.Linear(10, outputs))


def test_a_channel_sees_the_buffers_and_the_parameters_names(simulate):
    scenario = {"problem": PROBLEM | {"model": normed}, "stop": {"rounds": 2}}
    results = simulate(scenario | {"methods": {"frozen": {"compression": Frozen}, "still": {"lr": 0}}})
    frozen, still = results.model("frozen", seed=0), results.model("still", seed=0)
    assert not frozen["0.running_mean"].any()
    assert frozen["1.bias"] == still["1.bias"]
    assert (frozen["1.weight"] != still["1.weight"]).all()


def test_fedasync_mixes_buffers_in_by_alpha(simulate):
    method = {"algorithm": "fedasync", "concurrency": 3, "alpha": 0.25, "batch_size": "full"}
    scenario = {"problem": PROBLEM | {"model": normed}, "fleet": {"compute": [1, 5, 5]}, "stop": {"rounds": 2}}
    mean = simulate(scenario | {"methods": {"m": method}}).model("m", seed=0)["0.running_mean"]
    np.testing.assert_allclose(mean, (1 - 0.75**2) * X[OWNER == 0].mean(0))


class Pair(fd.Algorithm):
    compression: float = 0.5

    def combine(self, replies):
        return np.mean([reply.gradients[1] for reply in replies], axis=0)

    async def step(self, state, fed):
        replies = await fed.ask(fed.random(3), fd.Gradient((state.x, state.x)), down=1, up=self.compression)
        return fd.State(state.x - 0.1 * self.combine(replies))


def test_a_users_own_names_are_not_taken_for_seams(simulate):
    results, found = train(simulate, {"algorithm": Pair, "compression": 0.25}, rounds=1)
    np.testing.assert_allclose(found, -0.1 * np.mean([gradient(i, np.zeros(10)) for i in range(3)], axis=0))
    assert set(results.jobs["bytes_up"]) == {20}


def test_points_that_are_not_sent_cannot_be_compressed(simulate):
    with pytest.raises(fd.InputError, match="does not send"):
        train(simulate, {"algorithm": Pair, "download_compression": "cast"})


class InPlace(fd.Compression):
    def vector_bytes(self, layout):
        return layout.size

    def compress(self, vector, rng):
        vector[::2] = 0
        return vector


def test_the_contract_passes_a_sound_channel_and_names_a_broken_promise():
    check_channel(Slow)
    with pytest.raises(ContractError, match="in place"):
        check_channel(InPlace)


def test_a_layout_splits_a_vector_by_name():
    parts = Layout({"a": (2, 2), "b": (), "c": (1,)}, 4).split(np.arange(6))
    assert {name: part.tolist() for name, part in parts.items()} == {"a": [[0, 1], [2, 3]], "b": 4, "c": [5]}
