"""Send a log's jobs through the simulated world, at the times at which they were really sent."""

from collections import defaultdict, deque
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.fleet import Fleet, Group, Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World


class Replay:
    """`jobs` are a log's, with whole numbers of `steps` and `samples`, and `bytes_down` and `bytes_up`."""

    def __init__(self, jobs: pd.DataFrame, clients: int) -> None:
        self._clients, self._count = clients, len(jobs)
        table = jobs.reset_index(drop=True).fillna({"steps": 1, "samples": 1}).astype({"steps": int, "samples": int})
        columns = ["client", "steps", "samples", "bytes_down", "bytes_up"]
        self._runs = [
            list(zip(map(ticks, run["start_s"]), run[columns].itertuples(name=None), strict=True))
            for _, run in table.groupby("run")
        ]

    def __call__(self, groups: list[dict[str, Any]], server: dict[str, Any], seed: int = 0) -> np.ndarray:
        """Each job's seconds of download, compute and upload, a row for each phase, under these keys."""
        fleet = Fleet(tuple(map(Group.model_validate, groups)), self._clients, 0)
        marks = np.zeros((self._count, 4))
        for run in self._runs:
            for job in _play(World(fleet, Server.model_validate(server), seed, payload=1), run):
                marks[job.id] = job.start, job.download_end, job.compute_end, job.end
        return np.diff(marks).T / NS


def _play(world: World, run: list[tuple[int, tuple]]) -> list[Job]:
    """A job whose client is still busy waits for it."""
    ended: list[Job] = []
    waiting: defaultdict[int, deque[Job]] = defaultdict(deque)

    def advance(until: int | None) -> None:
        while news := world.advance(until):
            ended.extend(news)
            world.start([waiting[job.client].popleft() for job in news if waiting[job.client]])

    for start, size in run:
        if start > world.now:
            advance(start)
        job = Job(*size)
        if world.busy[job.client]:
            waiting[job.client].append(job)
        else:
            world.start([job])
    advance(None)
    return ended
