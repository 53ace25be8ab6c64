"""From a draw to the weights of its replies, also when some replies are lost."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Selection
from fedsim_des.samplers.sampler import Aggregation

LostRule = Literal["reweight", "rescale", "ignore"]


def planned_weights(selection: Selection, fed: Federation, rule: Aggregation) -> dict[int, float]:
    """Each chosen client's weight if all reply. Under `unbiased`, their mean is the available clients' shares."""
    clients = selection.clients
    weights = np.ones(len(clients)) if rule == "mean" else fed.shares[clients]
    if rule != "mean" and selection.expected is not None:
        weights = weights / selection.expected
    if rule != "unbiased":
        weights = weights / weights.sum()
    elif selection.expected is None and selection.strategy != "random":
        raise InputError("`aggregation: unbiased` needs expected counts, and this sampler's select returns none")
    else:
        available = fed.everyone().clients if fed.all_available else fed.available()
        if selection.expected is None:
            weights = weights * len(available) / len(clients)
        if not fed.all_available:
            weights = weights / fed.shares[available].sum()
    planned: dict[int, float] = {}
    for client, weight in zip(clients.tolist(), weights.tolist(), strict=True):
        planned[client] = planned.get(client, 0.0) + weight
    return planned


@dataclass
class Attendance:
    """How often each contacted client's reply has come in time, which corrects the weights of those that do."""

    asked: dict[int, int] = field(default_factory=dict)
    missed: dict[int, int] = field(default_factory=dict)
    planned_total: float = 0.0
    arrived_total: float = 0.0

    def weights(self, planned: dict[int, float], arrived: list[int], rule: Aggregation, lost: LostRule) -> list[float]:
        """The weights of the clients that `arrived`. Call it once in each round."""
        weights = [planned[client] for client in arrived]
        if lost == "ignore":
            return weights
        if lost == "reweight" and self.missed:
            # From earlier rounds only, (asked + 1) / (arrived + 1) is all but unbiased for 1 / P(arrival).
            for index, client in enumerate(arrived):
                asked = self.asked.get(client, 0) + 1
                weights[index] *= asked / (asked - self.missed.get(client, 0))
        self._note(planned, arrived)
        if not self.missed:
            self.arrived_total = self.planned_total = self.planned_total + sum(weights)
            return weights
        whole, part = sum(planned.values()), sum(weights)
        if rule == "unbiased" and lost == "reweight":
            # Scaling within the round would bias it again. The long-run ratio tends to 1, unless some clients never
            # arrive; then it makes up for their share.
            whole = self.planned_total = self.planned_total + whole
            part = self.arrived_total = self.arrived_total + part
        return [weight * whole / part for weight in weights]

    def _note(self, planned: dict[int, float], arrived: list[int]) -> None:
        for client in planned:
            self.asked[client] = self.asked.get(client, 0) + 1
        if len(arrived) < len(planned):
            for client in sorted(planned.keys() - arrived):
                self.missed[client] = self.missed.get(client, 0) + 1
