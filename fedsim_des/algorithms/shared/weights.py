"""From a draw to the weights of its replies, also when some replies are lost."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim_des.algorithms.shared.attendance import Attendance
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
class Weigher:
    """Makes up for lost replies in the weights of those that came."""

    attendance: Attendance
    rounds: int = 0
    wanted: float = 0.0
    given: float = 0.0
    """Sums of weights over past rounds, of which about the last fifth count."""

    def weights(self, planned: dict[int, float], arrived: list[int], rule: Aggregation, lost: LostRule) -> list[float]:
        """The weights of the clients that `arrived`. Call it once in each round."""
        weights = [planned[client] for client in arrived]
        whole, attendance = sum(planned.values()), self.attendance
        rescaled = lost == "rescale" or (lost == "reweight" and rule != "unbiased")
        if rescaled and 0 < len(arrived) < len(planned):
            weights = _scaled(weights, whole / sum(weights))
        if lost != "reweight":
            return weights
        # Only earlier rounds count: that a reply has come must not change its own weight.
        corrected = [weight * factor for weight, factor in zip(weights, attendance.corrections(arrived), strict=True)]
        attendance.note(list(planned), arrived)
        if rescaled and not arrived:
            return []
        return self._keeping_size(corrected, sum(weights) if rescaled or not attendance.missed else whole, rescaled)

    def _keeping_size(self, weights: list[float], wanted: float, capped: bool) -> list[float]:
        """Give the weights the wanted sum in the long run. Doing so in each round would favour the reliable again."""
        self.rounds += 1
        kept = (1 - 1 / self.rounds) ** 4
        self.wanted, self.given = kept * self.wanted + wanted, kept * self.given + sum(weights)
        if self.wanted == self.given or not weights:
            return weights
        scale = self.wanted / self.given
        weights = _scaled(weights, scale)
        if capped and max(weights) > 1:
            # A mean never goes further than one client's own update, however rare that client is.
            self.given -= sum(max(weight - 1, 0) for weight in weights) / scale
            return [min(weight, 1.0) for weight in weights]
        return weights


def _scaled(weights: list[float], factor: float) -> list[float]:
    return [weight * factor for weight in weights]
