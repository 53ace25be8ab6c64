"""Oort against a plain transcription of FedScale's rule."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from fedsim_des.core.work import Descend
from fedsim_des.samplers import oort

CLIENTS, COHORT, SAMPLES = 300, 10, 60


class Plain:
    """Says whom FedScale would draw among, and with which weights."""

    def __init__(self, rows, times, cutoff):
        self.utility, self.times, self.heard = [min(own, SAMPLES) for own in rows], list(times), {}
        self.share, self.percentile, self.history, self.cutoff = 0.9, 30, [], cutoff

    def candidates(self, turn, online, exploited):
        self.history.append(np.mean([self.utility[client] for client in exploited] or [0]))
        if turn >= 40 and turn % 20 == 0:
            before, now = sum(self.history[-40:-20]), sum(self.history[-20:])
            if abs(now - before) <= 0.1 * before:
                self.percentile += 5
            elif abs(now - before) >= 5 * before:
                self.percentile -= 5
        limit = sorted(self.times)[CLIENTS * self.percentile // 100]
        utilities = sorted(self.utility[client] for client in online)
        top, low = utilities[int(0.9 * len(online))], 0.999 * utilities[0]
        old, new = {}, {}
        for client in online:
            penalty = min(1, limit / self.times[client]) ** 2
            if client in self.heard:
                scaled = (min(self.utility[client], top) - low) / (utilities[-1] - low)
                old[client] = (scaled + math.sqrt(0.1 * math.log(turn) / self.heard[client])) * penalty
            else:
                new[client] = self.utility[client] * penalty
        self.share = max(0.98 * self.share, 0.3)
        # Places that no unexplored client is left for go to explored ones.
        places = min(COHORT - min(int(COHORT * self.share), len(new)), len(old))
        ranked = sorted(old.values(), reverse=True)
        bar = self.cutoff * ranked[min(places, len(ranked) - 1)]
        kept = [score for rank, score in enumerate(ranked) if score >= bar or rank <= 10 * places]
        return [(places, kept), (COHORT - places, sorted(new.values(), reverse=True)[: 5 * (COHORT - places)])]


@pytest.mark.parametrize("cutoff", [0.05, 0.95])
def test_every_draw_is_among_fedscales_candidates_with_its_weights(monkeypatch, cutoff):
    rng, draws, draw = np.random.default_rng(0), [], oort.successive

    def watched(rng, weights, count):
        draws.append((count, sorted(weights[weights > 0], reverse=True)))
        return draw(rng, weights, count)

    monkeypatch.setattr(oort, "successive", watched)
    rows, times = rng.integers(20, 100, CLIENTS), rng.lognormal(size=CLIENTS)
    fed = SimpleNamespace(clients=CLIENTS, samples=rows, shares=rows, rng=lambda purpose: rng)
    fed.oracle = SimpleNamespace(mean=lambda *_: times, job_sizes=lambda _: (3, 3 * np.minimum(rows, 20)))
    sampler, plain, exploited, percentiles = oort.Oort(cutoff=cutoff), Plain(rows, times, cutoff), [], []
    memory, work = sampler.init(fed), Descend(None, 3, 0.1, 20)
    for fed.round in range(141):
        online = np.flatnonzero(rng.random(CLIENTS) < 0.8)
        fed.available = online.copy
        draws.clear()
        chosen = sampler.select(memory, fed, COHORT).tolist()
        assert len(set(chosen) & set(online)) == COHORT
        if fed.round:
            expected = [(count, pytest.approx(pool)) for count, pool in plain.candidates(fed.round, online, exploited)]
            assert draws == [each for each in expected if each[0]]
        exploited = [client for client in chosen if client in plain.heard]
        late, *replied = chosen
        for client in chosen:
            loss = rng.uniform(0.9, 1.1) * (10 if fed.round >= 100 else 1)
            reply = SimpleNamespace(client=client, samples=SAMPLES, work=work, squared_loss=loss**2, staleness=0)
            reply.round, reply.outcome = fed.round + 1, "late" if client == late else "used"
            reply.duration = times[client] / (2 if client == late else 1)
            (sampler.missed if client == late else sampler.observe)(memory, reply)
            plain.utility[client], plain.heard[client] = min(rows[client], SAMPLES) * loss, fed.round + 1
        plain.utility[late], plain.heard[late] = np.mean([plain.utility[own] for own in replied]), fed.round + 2
        percentiles.append(memory.percentile)
    assert set(np.diff(percentiles)) == {-5, 0, 5}


@pytest.mark.parametrize(("times", "slow_rounds"), [("oracle", range(2)), ("measured", range(10, 13))])
def test_exploration_avoids_clients_that_are_known_to_be_slow(simulate, times, slow_rounds):
    scenario = {
        "problem": {"data": {"kind": "synthetic", "samples": 4000, "features": 2, "classes": 2}, "partition": "iid"},
        "fleet": [{"count": 200, "compute": 30}, {"count": 200, "compute": 1}],
        "methods": {"m": {"sampler": {"kind": "oort", "times": times}, "cohort": 10}},
        "stop": {"rounds": 12},
        "seeds": 1,
    }
    jobs = simulate(scenario).jobs
    explored = jobs.sort_values("round").drop_duplicates("client")
    assert explored.query("client < 200")["round"].nunique() in slow_rounds
    assert jobs.query("round > 1")["client"].max() > 380, "ties do not go to the lowest numbers"
