"""The facts about a study that hold for all its seeds."""

from dataclasses import dataclass

from fedsim_des.core.layout import Layout
from fedsim_des.federation.budget import Costs, Stop
from fedsim_des.world.fleet import Server


@dataclass(frozen=True)
class Setting:
    clients: int
    costs: Costs
    stop: Stop
    server: Server
    payload: float
    """The bytes of one model-sized vector on the wire."""
    layout: Layout
    has_power: bool
    has_price: bool
    timed_clients: int
    """How many clients' jobs take any time."""
    loses_clients: bool
    """Whether any client can be offline or drop out."""
    loses_slow_jobs: bool
    """Whether that is the likelier the later a job ends."""
    shares_links: bool
    """Whether transfers compete for the capacity of a cell, a backhaul or the server."""
    has_data: bool
    timing_only: bool
    edges: int = 1
    """The cells, and the groups without any."""
    sized: bool = True
    """False where neither a problem nor a `payload` gives a vector a size, so the tables show no bytes."""

    @property
    def capacity(self) -> int:
        """The most clients that one contact can reach."""
        return min(self.costs.limit or self.clients, self.clients)
