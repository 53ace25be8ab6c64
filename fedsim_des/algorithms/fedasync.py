"""FedAsync (Xie et al. 2019)."""

from dataclasses import replace

from pydantic import Field

from fedsim_des.algorithms.shared.asynchronous import Asynchronous, AsyncState
from fedsim_des.federation.federation import Federation


class FedAsync(Asynchronous, kind="fedasync"):
    """Each reply is mixed in as it arrives, buffers too: `x = (1 - a) x + a x_i`, with `a = alpha * discount`."""

    applies_replies_alone = True

    alpha: float = Field(0.6, gt=0, le=1)
    """The mixing weight of a fresh reply."""

    async def step(self, state: AsyncState, fed: Federation) -> AsyncState:
        (reply,) = await self.collect(state, fed, 1)
        await fed.use([reply], ahead=True)
        mixing = self.alpha * self.discount(reply)
        fed.mix_buffers(mixing)
        return replace(state, x=state.x + fed.aggregate([reply], [mixing], [reply.x - state.x]))
