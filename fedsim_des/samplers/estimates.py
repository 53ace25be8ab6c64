"""What a server has learnt about a quantity that differs between clients."""

from dataclasses import dataclass

import numpy as np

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
