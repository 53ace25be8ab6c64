"""SCAFFOLD (Karimireddy et al. 2020)."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from fedsim_des.algorithms.algorithm import State, add_updates, ever_contacted
from fedsim_des.algorithms.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.server_optimizers import Moments, ServerOptimizer
from fedsim_des.algorithms.table import Table, shifted
from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Gradient, Result
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.federation.setting import Setting


def _arabic(option: object) -> object:
    return {"I": 1, "II": 2, "1": 1, "2": 2}.get(option.upper(), option) if isinstance(option, str) else option


@dataclass
class ScaffoldState(State):
    memory: RoundMemory
    variates: Table
    moments: Moments = field(default_factory=dict)


class Scaffold(Rounds, kind="scaffold"):
    """FedAvg with control variates: clients repeat `y -= lr (grad f_i(y) - c_i + c)`, and c is the mean of the c_i.

    A job takes x and c down, and its update up. Option 1 also sends the new c_i; under option 2 the server works
    out its change from the update. A lost or late reply is not asked for again, and leaves its c_i as it was.
    The c_i of a client that leaves for good stays in c, and the model drifts along it.
    """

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
        return self

    def contacts_everyone(self) -> bool:
        return self.charge == "paper" or super().contacts_everyone()

    def vectors_held(self, setting: Setting) -> int:
        cohort = super().vectors_held(setting)
        return 3 * cohort + (setting.clients if self.charge == "paper" else ever_contacted(cohort, setting))

    async def init(self, fed: Federation) -> ScaffoldState:
        x = fed.model.x
        variates = Table.filled(0 * x)
        if self.charge == "paper":
            for reply in await fed.ask(fed.everyone(), Gradient((x,))):
                variates.put(fed, reply.client, reply.gradients[0])
        return ScaffoldState(x, self.start_rounds(fed), variates)

    async def step(self, state: ScaffoldState, fed: Federation) -> ScaffoldState:
        x, variates, c = state.x, state.variates, state.variates.mean
        corrected = shifted(self.descent(fed, x, gradient_at_start=self.option == 1), lambda i: c - variates[i])
        replies = await self.run_round(state.memory, fed, corrected, up=1 if self.charge == "paper" else None)
        if not replies:
            return state
        lr = self.lr.at(fed.round)
        for reply in await self._collected(replies, state.memory, fed):
            if self.option == 1:
                variates.put(fed, reply.client, reply.gradients[0])
            elif lr * reply.job.steps:
                variates.put(fed, reply.client, variates[reply.client] - c - reply.update / (lr * reply.job.steps))
        update = add_updates(0 * x, replies)
        return replace(state, x=self.server_optimizer.apply(x, update, state.moments, fed.round))

    async def _collected(self, replies: list[Reply], memory: RoundMemory, fed: Federation) -> list[Reply]:
        """The replies whose new control variates reach the server."""
        if self.charge == "textbook":
            return replies
        again = Selection([reply.client for reply in replies])  # type: ignore[arg-type]
        deadline = self.deadline.seconds(fed.round, memory.times) if self.deadline else None
        arrived = [job for job in fed.gather(again, Gradient(()), up=1, deadline=deadline) if job.usable]
        for job in arrived:
            job.result = Result()  # The first contact did the computing.
        await fed.use(arrived)
        clients = {job.client for job in arrived}
        return [reply for reply in replies if reply.client in clients]
