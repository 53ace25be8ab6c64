"""SCAFFOLD (Karimireddy et al. 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from fedsim_des.algorithms.algorithm import State, ever_contacted
from fedsim_des.algorithms.shared.local import check_move_shows_gradient, effective_steps, move_shows_gradient
from fedsim_des.algorithms.shared.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.shared.server_optimizers import Moments, ServerOptimizer
from fedsim_des.algorithms.shared.variates import Variates, with_own_shifts, without_second_feedback
from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Fetch, Gradient, Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.federation.setting import Setting


def _arabic(option: object) -> object:
    return {"I": 1, "II": 2, "1": 1, "2": 2}.get(option.upper(), option) if isinstance(option, str) else option


@dataclass
class ScaffoldState(State):
    memory: RoundMemory
    variates: Variates
    moments: Moments = field(default_factory=dict)


class Scaffold(Rounds, kind="scaffold"):
    """FedAvg with control variates: clients repeat `y -= lr (grad f_i(y) - c_i + c)`, and c is the mean of the c_i.

    A job takes x and c down, and its update up. Option 1 also sends the new c_i; under option 2 the server works
    out its change from the update. A lost or late reply is not asked for again, and leaves its c_i as it was.
    The c_i of a client that leaves for good stays in c, and the model drifts along it.
    """

    needs_each_reply = True

    option: Annotated[Literal[1, 2], BeforeValidator(_arabic)] = 2
    """1 (or I): c_i becomes the exact `grad f_i(x)`. 2 (or II): it becomes `c_i - c + (x - y) / (steps lr)`."""
    charge: Literal["textbook", "paper"] = "textbook"
    """`textbook`: the c_i start at zero, and a round is one contact. `paper`, as Jiang et al. count it: they start
    from a full synchronisation, and each round collects them in a second, arbitrary contact."""
    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the aggregated update; its `lr` is SCAFFOLD's global rate."""

    @model_validator(mode="after")
    def _whole_gradient(self) -> Self:
        if self.partial_work and self.option == 1:
            raise InputError("option 1 needs an exact gradient, which cannot be cut short; use 2", ("partial_work",))
        if self.option == 2:
            check_move_shows_gradient(self.optimizer, "use `sgd` without `clip`, or `option: 1`")
        return self

    @model_validator(mode="after")
    def _one_feedback(self) -> Self:
        return without_second_feedback(self) if self.option == 2 else self

    @classmethod
    def inherits(cls, key: str, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
        if key == "optimizer" and _arabic(own.get("option", defaults.get("option", 2))) == 2:
            return move_shows_gradient(defaults[key])
        return super().inherits(key, own, defaults)

    def contacts_everyone(self) -> bool:
        return self.charge == "paper" or super().contacts_everyone()

    def vectors_held(self, setting: Setting) -> int:
        cohort = super().vectors_held(setting)
        return 3 * cohort + (setting.clients if self.charge == "paper" else ever_contacted(cohort, setting))

    async def init(self, fed: Federation) -> ScaffoldState:
        x = fed.model.x
        variates = Variates.filled(0 * x)
        if self.charge == "paper":
            replies = await fed.ask(fed.everyone(), Gradient((x,)))
            variates.put(fed, {reply.client: reply.gradients[0] for reply in replies})
        return ScaffoldState(x, self.start_rounds(fed), variates)

    async def step(self, state: ScaffoldState, fed: Federation) -> ScaffoldState:
        x, variates, c = state.x, state.variates, state.variates.mean
        descent = self.descent(fed, x, shift=c, gradient_at_start=self.option == 1)
        work = with_own_shifts(descent, lambda client: -variates[client])
        replies, weights = await self.run_round(state.memory, fed, work, up=1 if self.charge == "paper" else None)
        if not replies:
            return state
        new = {reply.client: self._new_variate(reply, variates[reply.client], c, fed) for reply in replies}
        variates.put(fed, await self._fetch(new, state.memory, fed) if self.charge == "paper" else new)
        update = fed.aggregate(replies, weights)
        return replace(state, x=self.server_optimizer.apply(x, update, state.moments, fed.round))

    def _new_variate(self, reply: Reply, own: Vector, c: Vector, fed: Federation) -> Vector:
        if self.option == 1:
            return reply.gradients[0]
        length = self.lr.at(fed.round) * effective_steps(self.optimizer, reply.steps)
        return own - c - reply.update / length if length else own

    async def _fetch(self, new: dict[int, Vector], memory: RoundMemory, fed: Federation) -> dict[int, Vector]:
        """Those of the clients' new control variates that a second contact brings to the server."""
        deadline = self.deadline.seconds(fed.round, memory.times) if self.deadline else None
        jobs = fed.gather(Selection(np.array(list(new))), lambda client: Fetch(new[client]), deadline=deadline)
        arrived = [job for job in jobs if job.usable]
        await fed.use(arrived)
        return {reply.client: reply.gradients[0] for reply in arrived}
