"""Hierarchical FedAvg (Liu et al. 2020): clients, an edge server in each cell, and the server."""

from dataclasses import dataclass, field, replace

from fedsim_des.algorithms.algorithm import State, chain
from fedsim_des.algorithms.shared.local import Proximal
from fedsim_des.algorithms.shared.rounds import RoundMemory, Rounds
from fedsim_des.algorithms.shared.server_optimizers import Moments, ServerOptimizer
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Steps
from fedsim_des.core.units import PositiveDuration
from fedsim_des.federation.channels import Channel
from fedsim_des.federation.combiners import Combiner
from fedsim_des.federation.edge import Edge
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.hierarchy import Hierarchy
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.setting import Setting


@dataclass
class HierarchicalState(State):
    moments: Moments = field(default_factory=dict)
    edges: dict[int, tuple[RoundMemory, Moments]] = field(default_factory=dict)
    """What each edge has learnt of its clients, and its optimiser's moments, by its first client."""


class Hierarchical(Proximal, Rounds, kind="hierarchical"):
    """Each cell's edge server runs `edge_rounds` of FedAvg from x, at its own pace, and the server averages the edges.

    `cohort`, the sampler, the round policy and `compression` are those of each edge's rounds.
    """

    edge_rounds: Steps = 2
    """An edge's rounds for each update of the server's model."""
    edge_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How an edge applies its clients' aggregated update."""
    server_optimizer: ServerOptimizer = "sgd"  # type: ignore[assignment]
    """How the server applies the edges' aggregated update."""
    server_deadline: PositiveDuration | None = None
    """The server goes on after this long, without the edges that are not back. By default it waits for all."""
    server_combine: Combiner | None = None
    """How the edges' updates become one vector; by default as `combine` says."""
    backhaul_compression: Channel | None = None
    """Shrinks what each edge sends to the server."""
    backhaul_download_compression: Channel | None = None
    """Shrinks what the server sends to each edge."""

    async def init(self, fed: Federation) -> HierarchicalState:
        return HierarchicalState(fed.model.x)

    async def step(self, state: HierarchicalState, fed: Federation) -> HierarchicalState:
        async def at_edge(edge: Edge) -> None:
            if edge.first_client not in state.edges:
                state.edges[edge.first_client] = self.start_rounds(edge), {}
            memory, moments = state.edges[edge.first_client]
            for _ in range(self.edge_rounds):
                x = edge.model.x
                replies, weights = await self.run_round(memory, edge, self.descent(edge, x, prox=self.prox))
                if replies:
                    x = self.edge_optimizer.apply(x, edge.aggregate(replies, weights), moments, fed.round)
                await edge.close_round(x)

        edges = fed.part(Hierarchy)
        reports = await edges.ask(at_edge, self.server_deadline)
        if not reports:
            return state
        update = edges.aggregate(reports)
        return replace(state, x=self.server_optimizer.apply(state.x, update, state.moments, fed.round))

    def seams(self) -> Seams:
        for key in ("privacy", "secure_aggregation"):
            if getattr(self, key):
                cause = f"`{key}` covers one sum of one cohort in each round, and hierarchical has many, in two tiers"
                raise InputError(f"{cause}: use fedavg, which runs on cells too", (key,))
        seams = super().seams()
        down, up = chain(self, "backhaul_download_compression"), chain(self, "backhaul_compression")
        return replace(seams, backhaul=Seams(down, up, self.server_combine or seams.combiner))

    def check(self, setting: Setting) -> None:
        super().check(setting)
        if self.sampler.kind == "adaptive" or self.as_run() is not self:
            cause = f"{self.describe()['sampler']} plans for the whole fleet, and each edge draws from its own cell"
            raise InputError(f"{cause}: use `statistical` or `tiered`", ("sampler",))
        if getattr(self.sampler, "times", None) == "oracle":
            raise InputError("an edge server is not told its clients' true times: use `measured`", ("sampler", "times"))

    def vectors_held(self, setting: Setting) -> int:
        return min(setting.clients, super().vectors_held(setting) * setting.edges) + self.edge_rounds * setting.edges
