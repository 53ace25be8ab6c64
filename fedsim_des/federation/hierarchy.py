"""The server's side of a federation with edge servers: it sends them its model, and combines what they send back."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from fedsim_des.core.units import ticks
from fedsim_des.core.work import Descend, Result, Vector
from fedsim_des.federation.edge import Edge, NobodyLeft
from fedsim_des.federation.exchange import STUCK
from fedsim_des.federation.interleaving import Interleaving, Wait
from fedsim_des.federation.pipeline import Pipeline, PipelineState, Seams
from fedsim_des.federation.records import Model, Reply, RunEnded, Visit
from fedsim_des.federation.simulation import ServerState, Simulation
from fedsim_des.world.fleet import Fleet
from fedsim_des.world.job import Job

Program = Callable[[Edge], Awaitable[None]]
"""What an edge does with the server's model. It leaves its own in `edge.model`."""
Report = tuple[Edge, Visit, Reply]


class Hierarchy:
    """To the backhaul's channels and to the server's combiner, each edge is a client that descends from the model."""

    def __init__(self, simulation: Simulation) -> None:
        assert simulation.seams.backhaul
        self._server = simulation.branch(simulation.seams.backhaul, simulation.state)
        self._exchange = self._server.exchange
        self._no_channels = Pipeline(Seams(), simulation.setting, simulation.seed)
        self._uncomputed: deque[Reply] = deque()
        self._edges = []
        for members, cell in _cells(simulation.fleet):
            if simulation.shares[members.start : members.stop].any():
                fresh = ServerState(simulation.model), PipelineState(server=members.start)
                branch = simulation.branch(simulation.seams, *simulation.state.edges.setdefault(members.start, fresh))
                self._edges.append(Edge(branch, members, cell, self._uncomputed))

    async def ask(self, program: Program, deadline: float | None) -> list[Report]:
        """Have each edge that has an available client run `program`. Gives the models that came back in time."""
        exchange = self._exchange
        while not (edges := [edge for edge in self._edges if edge.any_available()]):
            exchange.wait(None, None)
        exchange.check_may_send()
        visits = exchange.state.visits = [Visit(edge.cell, exchange.now) for edge in edges]
        reports: list[Report] = []
        interleaving = Interleaving(exchange)
        await interleaving.run(
            [self._visit(edge, visit, program, reports) for edge, visit in zip(edges, visits, strict=True)],
            close=None if deadline is None else exchange.now + ticks(deadline),
        )
        self._uncomputed.clear()
        self._give_up(edges, visits)
        if interleaving.stood_still and not reports:
            if exchange.roster.next_online() is None:
                raise RunEnded("stalled", STUCK)
            exchange.wait(None, None)
        return sorted(reports, key=lambda report: report[0].first_client)

    def aggregate(self, reports: list[Report]) -> Vector:
        """The edges' updates, weighted by their cells' shares of the objective. Their buffers are combined too."""
        server, whole = self._server, sum(edge.share for edge, _, _ in reports)
        weights, replies = [edge.share / whole for edge, _, _ in reports], [reply for _, _, reply in reports]
        for reply in replies:
            reply.result = self._exchange.pipeline.upload(reply)
        update, effective = server.combine((reply.update for reply in replies), weights, "update")
        if server.model.buffers is not None:
            buffers = [own for reply in replies if (own := reply.numbers.buffers) is not None]
            server.state.next_buffers = server.combine(buffers, weights, "buffers").vector  # type: ignore[assignment]
        for (edge, visit, _), weight, real in zip(reports, weights, effective, strict=True):
            visit.outcome, visit.weight, visit.effective_weight = "used", weight, float(real)
            for job in edge.used:
                job.weight *= weight
                if job.effective_weight is not None:
                    job.effective_weight *= real
            edge.begin(server.model)  # So that no checkpoint holds a model for each edge.
        return update

    async def _visit(self, edge: Edge, visit: Visit, program: Program, reports: list[Report]) -> None:
        exchange, model, round = self._exchange, self._server.model, self._exchange.state.round
        channels = self._no_channels if edge.cell is None else exchange.pipeline
        work, sender = Descend(model.x, 0, 0.0), edge.cell or 0
        down, up, seconds, download = channels.traffic(sender, work, model.buffers, None, None, round)
        edge.begin(Model(download.work.start, download.buffers) if download else model)  # type: ignore[union-attr]
        await self._carry(visit, down, 0)
        visit.download_end = exchange.now
        with suppress(NobodyLeft):
            await program(edge)
        visit.edge_rounds = edge.updates
        if not edge.updates:
            visit.outcome, visit.compute_end, visit.end = "empty", exchange.now, exchange.now
            return
        if seconds:
            await Wait(exchange.now + ticks(seconds))
        visit.compute_end = exchange.now
        await self._carry(visit, 0, up)
        visit.end = exchange.now
        job = Job(-1, sender, 0, 0, down, up, number=round)
        reply = Reply(sender, work, job, None, model.buffers, download)  # type: ignore[arg-type]
        reply.result = Result(edge.model.x, buffers=edge.model.buffers)
        channels.acknowledge(reply)
        reports.append((edge, visit, reply))

    async def _carry(self, visit: Visit, down: float, up: float) -> None:
        if visit.cell is not None:
            await Wait(transfer=self._exchange.carry(visit, down, up))

    def _give_up(self, edges: list[Edge], visits: list[Visit]) -> None:
        """All the work of an edge that missed the close is wasted."""
        exchange = self._exchange
        exchange.give_up(list(exchange.state.flight.values()), cancel=True)
        for edge, visit in zip(edges, visits, strict=True):
            if visit.end is None:
                visit.outcome, visit.edge_rounds = "late", edge.updates
                exchange.end_visit(visit)
                for job in edge.used:
                    job.outcome = "late"
                    if personal := self._server.personal:
                        personal.undo(job.client)


def _cells(fleet: Fleet) -> Iterator[tuple[range, int | None]]:
    """The clients of each cell, and those of each group that has none."""
    for part in fleet.parts:
        if part.group.cell is None:
            yield range(part.first, part.first + part.count), None
        elif part.count:
            for cell in range(fleet.cell_of(part.first), fleet.cell_of(part.first + part.count - 1) + 1):
                yield fleet.members(cell), cell
