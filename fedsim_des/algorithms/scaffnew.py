"""Scaffnew, or ProxSkip (Mishchenko et al. 2022)."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator

from fedsim_des.algorithms.algorithm import State, minibatch
from fedsim_des.algorithms.shared.full_participation import FullParticipation
from fedsim_des.algorithms.shared.variates import with_own_shifts, without_second_feedback
from fedsim_des.core.options import Count
from fedsim_des.core.work import Descend, Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting


@dataclass
class ScaffnewState(State):
    shifts: dict[int, Vector] = field(default_factory=dict)
    """Each client's -h_i."""


class Scaffnew(FullParticipation, kind="scaffnew"):
    """All clients repeat `z_i -= lr (grad f_i(z_i) - h_i)`. After each step, with probability p, x becomes the mean
    of the z_i and `h_i += p / lr (x - z_i)`.

    A round is one such averaging. The h_i stay on the clients, so one vector goes each way. They must sum to zero,
    so a round waits for offline clients, and asks lost ones again, charged.
    """

    needs_each_reply = True

    probability: float = Field(0.1, ge=1e-6, le=1)
    """p: a round has 1 / p local steps on average."""
    batch_size: Count | Literal["full"] = "full"
    """Rows in a minibatch; `full` is the exact gradient."""

    @model_validator(mode="after")
    def _one_feedback(self) -> Self:
        return without_second_feedback(self)

    def vectors_held(self, setting: Setting) -> int:
        return 2 * setting.clients

    async def init(self, fed: Federation) -> ScaffnewState:
        return ScaffnewState(fed.model.x)

    async def step(self, state: ScaffnewState, fed: Federation) -> ScaffnewState:
        p, lr, shifts = self.probability, self.lr.at(fed.round), state.shifts
        descent = Descend(state.x, int(fed.rng("local steps").geometric(p)), lr, minibatch(self.batch_size))
        x, replies = await self.average(state.x, with_own_shifts(descent, shifts.get), fed)
        if lr:
            for reply in replies:
                shifts[reply.client] = shifts.get(reply.client, 0) + p / lr * (reply.x - x)
        return ScaffnewState(x, shifts)
