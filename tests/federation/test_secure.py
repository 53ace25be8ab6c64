"""Secure aggregation against its published expansion and timelines worked by hand."""

import numpy as np
import pytest

import fedsim_des as fd
from fedsim_des.core.layout import Layout
from fedsim_des.federation.secure import KEY, SecureAggregation, holders
from tests.federation.test_channels import train

FREE = {"key_agreement": 0, "client_masking": "1e9GB/s", "server_masking": "1e9GB/s"}


def test_the_bytes_are_those_of_bonawitz_et_al(timeline):
    n, m = 2**10, 2**20
    results = timeline({"count": n, "compute": 1}, {"rounds": 1}, {"secure_aggregation": {}}, payload=4 * m)
    each = results.runs["bytes"][0] / n - 4 * m  # The paper leaves out the model's download.
    assert 8 * each == 256 * (7 * n - 4) + m * 26
    assert round(each / (2 * m), 2) == 1.73


def test_the_expansion_of_the_papers_larger_case():
    n, layout = 2**14, Layout({"weight": (2**24,)}, 2)
    setting = type("Setting", (), {"layout": layout, "payload": layout.bytes})
    assert round((SecureAggregation().masked_bytes(n, setting) + KEY * (7 * n - 4)) / layout.bytes, 2) == 1.98


def by_hand(timeline, **options):
    """Three clients on links of 32 B/s, so a key takes 1 s. The third is too slow for the deadline."""
    fleet = {"count": 3, "compute": [5, 7, 900], "download": "32B/s", "upload": "32B/s", "latency": 0.5}
    secure = {"bits": 14, "key_agreement": 1, "client_masking": "64B/s", "server_masking": "16B/s"} | options
    method = {"deadline": 40, "secure_aggregation": secure}
    return timeline(fleet | {"transport": "ideal"}, {"rounds": 1}, method, payload=128)


def test_a_round_recovers_from_a_dropout(timeline):
    results = by_hand(timeline)
    # Keys: 1 s of latency and 2 up. Shares: 1 + 4 down + 2 agreements + 4 up. Training waits for the deadline.
    # Unmasking: 1 + 3 shares up.
    assert results.contacts["end"].tolist() == [3, 14, 54, 58]
    assert results.contacts["clients"].tolist() == [3, 3, 3, 2]
    # 32 values of 14 + 2 bits are 64 B. 1 + (4 shares + 4 of the model) + 2 agreements + 3 masks + compute + 2 up.
    trained = results.jobs.query("steps > 0")
    assert trained["end"].tolist() == [14 + 21, 14 + 23, 54]
    assert trained["outcome"].tolist() == ["used", "used", "late"]
    # The server removes the 2 survivors' own masks, and the 2 that they share with the third, at 4 s each.
    assert results.runs["time"][0] == 58 + 16


def test_only_the_training_job_starts_up_and_may_drop_out_by_chance(timeline):
    fleet = {"count": 20, "compute": 1, "overhead": 10, "dropout": {"probability": 0.2}}
    results = timeline(fleet, {"rounds": 5}, {"secure_aggregation": FREE})
    assert results.runs["time"][0] == pytest.approx(5 * 11)
    assert set(results.jobs.query("outcome == 'dropped'")["steps"]) == {1}


def test_below_the_threshold_the_round_is_lost(timeline, simulate):
    results = by_hand(timeline, threshold=3)
    assert results.runs["time"][0] == 54
    assert set(results.jobs["outcome"]) == {"late"}
    assert results.table("secure_sums")[["clients", "left", "summed"]].to_numpy().tolist() == [[3, 2, 0]]
    method = {"deadline": 2, "secure_aggregation": {"threshold": 1}}
    assert not train(simulate, method, fleet={"compute": [1, 1, 3]})[1].any()


def test_neighbours_bound_the_traffic_and_each_needs_its_own_threshold(timeline):
    secure = {"neighbours": 4} | FREE
    jobs = timeline({"count": 50, "compute": 1}, {"rounds": 1}, {"secure_aggregation": secure}).jobs
    assert (jobs["bytes_down"] + jobs["bytes_up"]).sum() / 50 == 1e6 + 250_000 * 22 / 8 + KEY * (7 * 4 + 3)
    present = np.random.default_rng(0).random(11) < 0.6
    assert holders(present, 4).tolist() == [present[np.arange(i - 2, i + 3) % 11].sum() for i in range(11)]


@pytest.mark.parametrize("method", [{}, {"algorithm": "gd"}])
@pytest.mark.parametrize(("threshold", "sums"), [(None, [10, 9, 2]), (4, [10, 7, 4])])
def test_capacity_leaves_nobody_in_a_contact_too_small_to_unmask(timeline, method, threshold, sums):
    method = method | {"secure_aggregation": {"threshold": threshold}}
    results = timeline({"count": 21, "compute": 1}, {"rounds": 1}, method, costs={"capacity": 10})
    assert results.table("secure_sums")["summed"].tolist() == sums


def test_a_server_with_too_few_clients_waits_for_more(timeline):
    fleet = {"count": 4, "compute": 60, "availability": {"kind": "diurnal", "share": 0.2}}
    runs = timeline(fleet, {"time": "48h"}, {"cohort": 3, "secure_aggregation": {"threshold": 2}}).runs
    assert runs["reason"][0] == "time budget spent"


def test_rounding_is_unbiased_and_within_a_step(simulate):
    _, plain = train(simulate, {"batch_size": "full"}, rounds=1)
    _, rounded = train(simulate, {"batch_size": "full", "secure_aggregation": {"bits": 8, "range": 1}}, rounds=1)
    assert 0 < abs(rounded - plain).max() < 1 / 127
    np.testing.assert_allclose(rounded * 127 * 3, np.rint(rounded * 127 * 3), atol=1e-9)
    draws = SecureAggregation(bits=2, range=1).rounded(np.full(10_000, 0.3), np.random.default_rng(0))
    assert (set(draws), draws.mean()) == ({0, 1}, pytest.approx(0.3, abs=0.02))


@pytest.mark.parametrize(("bits", "norm", "kept"), [(16, 0.02, 0.99), (8, 0.02, 0.95), (8, 1, 0.33), (2, 1, 0)])
def test_rounding_under_privacy_keeps_the_clip_and_the_small_entries(bits, norm, kept):
    rng = np.random.default_rng(0)
    vector = rng.normal(size=200_000)
    vector *= norm / np.linalg.norm(vector)
    rounded = SecureAggregation(bits=bits).rounded_within(vector, 1, rng)
    assert np.linalg.norm(rounded) <= 1
    assert kept <= rounded @ vector / norm**2 < 1.05
    np.testing.assert_allclose(levels := rounded * (2 ** (bits - 1) - 1), np.rint(levels), atol=1e-9)


def test_gd_is_one_secure_sum_unless_a_client_could_be_left_over(simulate, timeline):
    method = {"algorithm": "gd", "secure_aggregation": {"bits": 32}}
    results, model = train(simulate, method, rounds=2)
    np.testing.assert_allclose(model, train(simulate, {"algorithm": "gd"}, rounds=2)[1], atol=1e-7)
    assert len(results.contacts) == 8
    with pytest.raises(fd.InputError, match="with `dropout`"):
        timeline({"count": 5, "compute": 1, "dropout": {"probability": 0.1}}, {"rounds": 1}, method)
    with pytest.raises(fd.InputError, match="contact of 1"):
        timeline({"count": 5, "compute": 1}, {"rounds": 1}, method, costs={"capacity": 2})


class Picky(fd.Algorithm):
    async def step(self, state, fed):
        replies = await fed.ask(fed.everyone(), fd.Descend(state.x, 1, 0.1))
        return fd.State(state.x + fed.aggregate(replies[:1], [1]))


@pytest.mark.parametrize(
    ("method", "named"),
    [
        ({"algorithm": "fedbuff", "concurrency": 2}, "fedbuff"),
        ({"algorithm": "scaffold"}, "scaffold"),
        ({"algorithm": Picky}, "one sum for each contact"),
        ({"combine": "trimmed_mean"}, "trimmed_mean"),
        ({"compression": "top_k"}, "compression"),
        ({"cohort": 1}, "threshold is 2"),
        ({"secure_aggregation": {"neighbours": 2, "threshold": 4}}, "only 3"),
    ],
)
def test_what_needs_each_reply_alone_is_refused(simulate, method, named):
    with pytest.raises(fd.InputError, match=named):
        train(simulate, {"secure_aggregation": {}} | method)
