"""The shared links of one run, and those that each job crosses."""

from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import simpy

from fedsim_des.world.capacities import Capacities, server_limits
from fedsim_des.world.cells import Cells
from fedsim_des.world.fleet import Fleet
from fedsim_des.world.flight import Flight, Links
from fedsim_des.world.groups import Server
from fedsim_des.world.job import Job, Route
from fedsim_des.world.link import SharedLink
from fedsim_des.world.stages import DOWNLOAD, UPLOAD
from fedsim_des.world.tree import Branch, Trunk, bottleneck

_TRANSFERS = DOWNLOAD, UPLOAD
_SERVER = {DOWNLOAD: "egress", UPLOAD: "ingress"}


class Network:
    """Without cells, a steady link of the server is a trunk whose branches would add nothing, so it has none."""

    def __init__(
        self, env: simpy.Environment, fleet: Fleet, server: Server, seed: int, on_end: Callable[[int, int], None]
    ) -> None:
        self._servers: dict[int, SharedLink] = {}
        direct: dict[int, SharedLink | Branch] = {}
        for stage in _TRANSFERS:
            limits = server_limits(getattr(server, _SERVER[stage]), _SERVER[stage], fleet.seed, seed)
            if fleet.cells or any(limit.curve or not limit.base for limit in limits):
                trunk = self._servers[stage] = Trunk(env, limits, on_end)
                if limits:
                    direct[stage] = Branch(trunk, ())
            elif limits:
                direct[stage] = self._servers[stage] = SharedLink(env, limits[0].base, on_end)
        self.direct: Links = (None, direct.get(DOWNLOAD), None, None, None, direct.get(UPLOAD))
        """The links of a job outside any cell."""
        self._edges = {stage: Trunk(env, (), on_end) for stage in _TRANSFERS if fleet.cells}
        """These only keep the time of the transfers that stay in their cells."""
        self.links = [*self._servers.values(), *self._edges.values()]
        self.has_tree = any(isinstance(link, Trunk) for link in self.links)
        self._has_cells = bool(fleet.cells)
        self._branches: WeakValueDictionary[tuple[int, Route, int], Branch] = WeakValueDictionary()
        """Each lives as long as a flight holds it."""
        self._through: dict[int, tuple[bool, int]] = {}
        """For each cell with jobs: whether they go straight to the server, and their number."""

    def enter(self, job: Job, cells: Cells, limits: dict[int, list[Capacities | None]]) -> Links:
        """The links of a job in a cell. `limits` has the cell's and the backhaul's, for each transfer."""
        assert job.cell is not None
        through, jobs = self._through.get(job.cell, (job.route == "server", 0))
        if through != (job.route == "server"):  # Their links would not form a tree.
            raise ValueError("a cell cannot have jobs for its edge server and jobs that pass it at the same time")
        self._through[job.cell] = through, jobs + 1
        links: list[Branch | None] = [None] * (UPLOAD + 1)
        for stage in _TRANSFERS:
            if not (branch := self._branches.get(key := (job.cell, job.route, stage))):
                cell, backhaul = limits[stage]
                crossed = {"server": (cell, backhaul), "edge": (cell,), "backhaul": (backhaul,)}[job.route]
                own = [each.limit(job.cell - cells.first) for each in crossed if each]
                trunk = self._edges[stage] if job.route == "edge" else self._servers[stage]
                assert isinstance(trunk, Trunk)
                if own or trunk.limits:
                    branch = self._branches[key] = Branch(trunk, own)
            links[stage] = branch
        return links

    def leave(self, cell: int) -> None:
        through, jobs = self._through.pop(cell)
        if jobs > 1:
            self._through[cell] = through, jobs - 1

    def join(self, flights: list[Flight], stage: int, now: int) -> None:
        """Begin transfers that depend on each other through their windows."""
        if type(link := self._servers.get(stage)) is SharedLink:
            share = link.share_with([flight.begin(stage) for flight in flights])
            for flight in flights:
                flight.send(stage, now, share)
            return
        trunks: dict[Trunk, list[tuple[Flight, Branch]]] = {}
        for flight in flights:
            branch = flight.links[stage]
            assert isinstance(branch, Branch)
            trunks.setdefault(branch.trunk, []).append((flight, branch))
        for trunk, own in trunks.items():
            shares = trunk.shares_with([(branch, flight.begin(stage)) for flight, branch in own])
            for (flight, _), share in zip(own, shares, strict=True):
                flight.send(stage, now, share)

    def close(self, flight: Flight) -> None:
        """Write a job's bottlenecks."""
        job, found = flight.job, []
        for stage, moved in zip(_TRANSFERS, (job.bytes_down, job.bytes_up), strict=True):
            if isinstance(branch := flight.links[stage], Branch):
                found.append(bottleneck(branch.held(job.id)))
                branch.past.pop(job.id, None)
            else:
                found.append("client" if moved and flight.work[stage] else None)
        if self._has_cells:
            job.bottlenecks = found[0], found[1]

    def snapshot(self, flight: Flight) -> list[str]:
        return [str(link.held(flight.job.id)) for link in flight.links if isinstance(link, Branch)]

    def restore(self, flight: Flight, saved: Sequence[str]) -> None:
        for branch, held in zip((link for link in flight.links if isinstance(link, Branch)), saved, strict=True):
            if int(held):
                branch.past[flight.job.id] = int(held)
