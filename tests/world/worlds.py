"""Small worlds for tests, with times in seconds."""

from dataclasses import astuple
from itertools import count

import numpy as np
from pydantic import TypeAdapter

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.fleet import Fleet, FleetSpec, Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World

MB = 1e6
groups_of = TypeAdapter(FleetSpec).validate_python
_ids = count()


def fleet_of(spec, clients=1, seed=0, names=None):
    return Fleet(groups_of(spec), clients, seed, names)


def world_of(spec, clients=1, seed=0, payload=MB, **server):
    return World(fleet_of(spec, clients, seed), Server(**server), seed, payload)


def steps(*points, **options):
    return {"kind": "steps", "points": points, **options}


def send(world, client=0, steps=10, samples=100, down=MB, up=MB, finish_by=None):
    job = Job(next(_ids), client, steps, samples, down, up, None if finish_by is None else ticks(finish_by))
    world.start([job])
    return job


def run_until(world, seconds=None):
    """Every job that the server hears of by then."""
    heard = []
    while news := world.advance(None if seconds is None else ticks(seconds)):
        heard += news
    return heard


def run_one(spec, payload=MB, **job):
    world = world_of(spec, payload=payload)
    sent = send(world, **job)
    run_until(world)
    return sent


def run_all(world, **job):
    """One job for each client, run to its end."""
    jobs = [send(world, client, **job) for client in range(world.fleet.clients)]
    run_until(world)
    return jobs


def timeline(job):
    return tuple(None if time is None else time / NS for time in (job.download_end, job.compute_end, job.end))


def durations(jobs):
    return np.array([job.end - job.start for job in jobs]) / NS


def keep_busy(world, until, between=lambda world, flying: (world, flying)):
    """Serve every idle client that is online at each whole second and at all news; cancel jobs older than 6 s."""
    log, flying, ids = [], [], count()
    while world.now < ticks(until):
        for job in [job for job in flying if world.now - job.start > 6 * NS]:
            world.cancel(job)
            flying.remove(job)
            log.append(astuple(job))
        idle = np.flatnonzero(world.online() & ~world.busy).tolist()
        jobs = [
            Job(next(ids), client, 10, 100, MB, MB / 2, world.now + 3 * NS if client % 2 else None) for client in idle
        ]
        world.start(jobs)
        world, flying = between(world, flying + jobs)
        news = world.advance((world.now // NS + 1) * NS)
        flying = [job for job in flying if job not in news]
        log += [*map(astuple, news), (world.now, *world.totals())]
        world, flying = between(world, flying)
    return log


RESTLESS = [
    {
        "count": 5,
        "compute": {"kind": "exponential", "mean": "1s", "per": "job"},
        "download": {"kind": "markov", "values": ["2MB/s", "0MB/s", "1MB/s"], "dwell": [2, 0.5, 1]},
        "upload": {"kind": "drift", "median": "1MB/s", "timescale": "3s", "step": "20ms"},
        "latency": "50ms",
        "speed": {"kind": "markov", "dwell": "100ms"},
        "stragglers": {"probability": 0.2, "slowdown": 6},
        "dropout": {"probability": 0.2},
        "availability": {"kind": "markov", "mean_online": 8, "mean_offline": 2},
        "overhead": "30ms",
        "power": {
            "idle": "0.1W",
            "compute": "2W",
            "download": "0.3W",
            "upload": {"kind": "uniform", "low": "1W", "high": "2W"},
        },
    },
    {
        "compute": "100ms/step",
        "speed": steps((0, 1), (2, 0), (3, 2), period=5),
        "download": "2MB/s",
        "upload": 0.5,
        "dropout": {"mean_time_to_failure": 10},
        "availability": {"kind": "windows", "online": [[0, 7]], "period": 9},
        "price": {"per_byte": "0.09/GB", "per_second": "0.5/h"},
    },
]
"""A fleet in which everything happens, ties included."""
