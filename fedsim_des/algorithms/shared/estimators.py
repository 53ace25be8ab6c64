"""Estimators of the objective's gradient along a sequence of iterates (Jiang, Rodomanov and Stich 2026).

S is a random cohort, and `grad f_S` the mean over it of `n p_i grad f_i`, where p_i is a client's share.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import field_validator

from fedsim_des.algorithms.shared.polls import Gradients, Poll
from fedsim_des.algorithms.shared.variates import Variates
from fedsim_des.core.options import Component, Probability
from fedsim_des.core.work import Vector


@dataclass
class GradientEstimate:
    g: Vector
    memory: Any = None


class Estimator(Component, family="estimator"):
    """Keeps g near the objective's gradient as the model moves."""

    def start(self, x: Vector, first: Gradients, poll: Poll) -> GradientEstimate:
        """The estimate at the first model, from `poll.first`."""
        return GradientEstimate(first.mean())

    async def update(
        self, estimate: GradientEstimate, old: Vector, new: Vector, poll: Poll, beta: float
    ) -> GradientEstimate:
        """The estimate at `new`, from the one at `old`."""
        raise NotImplementedError(f"{type(self).__name__} needs an `async def update` method")

    def synchronises(self) -> bool:
        """Whether it contacts everyone even after a cheap start."""
        return False

    def takes_beta(self) -> bool:
        return False


class Unbiased(Estimator, kind="sample"):
    """`G = grad f_S(x)`. The other unbiased estimators extend it."""

    keeps_table: ClassVar[bool] = False

    async def exact(self, memory: Any, t: int, x: Vector, poll: Poll) -> Vector | None:
        """The full gradient at iterate number t, if this is a turn for one."""
        return None

    def anchor(self, memory: Any) -> tuple[Vector, Vector] | None:
        """A point and the objective's gradient there, if each client is to subtract its own gradient at that point."""
        return None

    def sampled(self, memory: Any, sample: Gradients, poll: Poll) -> Vector:
        """G, from the cohort's gradients at x. It is not called while there is an anchor."""
        return sample.mean()

    async def update(
        self, estimate: GradientEstimate, old: Vector, new: Vector, poll: Poll, beta: float
    ) -> GradientEstimate:
        memory = estimate.memory
        g = await self.exact(memory, poll.fed.round + 1, new, poll)
        if g is None and (anchor := self.anchor(memory)):
            g = (await poll.random(new, anchor[0], mix=(1, -1))).mean(name="change") + anchor[1]
        elif g is None:
            g = self.sampled(memory, await poll.random(new), poll)
        return GradientEstimate(g, memory)


class Exact(Unbiased, kind="exact"):
    """A full synchronisation in every round."""

    def synchronises(self) -> bool:
        return True

    async def exact(self, memory: None, t: int, x: Vector, poll: Poll) -> Vector:
        return (await poll.everyone(x)).mean()


class Saga(Unbiased, kind="saga"):
    """`G = grad f_S(x) - b_S + mean b`, and then `b_i = grad f_i(x)` in S. Two full synchronisations fill b.

    After a cheap start there are none, and clients not yet heard from stand at the first cohort's mean.
    The b_i of a client that leaves for good stays in the mean, and biases G.
    """

    keeps_table = True

    def start(self, x: Vector, first: Gradients, poll: Poll) -> GradientEstimate:
        g = first.mean()
        return GradientEstimate(g, Variates(g, g, {reply.client: reply.gradients[0] for reply in first.replies}))

    async def exact(self, memory: Variates, t: int, x: Vector, poll: Poll) -> Vector | None:
        if t > 1 or poll.cheap_start:
            return None
        if t == 1:
            filled = self.start(x, await poll.everyone(x), poll).memory
            memory.mean, memory.rows = filled.mean, filled.rows
        return memory.mean

    def sampled(self, memory: Variates, sample: Gradients, poll: Poll) -> Vector:
        g = memory.mean + sample.mean(lambda reply: reply.gradients[0] - memory[reply.client], "news")
        memory.put(poll.fed, {reply.client: reply.gradients[0] for reply in sample.replies})
        return g


class _Refreshed(Estimator):
    refresh: Probability | None = None
    """The chance of a full synchronisation in a round; by default the cohort's share of the clients."""

    def synchronises(self) -> bool:
        return self.refresh != 0

    def refreshes(self, poll: Poll) -> bool:
        return poll.fed.rng("refresh").random() < (poll.fraction if self.refresh is None else self.refresh)


class Svrg(_Refreshed, Unbiased, kind="svrg"):
    """Loopless SVRG: `G = grad f_S(x) + grad f(w) - grad f_S(w)`, where w becomes x at a refresh.

    After a cheap start, `G = grad f_S(x)` until the first refresh.
    """

    def start(self, x: Vector, first: Gradients, poll: Poll) -> GradientEstimate:
        g = first.mean()
        return GradientEstimate(g, [] if poll.cheap_start else [x, g])

    async def exact(self, memory: list[Vector], t: int, x: Vector, poll: Poll) -> Vector | None:
        if t > 0 and self.refreshes(poll):
            memory[:] = x, (await poll.everyone(x)).mean()
        elif t > 0 or not memory:
            return None
        return memory[1]

    def anchor(self, memory: list[Vector]) -> tuple[Vector, Vector] | None:
        return (memory[0], memory[1]) if memory else None


class _Recursive(Estimator):
    """`g = (1 - beta) g + beta G(old) + grad f_S(new) - grad f_S(old)`, with one S and one contact for all terms."""

    def inner(self) -> Unbiased:
        raise NotImplementedError

    def start(self, x: Vector, first: Gradients, poll: Poll) -> GradientEstimate:
        return self.inner().start(x, first, poll)

    def synchronises(self) -> bool:
        return self.inner().synchronises()

    def takes_beta(self) -> bool:
        return True

    async def update(
        self, estimate: GradientEstimate, old: Vector, new: Vector, poll: Poll, beta: float
    ) -> GradientEstimate:
        inner, memory = self.inner(), estimate.memory
        exact = await inner.exact(memory, poll.fed.round, old, poll)
        kept = (1 - beta) * estimate.g
        if inner.keeps_table:  # The server's table needs the gradient at the old point by itself.
            sample = await poll.random(old, new)
            unbiased = inner.sampled(memory, sample, poll) if exact is None else exact
            change = sample.mean(lambda reply: reply.gradients[1] - reply.gradients[0], "change")
            return GradientEstimate(kept + beta * unbiased + change, memory)
        # Otherwise a client adds up its own terms, and sends one vector.
        if exact is not None:
            known, sample = exact, await poll.random(old, new, mix=(-1, 1))
        elif anchor := inner.anchor(memory):
            known, sample = anchor[1], await poll.random(old, anchor[0], new, mix=(beta - 1, -beta, 1))
        else:
            known, sample = 0 * kept, await poll.random(old, new, mix=(beta - 1, 1))
        return GradientEstimate(kept + beta * known + sample.mean(name="change"), memory)


class Recursive(_Recursive, kind="rg"):
    """The recursive gradient: `g = (1 - beta) g + beta G(old) + grad f_S(new) - grad f_S(old)`."""

    around: Estimator
    """The unbiased estimator that gives G: `saga`, `svrg`, `sample` or `exact`."""

    @field_validator("around")
    @classmethod
    def _unbiased(cls, around: Estimator) -> Estimator:
        if not isinstance(around, Unbiased):
            raise ValueError("must be an unbiased estimator: saga, svrg, sample or exact")
        return around

    def inner(self) -> Unbiased:
        assert isinstance(self.around, Unbiased)
        return self.around


class RgSaga(_Recursive, kind="rg_saga"):
    """The recursive gradient around SAGA."""

    def inner(self) -> Unbiased:
        return Saga()


class RgSvrg(_Recursive, _Refreshed, kind="rg_svrg"):
    """The recursive gradient around loopless SVRG."""

    def inner(self) -> Unbiased:
        return Svrg(refresh=self.refresh)


class Storm(_Recursive, kind="storm"):
    """STORM, the recursive gradient around `sample`: `g = grad f_S(new) + (1 - beta) (g - grad f_S(old))`."""

    def inner(self) -> Unbiased:
        return Unbiased()


class Sarah(_Refreshed, kind="sarah"):
    """SARAH: `g += grad f_S(new) - grad f_S(old)`. Only a refresh ever corrects its errors."""

    refresh: Probability | None = 0
    """The chance that a round takes a full synchronisation instead, as in PAGE; `null` is the cohort's share."""

    async def update(
        self, estimate: GradientEstimate, old: Vector, new: Vector, poll: Poll, beta: float
    ) -> GradientEstimate:
        if self.refreshes(poll):
            return GradientEstimate((await poll.everyone(new)).mean())
        sample = await poll.random(old, new, mix=(-1, 1))
        return GradientEstimate(estimate.g + sample.mean(name="change"))
