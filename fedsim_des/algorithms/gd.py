"""Gradient descent."""

from fedsim_des.algorithms.algorithm import Algorithm, State, add_updates
from fedsim_des.algorithms.schedules import Schedule
from fedsim_des.core.work import Descend, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting


class Synchronised(Algorithm):
    """A method whose every round is a full synchronisation."""

    lr: Schedule = 0.1  # type: ignore[assignment]
    """The learning rate: a number, or a schedule over rounds."""

    def reads_numbers(self) -> bool:
        return False

    def contacts_everyone(self) -> bool:
        return True

    def vectors_held(self, setting: Setting) -> int:
        return setting.clients

    async def average(self, x: Vector, work: Assignment, fed: Federation) -> tuple[Vector, list[Reply]]:
        """The weighted mean of where all clients' descents from x end, and their replies."""
        replies = await fed.ask(fed.everyone(), work, down=1, retry=True)
        for reply in replies:
            reply.weight = fed.shares.item(reply.client)
        return x + add_updates(0 * x, replies), replies


class Gd(Synchronised, kind="gd"):
    """`x -= lr grad f(x)`. A round waits for offline clients, and asks lost ones again, charged."""

    async def step(self, state: State, fed: Federation) -> State:
        # A step on each client, rather than a gradient, so that a model's running statistics are trained too.
        x, _ = await self.average(state.x, Descend(state.x, 1, self.lr.at(fed.round)), fed)
        return State(x)
