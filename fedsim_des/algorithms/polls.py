"""Asking all clients, or a random set of them, for gradients."""

from dataclasses import dataclass

from fedsim_des.algorithms.algorithm import combine
from fedsim_des.core.work import Gradient, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply


@dataclass
class Sample:
    """Gradients at some points, with the weights that make their sum unbiased for the objective's."""

    replies: list[Reply]
    weights: list[float]

    def mean(self, point: int = 0) -> Vector:
        gradients = [reply.gradients[point] for reply in self.replies]
        return combine(0 * gradients[0], self.weights, gradients)


@dataclass
class Poll:
    """How a method with a gradient estimator reaches its clients."""

    fed: Federation
    cohort: int
    batch_size: int | None = None
    cheap_start: bool = False

    @property
    def members(self) -> int:
        """n: the clients that hold data."""
        return len(self.fed.everyone().clients)

    @property
    def fraction(self) -> float:
        """m / n."""
        return min(1.0, self.cohort / self.members)

    async def everyone(self, x: Vector) -> Sample:
        """A full synchronisation, with exact gradients. It waits for offline clients and asks lost ones again."""
        replies = await self.fed.ask(self.fed.everyone(), Gradient((x,)), retry=True)
        return Sample(replies, [self.fed.shares.item(reply.client) for reply in replies])

    async def random(self, *points: Vector, up: int | None = None) -> Sample:
        """One random contact. Those who reply stand for all."""
        replies = await ask_random(self.fed, self.cohort, Gradient(points, self.batch_size), up)
        scale = self.members / len(replies)
        return Sample(replies, [scale * self.fed.shares.item(reply.client) for reply in replies])

    async def first(self, x: Vector) -> Sample:
        """The gradients that a run starts from."""
        if not self.cheap_start:
            return await self.everyone(x)
        sample = await self.random(x)
        total = sum(sample.weights)
        return Sample(sample.replies, [weight / total for weight in sample.weights])


async def ask_random(fed: Federation, count: int, work: Assignment, up: int | None = None) -> list[Reply]:
    """The replies of a random set. If all are lost, another set is drawn, and charged."""
    while True:
        if replies := await fed.ask(fed.random(count), work, up=up):
            return replies
