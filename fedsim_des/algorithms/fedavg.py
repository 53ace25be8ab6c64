"""FedAvg (McMahan et al. 2017), and with its options FedProx, FedAvgM, FedAdam and FedYogi."""

from dataclasses import dataclass, field, replace

from fedsim_des.algorithms.algorithm import State, combine, ever_contacted
from fedsim_des.algorithms.compression import Compression
from fedsim_des.algorithms.local import ClientOptions
from fedsim_des.algorithms.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.server_optimizers import Moments, ServerOptimizer
from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting


@dataclass
class FedAvgState(State):
    memory: RoundMemory
    moments: Moments = field(default_factory=dict)
    residuals: dict[int, Vector] = field(default_factory=dict)


class FedAvg(ClientOptions, Rounds, kind="fedavg"):
    """Sampled clients train from x, and `x += sum of weight * (their model - x)`.

    A lost reply is not asked for again; `lost` says how the other weights make up for it.
    """

    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the aggregated update."""
    compression: Compression | None = None
    """How clients shrink their uploads."""

    def vectors_held(self, setting: Setting) -> int:
        cohort = super().vectors_held(setting)
        return cohort + (ever_contacted(cohort, setting) if self.compression and self.compression.error_feedback else 0)

    async def init(self, fed: Federation) -> FedAvgState:
        return FedAvgState(fed.model.x, self.start_rounds(fed))

    async def step(self, state: FedAvgState, fed: Federation) -> FedAvgState:
        codec = self.compression
        work = self.descent(fed, state.x, prox=self.prox, optimizer=self.optimizer)
        replies = await self.run_round(state.memory, fed, work, up=codec.vectors(fed.setting) if codec else 1)
        if not replies:
            return state
        updates = (codec.decode(reply, state.residuals, fed) if codec else reply.update for reply in replies)
        update = combine(0 * state.x, (reply.weight for reply in replies), updates)
        return replace(state, x=self.server_optimizer.apply(state.x, update, state.moments, fed.round))
