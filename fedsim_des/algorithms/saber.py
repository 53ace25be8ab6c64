"""SABER (Mishchenko et al. 2024)."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from fedsim_des.algorithms.algorithm import State, check_cohort
from fedsim_des.algorithms.shared.estimators import GradientEstimate, Sarah
from fedsim_des.algorithms.shared.local import LocalTraining
from fedsim_des.algorithms.shared.polls import Poll, ask_random
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Count, Probability
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting


@dataclass
class SaberState(State):
    estimate: GradientEstimate


class Saber(LocalTraining, kind="saber"):
    """One random client minimises `f_j(y) + <v - grad f_j(x), y> + prox |y - x|^2 / 2`. Then v is taken afresh at a
    full synchronisation, or `v += grad f_S(y) - grad f_S(x)` on a random cohort.

    A lost solve goes to another random client. A cohort carries on with the replies that arrive. A synchronisation
    waits for offline clients and asks lost ones again. Every such contact is charged.
    """

    applies_replies_alone = True
    corrects_every_parameter = True

    variant: Literal["full", "partial"] = "full"
    """`partial` synchronises only at the start, so the errors of v are never corrected."""
    cohort: Count | None = None
    """Clients in S; by default `costs.capacity`."""
    prox: float = Field(1, ge=0)
    """1 / eta."""
    refresh: Probability | None = None
    """The chance of a full synchronisation in a round; by default the cohort's share of the clients."""
    batch_size: Count | Literal["full"] = "full"
    """Rows in a minibatch of the local solve; `full` is the exact gradient."""

    @model_validator(mode="after")
    def _refreshed(self) -> Self:
        if self.variant == "partial" and self.refresh:
            raise InputError("the partial variant never synchronises again", ("refresh",))
        return self

    def check(self, setting: Setting) -> None:
        super().check(setting)
        check_cohort(self.cohort or 1, setting)

    def reads_numbers(self) -> bool:
        return False

    def contacts_everyone(self) -> bool:
        return True

    def vectors_held(self, setting: Setting) -> int:
        return 2 * setting.clients

    async def init(self, fed: Federation) -> SaberState:
        return SaberState(fed.model.x, GradientEstimate((await self._poll(fed).everyone(fed.model.x)).mean()))

    async def step(self, state: SaberState, fed: Federation) -> SaberState:
        (solved,) = await ask_random(fed, 1, self.descent(fed, state.x, prox=self.prox, recentre=state.estimate.g))
        x = state.x + fed.aggregate([solved], [1.0])
        estimator = Sarah(refresh=self.refresh if self.variant == "full" else 0)
        return SaberState(x, await estimator.update(state.estimate, state.x, x, self._poll(fed), 0))

    def _poll(self, fed: Federation) -> Poll:
        return Poll(fed, self.cohort or fed.setting.capacity)
