"""The host's time for a job, in fleets of 10 and 10,000 cells: `python -m benchmarks.cells`."""

import time
from itertools import count

from fedsim_des.world.fleet import Fleet, Group, Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World

SIZE, PAYLOAD, JOBS = 2, 1e6, 20_000


def microseconds(cells: int, server_mbit: float | None, transport: str) -> float:
    """Every client is always at work. Its first job, which begins with all others', is left out.

    `JOBS` is a whole turn of the larger fleet, so that every stage of a job counts alike in both.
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

    run(serve(list(range(cells * SIZE))))
    return run(JOBS)


if __name__ == "__main__":
    print("transport  bottleneck   10 cells  10,000 cells  (microseconds a job)")
    for transport in ("ideal", "tcp"):
        for name, server_mbit in (("cell", None), ("server", 4)):
            few, many = (microseconds(cells, server_mbit, transport) for cells in (10, 10_000))
            print(f"{transport:<10} {name:<10} {few:>10.0f} {many:>13.0f}", flush=True)
