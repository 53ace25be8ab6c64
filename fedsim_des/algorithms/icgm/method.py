"""The method: a delegate's local solve, steered by an estimate of the gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsim_des.algorithms.algorithm import State, check_cohort, ever_contacted, minibatch, written_kind
from fedsim_des.algorithms.icgm.constants import Constants
from fedsim_des.algorithms.icgm.delegates import Choice, Delegates, parse_choice
from fedsim_des.algorithms.icgm.parameters import ParameterRule
from fedsim_des.algorithms.shared.estimators import Estimator, Exact, GradientEstimate, Sarah
from fedsim_des.algorithms.shared.polls import Poll
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count
from fedsim_des.core.work import Descend
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting


@dataclass
class IcgmState(State):
    estimate: GradientEstimate
    delegates: Delegates
    constants: Constants


class Icgm(ParameterRule, kind="icgm"):
    """The inexact composite gradient method. Given g near the objective's gradient at x, a delegate minimises
    `f_1(y) + <g - grad f_1(x), y> + prox |y - x|^2 / 2` from y = x, at the rate `1 / (prox + smoothness)`.

    A random contact carries on with the replies that arrive, and is drawn again if none does. A full synchronisation
    waits for offline clients and asks lost ones again. Every such contact is charged.
    """

    needs_each_reply = True
    corrects_every_parameter = True

    estimator: Estimator = "rg_saga"  # type: ignore[assignment]
    """How g follows the model."""
    cohort: Count | None = None
    """Clients in a random contact; by default `costs.capacity`."""
    start: Literal["full", "cheap"] = "full"
    """`cheap` takes one random contact in place of the starting synchronisations."""
    delegate: Annotated[Choice, BeforeValidator(parse_choice)] = 0
    """A client's id; a list of ids, which all solve in one contact and are averaged; or `fastest`, as the start's
    replies show it."""
    on_failure: Literal["replace", "wait"] = "replace"
    """If no delegate is online or replies: let the fastest other client stand in for the round, at the arbitrary
    price, or wait and ask again."""
    batch_size: Count | Literal["full"] = "full"
    """Rows in a minibatch, for local steps and random contacts."""
    damping: float = Field(1, ge=0, le=1)
    """A factor on `g - grad f_1(x)`. Below 1 it steadies neural networks, and biases the result to the delegate."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if self.beta is not None and not self.estimator.takes_beta():
            raise InputError(f"estimator {self.estimator.kind} has no use for beta", ("beta",))
        uncorrected = isinstance(self.estimator, Sarah) and self.estimator.refresh == 0
        if self.start == "cheap" and (uncorrected or self.beta == 0):
            raise InputError("this estimator would never correct the error of a cheap start", ("start",))
        if self.start == "cheap" and isinstance(self.estimator, Exact):
            raise InputError("the exact estimator always contacts everyone", ("start",))
        return self

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        kind = written_kind("estimator", own, defaults)
        return key != "beta" or kind not in ("sample", "exact", "saga", "svrg", "sarah")

    def check(self, setting: Setting) -> None:
        check_cohort(self.cohort or 1, setting)
        if self.delegate != "fastest":
            named = self.delegate if isinstance(self.delegate, tuple) else (self.delegate,)
            if max(named) >= setting.clients:
                raise InputError(f"client ids run from 0 to {setting.clients - 1}", ("delegate",))
            check_cohort(len(named), setting, "delegate")

    def contacts_everyone(self) -> bool:
        return self.start == "full" or self.cohort is None or self.estimator.synchronises()

    def vectors_held(self, setting: Setting) -> int:
        cohort = self.cohort or setting.capacity
        return 3 * cohort + (2 * setting.clients if self.contacts_everyone() else ever_contacted(cohort, setting))

    async def init(self, fed: Federation) -> IcgmState:
        x, poll = fed.model.x, self._poll(fed)
        first = await poll.first(x)
        delegates = Delegates.appoint(self.delegate, first.replies, fed)
        return IcgmState(x, self.estimator.start(x, first, poll), delegates, Constants())

    async def step(self, state: IcgmState, fed: Federation) -> IcgmState:
        poll = self._poll(fed)
        solved = await self._solve(state, poll)
        shares = fed.shares[[reply.client for reply in solved]]
        x = state.x + fed.aggregate(solved, shares / shares.sum())
        beta = self.settle(state.constants, poll).beta
        return replace(state, x=x, estimate=await self.estimator.update(state.estimate, state.x, x, poll, beta))

    async def _solve(self, state: IcgmState, poll: Poll) -> list[Reply]:
        """The solutions of the subproblem, from the first delegates or stand-ins that reply."""
        x, g, fed, solver = state.x, state.estimate.g, poll.fed, self.local_steps
        attempts = state.delegates.attempts(fed, replace=self.on_failure == "replace")
        while True:
            solvers = next(attempts)
            if not await self.keep_measured(state.constants, x, g, solvers, poll):
                continue
            prox, smoothness, _, mean_steps = self.settle(state.constants, poll)
            steps, lr, best = solver.draw(fed, mean_steps), 1 / (prox + smoothness), solver.returns_best
            solve = Descend(x, steps, lr, poll.batch_size, prox=prox, recentre=g, damping=self.damping, best=best)
            if replies := await fed.ask(solvers, solve):
                return replies

    def _poll(self, fed: Federation) -> Poll:
        return Poll(fed, self.cohort or fed.setting.capacity, minibatch(self.batch_size), self.start == "cheap")
