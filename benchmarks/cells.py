"""The host's time for a job, in fleets of 10 and 10,000 cells: `python -m benchmarks.cells`."""

import gc
import time
from itertools import count

import numpy as np

from fedsim_des.world.fleet import Fleet, Group, Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World

SIZE, PAYLOAD, JOBS = 2, 1e6, 20_000
SPREAD = 5
"""About the seconds of a job."""


def microseconds(cells: int, server_mbit: float | None, transport: str) -> float:
    """Every client is always at work. First jobs are left out, and drawn out at random to put the fleet out of step.

    `JOBS` is a whole turn of the larger fleet, which would otherwise have more than its share of some stages.
    """
    rate = {"kind": "lognormal", "median": "20Mbit/s", "sigma": 0.5}
    backhaul = {"download": "15Mbit/s", "upload": "15Mbit/s", "latency": "5ms"}
    cell = {"clients": SIZE, "ingress": "8Mbit/s", "egress": "20Mbit/s", "backhaul": backhaul}
    compute = {"kind": "exponential", "mean": "1s", "per": "job"}
    group = Group(compute=compute, download=rate, upload=rate, latency="10ms", transport=transport, cell=cell)
    limit = server_mbit and f"{server_mbit * cells}Mbit/s"
    world, ids = World(Fleet((group,), cells * SIZE, 0), Server(ingress=limit, egress=limit), 0, PAYLOAD), count()

    def serve(clients: list[int]) -> int:
        world.start([Job(next(ids), client, 1, 1, PAYLOAD, PAYLOAD) for client in clients])
        return len(clients)

    def run(jobs: int) -> float:
        start, done = time.process_time(), 0
        while done < jobs:
            done += serve([job.client for job in world.advance(None)])
        return 1e6 * (time.process_time() - start) / done

    delays = enumerate(np.random.default_rng(0).uniform(0, SPREAD, cells * SIZE).tolist())
    world.start([Job(next(ids), client, 1, 1, PAYLOAD, PAYLOAD, handling=delay) for client, delay in delays])
    run(2 * cells * SIZE)
    return run(JOBS)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # As in a run.
    print("transport  bottleneck   10 cells  10,000 cells  (microseconds a job)")
    for transport in ("ideal", "tcp"):
        for name, server_mbit in (("cell", None), ("server", 4)):
            few, many = (microseconds(cells, server_mbit, transport) for cells in (10, 10_000))
            print(f"{transport:<10} {name:<10} {few:>10.0f} {many:>13.0f}", flush=True)
