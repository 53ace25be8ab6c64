"""FedDyn (Acar et al. 2021)."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from fedsim_des.algorithms.algorithm import State, ever_contacted
from fedsim_des.algorithms.shared.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.shared.variates import Variates, with_own_shifts
from fedsim_des.core.work import Gradient
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting


@dataclass
class FedDynState(State):
    memory: RoundMemory
    corrections: Variates


class FedDyn(Rounds, kind="feddyn"):
    """Sampled clients minimise `f_i(y) - <h_i, y> + prox |y - x|^2 / 2` and set `h_i -= prox (y - x)`. Then x
    becomes the mean of their y, less the mean of all h_i over `prox`.

    The h_i stay on the clients, so one vector goes each way. A lost or late reply is not asked for again, and leaves
    its h_i as it was. The h_i of a client that leaves for good stays in the mean, and the model drifts along it.
    """

    needs_each_reply = True

    prox: float = Field(1, gt=0)
    """FedDyn's alpha."""
    start: Literal["full", "cheap"] = "full"
    """`full`: a synchronisation sets `h_i = grad f_i(x) - grad f(x)`. `cheap`: they start at zero, at no cost."""

    def contacts_everyone(self) -> bool:
        return self.start == "full" or super().contacts_everyone()

    def vectors_held(self, setting: Setting) -> int:
        cohort = super().vectors_held(setting)
        return 2 * cohort + (2 * setting.clients if self.start == "full" else ever_contacted(cohort, setting))

    async def init(self, fed: Federation) -> FedDynState:
        x = fed.model.x
        corrections = Variates.filled(0 * x)
        if self.start == "full" and (replies := await fed.ask(fed.everyone(), Gradient((x,)))):
            shares = fed.shares[[reply.client for reply in replies]]
            mean = fed.combine((reply.gradients[0] for reply in replies), (shares / shares.sum()).tolist(), "gradient")
            corrections.rows = {reply.client: reply.gradients[0] - mean for reply in replies}
        return FedDynState(x, self.start_rounds(fed), corrections)

    async def step(self, state: FedDynState, fed: Federation) -> FedDynState:
        x, h = state.x, state.corrections
        work = with_own_shifts(self.descent(fed, x, prox=self.prox), lambda client: -h[client])
        replies, weights = await self.run_round(state.memory, fed, work)
        if not replies:
            return state
        h.put(fed, {reply.client: h[reply.client] - self.prox * reply.update for reply in replies})
        return replace(state, x=x + (fed.aggregate(replies, weights) - h.mean / self.prox))
