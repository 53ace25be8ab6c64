"""Oort (Lai, Zhu, Madhyastha and Chowdhury, OSDI 2021), in the form and with the defaults of FedScale."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import Field

from fedsim_des.core.options import Count, Probability
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Reply
from fedsim_des.samplers.draws import Floats, successive
from fedsim_des.samplers.record import ClientRecord
from fedsim_des.samplers.sampler import Sampler

EXPLORED_AMONG = 5
EXPLOITED_AMONG = 10
"""Candidates for each place: exactly so many unexplored clients, and more than so many explored ones."""
_TINY = 1e-12


@dataclass
class OortMemory:
    rows: Ids
    record: ClientRecord
    """Of `seconds`, and of `utility`: for an unexplored client, the samples that it would train on."""
    heard: Ids
    """The round of each client's last news; 0 if it is unexplored."""
    percentile: float
    example: Reply | None = None
    """The first job, which shows what a job's size is."""
    briefed: bool = False
    round: int = 0
    fresh: list[int] = field(default_factory=list)
    late: list[int] = field(default_factory=list)
    """The clients that have replied since that round began, and those that were too late."""
    exploited: set[int] = field(default_factory=set)
    """The clients that have been chosen for their score, as all are after their first job."""
    gained: float = 0.0
    gained_before: float = 0.0
    """The exploited clients' mean utility, summed over the rounds of this window of the pacer and of the one before."""

    @property
    def utility(self) -> Floats:
        return self.record["utility"].values


class Oort(Sampler, kind="oort"):
    """Prefers clients with a high loss that are not slow, and keeps exploring those it has not heard from.

    A client's utility is `n sqrt(mean squared loss)`, where n is the samples it trained on, at most its rows. Its score
    is that, clipped and scaled, plus `sqrt(0.1 ln(round) / round last heard)`, times `(T / t_i) ** penalty` if its time
    t_i exceeds T, a percentile of all times. Unexplored clients are ranked by n times the same penalty.
    """

    needs = ("squared_loss",)
    default_aggregation = "mean"
    knows_expected = False

    times: Literal["oracle", "measured"] = "oracle"
    """Until a client has replied, the server is told its mean time, as in FedScale, or knows nothing of it."""
    exploration: Probability = 0.9
    """The share of a cohort that goes to unexplored clients, before any decay."""
    exploration_decay: Probability = 0.98
    """What each round multiplies that share by."""
    exploration_min: Probability = 0.3
    """The share at which the decay ends."""
    percentile: float = Field(30, ge=0, le=100)
    """The percentile of the times that is T at first."""
    penalty: float = Field(2, ge=0)
    """The exponent of the penalty on slow clients."""
    clip: Probability = 0.9
    """The quantile at which utilities are clipped."""
    cutoff: Probability = 0.05
    """Explored clients are drawn by score from those with at least this fraction of the best score that a greedy
    choice would leave out, or from ten times as many as are needed if that is more."""
    pacer_rounds: Count = 20
    """The pacer compares the exploited clients' utility between windows of this many rounds."""
    pacer_step: float = Field(5, ge=0, le=100)
    """What it adds to the percentile when that has moved by at most 10%, and takes off when it has grown sixfold."""

    def init(self, fed: Federation) -> OortMemory:
        clients, rows = fed.clients, fed.samples
        return OortMemory(rows, ClientRecord(clients), np.zeros(clients, int), self.percentile)

    def select(self, memory: OortMemory, fed: Federation, count: int) -> Ids:
        rng, available = fed.rng("sampling"), fed.available()
        if memory.example and not memory.briefed:
            self._brief(memory, fed, memory.example)
        if fed.round > memory.round:
            self._close_round(memory, fed.round)
        if not memory.briefed:
            return rng.choice(available, min(count, len(available)), replace=False)
        explored = memory.heard[available] > 0
        share = max(self.exploration * self.exploration_decay**fed.round, min(self.exploration, self.exploration_min))
        # An asynchronous method fills one place at a time, which rounding down would never explore.
        exploring = int(count * share) if count > 1 else int(rng.random() < share)
        exploiting = min(count - min(exploring, int((~explored).sum())), int(explored.sum()))
        scores = self.scores(memory, available, max(fed.round, 1))
        best = available[explored][self._exploit(rng, scores[explored], exploiting)]
        new = available[~explored][_explore(rng, scores[~explored], count - exploiting)]
        memory.exploited.update(best.tolist())
        return np.concatenate([new, best])

    def scores(self, memory: OortMemory, available: Ids, round: int) -> Floats:
        """The available clients' scores. Those of explored and of unexplored clients are on different scales."""
        seconds, heard = memory.record.seconds, memory.heard[available]
        utility, duration = memory.utility[available], seconds.values[available]
        positive = utility[utility > 0] if utility.any() else utility
        least = 0.999 * positive.min()
        scaled = (np.minimum(utility, _ranked(positive, self.clip)) - least) / max(positive.max() - least, 1e-4)
        scores = np.where(heard, abs(scaled + np.sqrt(0.1 * math.log(round) / np.maximum(heard, 1))), utility)
        known = seconds.values[seconds.weights > 0]
        preferred = _ranked(known, memory.percentile / 100) if memory.percentile < 100 and len(known) else np.inf
        slowness = np.divide(preferred, duration, out=np.ones(len(available)), where=duration > preferred)
        return np.maximum(scores * slowness**self.penalty, _TINY)

    def observe(self, memory: OortMemory, reply: Reply) -> None:
        memory.example = memory.example or reply
        utility = min(reply.samples, memory.rows[reply.client]) * math.sqrt(reply.squared_loss)
        if math.isfinite(utility):
            memory.utility[reply.client] = utility
            memory.record.seconds.move(reply.client, reply.duration)
            memory.heard[reply.client] = reply.round + (reply.staleness or 0)
            memory.fresh.append(reply.client)

    def missed(self, memory: OortMemory, reply: Reply) -> None:
        """A late client counts as explored, and as at least as slow as the server's wait."""
        memory.example = memory.example or reply
        if reply.outcome == "late":
            memory.record.seconds.keep_largest(reply.client, reply.duration)
            memory.late.append(reply.client)

    def _brief(self, memory: OortMemory, fed: Federation, example: Reply) -> None:
        """Fill in what FedScale's server knows of a client before it has replied."""
        (_, samples), unheard = fed.oracle.job_sizes(example), (memory.heard == 0) & (fed.shares > 0)
        memory.utility[unheard], memory.briefed = np.minimum(memory.rows, samples)[unheard], True
        if self.times == "oracle":
            memory.record.ask_oracle(fed, "seconds", example, unheard)

    def _exploit(self, rng: np.random.Generator, scores: Floats, count: int) -> Ids:
        if not count:
            return np.empty(0, np.int64)
        places = np.minimum([count, EXPLOITED_AMONG * count], len(scores) - 1)
        left_out, last_kept = -np.partition(-scores, places)[places]
        return successive(rng, np.where(scores >= min(self.cutoff * left_out, last_kept), scores, 0), count)

    def _close_round(self, memory: OortMemory, round: int) -> None:
        """Give the late clients the round's mean utility, and let the pacer move."""
        memory.utility[memory.late] = memory.utility[memory.fresh].mean() if memory.fresh else 0
        memory.heard[memory.late] = round + 1
        if exploited := [client for client in memory.fresh + memory.late if client in memory.exploited]:
            memory.gained += memory.utility[exploited].mean()
        window = round // self.pacer_rounds
        if window > memory.round // self.pacer_rounds:
            change, step = abs(memory.gained - memory.gained_before), self.pacer_step
            if window > 1 and change <= 0.1 * memory.gained_before:
                memory.percentile = min(memory.percentile + step, 100)
            elif window > 1 and change >= 5 * memory.gained_before:
                memory.percentile = max(memory.percentile - step, step)
            memory.gained_before, memory.gained = memory.gained, 0.0
        memory.round, memory.fresh, memory.late = round, [], []


def _explore(rng: np.random.Generator, scores: Floats, count: int) -> Ids:
    """Draw by score among the best. Ties fall at random, since a client's number tells its group."""
    if not count:
        return np.empty(0, np.int64)
    best = rng.permutation(len(scores))
    if (among := EXPLORED_AMONG * count) < len(scores):
        best = best[np.argpartition(-scores[best], among)[:among]]
    return best[successive(rng, scores[best], count)]


def _ranked(values: Floats, share: float) -> float:
    """The value that has this share of the values below it."""
    place = min(int(len(values) * share + 1e-9), len(values) - 1)
    return np.partition(values, place)[place]
