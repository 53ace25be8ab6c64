"""Asking all clients, or a random set of them, for gradients."""

from collections.abc import Callable
from dataclasses import dataclass

from fedsim_des.core.work import Gradient, Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply


@dataclass
class Gradients:
    """Replies with gradients, and the weights that make their sum unbiased for the objective's."""

    fed: Federation
    replies: list[Reply]
    weights: list[float]

    def mean(self, of: Callable[[Reply], Vector] = lambda reply: reply.gradients[0], name: str = "gradient") -> Vector:
        return self.fed.combine(map(of, self.replies), self.weights, name)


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

    async def everyone(self, x: Vector) -> Gradients:
        """A full synchronisation, with exact gradients. It waits for offline clients and asks lost ones again."""
        replies = await self.fed.ask(self.fed.everyone(), Gradient((x,)), retry=True)
        return Gradients(self.fed, replies, [self.fed.shares.item(reply.client) for reply in replies])

    async def random(self, *points: Vector, mix: tuple[float, ...] | None = None) -> Gradients:
        """One random contact. Those who reply stand for all. With `mix`, each sends that sum of its gradients."""
        replies = await ask_random(self.fed, self.cohort, Gradient(points, self.batch_size, mix=mix))
        scale = self.members / len(replies)
        return Gradients(self.fed, replies, [scale * self.fed.shares.item(reply.client) for reply in replies])

    async def first(self, x: Vector) -> Gradients:
        """The gradients that a run starts from."""
        if not self.cheap_start:
            return await self.everyone(x)
        sample = await self.random(x)
        total = sum(sample.weights)
        return Gradients(self.fed, sample.replies, [weight / total for weight in sample.weights])


async def ask_random(fed: Federation, count: int, work: Assignment) -> list[Reply]:
    """The replies of a random set. If all are lost, another set is drawn, and charged."""
    while True:
        if replies := await fed.ask(fed.random(count), work):
            return replies
