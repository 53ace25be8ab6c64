"""Oort (Lai, Zhu, Madhyastha and Chowdhury, OSDI 2021), in the form and with the defaults of FedScale."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fedsim_des.core.options import Count, Probability
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Reply
from fedsim_des.samplers.draws import Floats, successive
from fedsim_des.samplers.sampler import Sampler


@dataclass
class OortMemory:
    rows: Ids
    utility: Floats
    duration: Floats
    heard: Ids
    """The round of each client's last news; 0 if it is unexplored."""
    percentile: float
    window: int = 0
    gained: float = 0.0
    gained_before: float = 0.0
    """The utility summed over this window of the pacer, and over the one before."""


class Oort(Sampler, kind="oort"):
    """Prefers clients with a high loss that are not slow, and keeps exploring those it has not heard from.

    A client's utility is `n sqrt(mean squared loss)`, where n is the samples it trained on, at most its rows. Its score
    is that, clipped and scaled to [0, 1], plus `sqrt(0.1 ln(round) / round last heard)`, times `(T / t_i) ** penalty`
    if its time t_i exceeds T, a percentile of all known times.
    """

    needs = ("squared_loss",)
    default_aggregation = "mean"
    knows_expected = False

    exploration: Probability = 0.9
    """The share of the first cohort that goes to unexplored clients, drawn by their data size."""
    exploration_decay: Probability = 0.98
    """What each round multiplies that share by."""
    exploration_min: Probability = 0.3
    """The share at which the decay ends."""
    percentile: float = Field(30, ge=0, le=100)
    """The percentile of the known times that is T at first."""
    penalty: float = Field(2, ge=0)
    """The exponent of the penalty on slow clients."""
    clip: Probability = 0.9
    """The quantile at which utilities are clipped."""
    cutoff: Probability = 0.05
    """Explored clients are drawn by score from those with at least this fraction of the lowest score that a greedy
    choice would take. The paper has 0.95."""
    pacer_rounds: Count = 20
    """The pacer compares the summed utility of windows of this many rounds."""
    pacer_step: float = Field(5, ge=0, le=100)
    """What it adds to the percentile when that sum has moved by less than 10%."""

    def init(self, fed: Federation) -> OortMemory:
        utility, duration = np.zeros((2, fed.clients))
        return OortMemory(fed.samples, utility, duration, np.zeros(fed.clients, np.int64), self.percentile)

    def select(self, memory: OortMemory, fed: Federation, count: int) -> Ids:
        self._pace(memory, fed.round // self.pacer_rounds)
        rng, available = fed.rng("sampling"), fed.available()
        explored = memory.heard[available] > 0
        known, unexplored = available[explored], available[~explored]
        share = max(self.exploration * self.exploration_decay**fed.round, min(self.exploration, self.exploration_min))
        # Rounded at random, so that the share also holds where clients are chosen one at a time.
        exploring = min(max(int(count * share + rng.random()), count - len(known)), len(unexplored))
        chosen = unexplored[successive(rng, fed.samples[unexplored], exploring)]
        if exploiting := min(count - exploring, len(known)):
            scores = self.scores(memory, known, fed.round + 1)
            scores[scores < self.cutoff * np.partition(scores, -exploiting)[-exploiting]] = 0
            chosen = np.concatenate([known[successive(rng, scores, exploiting)], chosen])
        return chosen

    def scores(self, memory: OortMemory, clients: Ids, round: int) -> Floats:
        """The scores of some explored clients."""
        utility, duration = memory.utility[clients], memory.duration[clients]
        utility = np.minimum(utility, np.quantile(utility, self.clip))
        scaled = (utility - utility.min()) / (np.ptp(utility) or 1)
        preferred = np.percentile(memory.duration[memory.heard > 0], memory.percentile)
        slowness = np.divide(preferred, duration, out=np.ones(len(clients)), where=duration > preferred)
        scores = (scaled + np.sqrt(0.1 * math.log(round) / memory.heard[clients])) * slowness**self.penalty
        return np.maximum(scores, 1e-12)

    def observe(self, memory: OortMemory, reply: Reply) -> None:
        utility = min(reply.job.samples, memory.rows[reply.client]) * math.sqrt(reply.squared_loss)
        if math.isfinite(utility):
            memory.utility[reply.client], memory.duration[reply.client] = utility, reply.duration
            memory.heard[reply.client] = reply.contact.round + (reply.staleness or 0)
            memory.gained += utility

    def missed(self, memory: OortMemory, reply: Reply) -> None:
        """A late client counts as explored, and as at least as slow as the server's wait."""
        if reply.outcome == "late":
            if not memory.heard[reply.client] and memory.heard.any():
                memory.utility[reply.client] = memory.utility[memory.heard > 0].mean()
            memory.duration[reply.client] = max(memory.duration[reply.client], reply.duration)
            memory.heard[reply.client] = reply.contact.round

    def _pace(self, memory: OortMemory, window: int) -> None:
        if window > memory.window:
            if abs(memory.gained - memory.gained_before) < 0.1 * memory.gained_before:
                memory.percentile = min(memory.percentile + self.pacer_step, 100)
            memory.window, memory.gained_before, memory.gained = window, memory.gained, 0.0
