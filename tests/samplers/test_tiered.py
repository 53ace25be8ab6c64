"""The tiered sampler: its marginals by enumeration, and what it learns."""

import numpy as np
import pytest

from fedsim_des.samplers.tiered import TIERS, bound, draw
from fedsim_des.testing import check_algorithm


@pytest.mark.parametrize(("count", "tiers"), [(1, 1), (1, 4), (3, 1), (3, 2), (4, 3), (5, 8)])
@pytest.mark.parametrize("parts", [[1, 1, 1, 1], [5, 1, 2, 9, 3], [1, 30, 1], [7]])
def test_every_client_is_listed_count_times_q_on_average(parts, count, tiers):
    # With whole parts, the draw is constant on each 1 / sum(parts) of the offset, so these are all its outcomes.
    q, cells = np.array(parts) / sum(parts), sum(parts)
    outcomes = [draw(q, count, tiers, tier, (cell + 0.5) / cells) for tier in range(tiers) for cell in range(cells)]
    listed = np.bincount(np.concatenate(outcomes), minlength=len(q))
    assert (listed * cells).tolist() == [len(outcomes) * count * part for part in parts]


def test_a_round_stays_within_its_tier():
    assert draw(np.ones(12), 2, 3, 0, 0.1).tolist() == [0, 2]
    assert draw(np.ones(12), 2, 3, 2, 0.9).tolist() == [9, 11]


def test_tiers_are_chosen_only_where_times_differ():
    def chosen(times):
        q = np.full(40, 1 / 40)
        return min(TIERS, key=lambda tiers: bound(q, times, q, 10, tiers))

    assert chosen(np.ones(40)) == 1
    assert chosen(np.geomspace(1, 100, 40)) >= 4


@pytest.fixture
def study(simulate):
    def run(fleet, rounds):
        problem = {"data": {"kind": "synthetic", "samples": 400, "features": 3, "classes": 2}, "partition": "iid"}
        methods = {"m": {"sampler": "tiered", "cohort": 3, "lr": 0.01}}
        return simulate(
            {"clients": 20, "problem": problem, "fleet": fleet, "methods": methods, "stop": {"rounds": rounds}}
        )

    return run


def test_weights_are_unbiased_in_a_run(study):
    jobs = study([{"share": 0.75, "compute": "1s"}, {"compute": "20s"}], 1200).jobs
    mean_weight = jobs.groupby(jobs["client"] >= 15)["weight"].sum() / 1200
    assert mean_weight.tolist() == pytest.approx([0.75, 0.25], abs=0.06)


def test_slow_clients_share_their_rounds_also_after_a_reversal(study):
    def group(before, after):
        return {"share": 0.5, "compute": "1s", "speed": {"kind": "steps", "points": [[0, before], [600, after]]}}

    jobs = study([group(1, 0.1), group(0.1, 1)], 500).jobs
    for rounds in (jobs.query("200 < start < 580"), jobs.query("round > 350")):
        slow = (rounds["end"] - rounds["start"] > 5).groupby(rounds["round"]).any()
        # The slow half gets 24% of the draws, so independent draws would put one in 56% of the rounds.
        assert 0.1 < slow.mean() < 0.4


@pytest.mark.parametrize("algorithm", ["scaffold", "fedbuff"])
def test_it_serves_other_algorithms(algorithm):
    check_algorithm(algorithm, sampler="tiered")
