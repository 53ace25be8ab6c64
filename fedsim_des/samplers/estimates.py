"""What a server has learnt about a quantity that differs between clients."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim_des.core.work import Descend
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Reply
from fedsim_des.samplers.draws import Floats

PRIOR_WEIGHT = 0.01
"""Below this weight, about seven half-lives after its last measurement, a client fades back into the fleet's median."""


@dataclass
class Estimate:
    """A value for each client, and how many measurements it rests on. One that has none gets the others' median."""

    values: Floats
    weights: Floats

    @classmethod
    def blank(cls, clients: int) -> "Estimate":
        return cls(np.zeros(clients), np.zeros(clients))

    def average(self, client: int, value: float | None) -> None:
        if value is not None and np.isfinite(value):
            self.weights[client] += 1
            self.values[client] += (value - self.values[client]) / self.weights[client]

    def keep_largest(self, client: int, value: float) -> None:
        if np.isfinite(value):
            self.weights[client] += 1
            self.values[client] = max(self.values[client], value)

    def forget(self, half_lives: float) -> None:
        self.weights *= 0.5**half_lives

    def filled(self) -> Floats:
        """A positive value for every client; all ones while nothing is known."""
        known = self.values[self.weights > 0]
        if not known.any():
            return np.ones(len(self.values))
        trust, prior = np.minimum(self.weights / PRIOR_WEIGHT, 1), np.median(known[known > 0])
        return np.maximum(trust * self.values + (1 - trust) * prior, 1e-9 * prior)


def job_sizes(fed: Federation, example: Reply) -> tuple[Ids, Ids, float, float, float]:
    """Each client's steps and samples in a job like this one, and its bytes, as the oracle takes them."""
    work, job = example.work, example.job
    rows, position = np.unique(np.maximum(fed.samples, 1), return_inverse=True)
    works = [work] * len(rows)
    if isinstance(work, Descend) and work.epochs:
        batches = -(-rows // (work.batch_size or rows))
        works = [replace(work, steps=steps) for steps in batches * (work.steps // batches[position[job.client]])]
    steps, samples = np.array([own.passes(size) for own, size in zip(works, rows, strict=True)])[position].T
    return steps, samples, job.size_down, job.size_up, fed.setting.payload
