"""FedAvg (McMahan et al. 2017), and with its options FedProx, FedAvgM, FedAdam and FedYogi."""

from dataclasses import dataclass, field, replace

from fedsim_des.algorithms.algorithm import State
from fedsim_des.algorithms.shared.local import Proximal
from fedsim_des.algorithms.shared.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.shared.server_optimizers import Moments, ServerOptimizer
from fedsim_des.federation.federation import Federation


@dataclass
class FedAvgState(State):
    memory: RoundMemory
    moments: Moments = field(default_factory=dict)


class FedAvg(Proximal, Rounds, kind="fedavg"):
    """Sampled clients train from x, and `x += sum of weight * (their model - x)`.

    A lost reply is not asked for again; `lost` says how the other weights make up for it.
    """

    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the aggregated update."""

    async def init(self, fed: Federation) -> FedAvgState:
        return FedAvgState(fed.model.x, self.start_rounds(fed))

    async def step(self, state: FedAvgState, fed: Federation) -> FedAvgState:
        replies, weights = await self.run_round(state.memory, fed, self.descent(fed, state.x, prox=self.prox))
        if not replies:
            return state
        update = fed.aggregate(replies, weights)
        return replace(state, x=self.server_optimizer.apply(state.x, update, state.moments, fed.round))
