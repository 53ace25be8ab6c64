"""FedBuff (Nguyen et al. 2022)."""

from dataclasses import replace

from fedsim_des.algorithms.shared.asynchronous import Asynchronous, AsyncState
from fedsim_des.algorithms.shared.server_optimizers import ServerOptimizer
from fedsim_des.core.options import Steps
from fedsim_des.federation.federation import Federation


class FedBuff(Asynchronous, kind="fedbuff"):
    """After every `buffer` replies, the server applies the mean of their discounted updates."""

    buffer: Steps = 10
    """Replies in each update. A fast client may give several."""
    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the mean update."""

    def weight_under_privacy(self) -> float:
        return 1 / self.buffer

    async def step(self, state: AsyncState, fed: Federation) -> AsyncState:
        replies = await self.collect(state, fed, self.buffer)
        await fed.use(replies)
        update = fed.aggregate(replies, [self.discount(reply) / self.buffer for reply in replies])
        return replace(state, x=self.server_optimizer.apply(state.x, update, state.moments, fed.round))
