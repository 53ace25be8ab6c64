"""FedAsync (Xie et al. 2019) and FedBuff (Nguyen et al. 2022): clients work without waiting for each other."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import Field

from fedsim_des.algorithms.algorithm import State, add_updates, check_cohort
from fedsim_des.algorithms.local import ClientOptions, Sampled
from fedsim_des.algorithms.server_optimizers import Moments, ServerOptimizer
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component, Count, Steps
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting


class Staleness(Component, family="staleness discount"):
    """The factor on a reply that was trained on a model s updates old."""

    def factor(self, staleness: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} needs a `factor` method")


class NoDiscount(Staleness, kind="constant"):
    """1."""

    def factor(self, staleness: int) -> float:
        return 1.0


class Polynomial(Staleness, kind="polynomial"):
    """`(1 + s) ** -exponent`."""

    exponent: float = Field(0.5, ge=0)
    """How fast it falls."""

    def factor(self, staleness: int) -> float:
        return (1 + staleness) ** -self.exponent


class Hinge(Staleness, kind="hinge"):
    """1 up to `after`, then `1 / (slope (s - after) + 1)`."""

    slope: float = Field(10, ge=0)
    """How fast it falls."""
    after: int = Field(4, ge=0, le=10**9)
    """The staleness that goes unpunished."""

    def factor(self, staleness: int) -> float:
        return 1 / (self.slope * max(staleness - self.after, 0) + 1)


@dataclass
class AsyncState(State):
    sampler: Any
    moments: Moments = field(default_factory=dict)


class Asynchronous(ClientOptions, Sampled):
    """Keeps clients busy. Each refill is a contact, and a lost job is simply replaced."""

    concurrency: Count
    """How many clients work at once, as far as they are online."""
    staleness: Staleness = "polynomial"  # type: ignore[assignment]
    """The discount on old replies."""

    def check(self, setting: Setting) -> None:
        super().check(setting)
        check_cohort(self.concurrency, setting, "concurrency", one_contact=False)
        if self.concurrency > setting.timed_clients and list(setting.stop.budgets()) == ["time"]:
            instant = setting.clients - setting.timed_clients
            raise InputError(f"{instant} clients have no delays, so they would reply for ever without the clock moving")
        if self.sampler.kind == "full" and self.concurrency != setting.clients:
            raise InputError("the full sampler keeps every client busy; use `uniform`", ("sampler",))

    def vectors_held(self, setting: Setting) -> int:
        return 2 * self.concurrency

    async def init(self, fed: Federation) -> AsyncState:
        return AsyncState(fed.model.x, self.sampler.init(fed))

    async def collect(self, state: AsyncState, fed: Federation, count: int) -> list[Reply]:
        """The next `count` replies to arrive. Meanwhile, each free place is filled with a job on the current model."""
        work = self.descent(fed, state.x, prox=self.prox, optimizer=self.optimizer)
        replies: list[Reply] = []
        while len(replies) < count:
            while (vacant := self.concurrency - fed.in_flight) > 0 and not fed.news_waiting:
                selection = await self.sampler.choose(state.sampler, fed, vacant)
                if not len(selection.clients):
                    break
                fed.send(selection, work)
            reply = fed.receive(or_online=fed.in_flight < self.concurrency)
            if reply is None:
                continue
            if not reply.arrived:
                self.sampler.missed(state.sampler, reply)
                continue
            if self.sampler.needs:
                await fed.use([reply], ahead=True)
            self.sampler.observe(state.sampler, reply)
            replies.append(reply)
        return replies

    def discount(self, reply: Reply) -> float:
        return self.staleness.factor(reply.staleness or 0)


class FedAsync(Asynchronous, kind="fedasync"):
    """Each reply is mixed in as it arrives: `x = (1 - a) x + a x_i`, with `a = alpha * discount`."""

    alpha: float = Field(0.6, gt=0, le=1)
    """The mixing weight of a fresh reply."""

    async def step(self, state: AsyncState, fed: Federation) -> AsyncState:
        (reply,) = await self.collect(state, fed, 1)
        await fed.use([reply], ahead=True)
        reply.weight = self.alpha * self.discount(reply)
        return replace(state, x=state.x + reply.weight * (reply.x - state.x))


class FedBuff(Asynchronous, kind="fedbuff"):
    """After every `buffer` replies, the server applies the mean of their discounted updates."""

    buffer: Steps = 10
    """Replies in each update. A fast client may give several."""
    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the mean update."""

    async def step(self, state: AsyncState, fed: Federation) -> AsyncState:
        replies = await self.collect(state, fed, self.buffer)
        await fed.use(replies)
        for reply in replies:
            reply.weight = self.discount(reply) / self.buffer
        update = add_updates(0 * state.x, replies)
        return replace(state, x=self.server_optimizer.apply(state.x, update, state.moments, fed.round))
