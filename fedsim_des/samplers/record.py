"""What the server has learnt of each client. Every sampler and method that learns keeps it in this one form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.oracle import Amount
from fedsim_des.federation.records import Reply
from fedsim_des.samplers.draws import Floats

PRIOR_WEIGHT = 0.01
"""Below this weight, about seven half-lives after its last measurement, a client fades back into the fleet's median."""
NEVER = 1e12
"""Stands in for the endless job of a client whose link or device has a rate of zero."""


@dataclass
class Estimate:
    """A value for each client, and how many measurements it rests on. One that has none gets the others' median."""

    values: Floats
    weights: Floats

    def average(self, client: int, value: float | None) -> None:
        if value is not None and np.isfinite(value):
            self.weights[client] += 1
            self.values[client] += (value - self.values[client]) / self.weights[client]

    def keep_largest(self, client: int, value: float) -> None:
        if np.isfinite(value):
            self.weights[client] += 1
            self.values[client] = max(self.values[client], value)

    def move(self, client: int, value: float, share: float = 1.0) -> float:
        """Go `share` of the way to a new measurement, or all the way to the first. Gives the change."""
        old = self.values.item(client)
        new = (1 - share) * old + share * value if self.weights.item(client) and share < 1 else value
        self.values[client], self.weights[client] = new, 1
        return new - old

    def filled(self) -> Floats:
        """A positive value for every client; all ones while nothing is known."""
        known = self.values[self.weights > 0]
        if not known.any():
            return np.ones(len(self.values))
        trust, prior = np.minimum(self.weights / PRIOR_WEIGHT, 1), np.median(known[known > 0])
        return np.maximum(trust * self.values + (1 - trust) * prior, 1e-9 * prior)


@dataclass
class ClientRecord:
    """An estimate for each quantity that a method keeps, by name. `seconds` is a job's time."""

    clients: int
    estimates: dict[str, Estimate] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Estimate:
        if name not in self.estimates:
            self.estimates[name] = Estimate(np.zeros(self.clients), np.zeros(self.clients))
        return self.estimates[name]

    @property
    def seconds(self) -> Estimate:
        return self["seconds"]

    def outwaited(self, reply: Reply) -> bool:
        """Whether the wait for a job that never came says anything: it is only a lower bound on the job's time."""
        return bool(reply.duration > self.seconds.values[reply.client])

    def ask_oracle(self, fed: Federation, amount: Amount, example: Reply, clients: Any = slice(None)) -> None:
        """Raise these clients' estimates to their true mean for a job like this one."""
        estimate, told = self[amount], np.minimum(fed.oracle.mean(amount, example), NEVER)
        estimate.values[clients], estimate.weights[clients] = np.maximum(estimate.values, told)[clients], 1

    def forget(self, half_lives: float) -> None:
        for estimate in self.estimates.values():
            estimate.weights *= 0.5**half_lives
