"""Gradient descent."""

from fedsim_des.algorithms.algorithm import State
from fedsim_des.algorithms.shared.full_participation import FullParticipation
from fedsim_des.core.work import Descend
from fedsim_des.federation.federation import Federation


class Gd(FullParticipation, kind="gd"):
    """`x -= lr grad f(x)`. A round waits for offline clients, and asks lost ones again, charged."""

    async def step(self, state: State, fed: Federation) -> State:
        # A step on each client, rather than a gradient, so that a model's running statistics are trained too.
        x, _ = await self.average(state.x, Descend(state.x, 1, self.lr.at(fed.round)), fed)
        return State(x)
