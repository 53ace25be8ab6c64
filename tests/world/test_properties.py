"""What must hold in every world."""

import copy
from dataclasses import is_dataclass
from itertools import pairwise

import cloudpickle
import numpy as np
import pytest

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.fleet import Server
from fedsim_des.world.job import Job
from fedsim_des.world.profiles import Timeline
from fedsim_des.world.world import World
from tests.world.worlds import MB, RESTLESS, durations, fleet_of, keep_busy, run_all, run_until, send, steps, world_of

SERVERS = [{}, {"ingress": "2MB/s", "egress": "5MB/s", "detect_after": 1.5}]


def is_plain(tree):
    if isinstance(tree, dict | list | tuple):
        return all(map(is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or is_dataclass(tree) or isinstance(tree, int | float | str | np.ndarray)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("seed", range(3))
def test_a_world_restored_at_every_instant_goes_on_bit_for_bit(server, seed):
    def restored(world, flying):
        assert is_plain(world.snapshot())
        state, flying = copy.deepcopy((world.snapshot(), flying))
        fresh = World(world.fleet, Server(**server), seed, MB)
        fresh.restore(state)
        return fresh, flying

    unbroken = keep_busy(world_of(RESTLESS, 9, seed, **server), 25)
    assert {"arrived", "dropped"} <= {value for row in unbroken for value in row}
    assert keep_busy(world_of(RESTLESS, 9, seed, **server), 25, restored) == unbroken


@pytest.mark.parametrize("server", SERVERS)
def test_looking_changes_nothing(server):
    class Watched(World):
        def advance(self, until):
            while not (news := super().advance(min(until, self.now + 37_000_001))) and self.now < until:
                self.totals(), self.snapshot()
            return news

    watched = Watched(cloudpickle.loads(cloudpickle.dumps(fleet_of(RESTLESS, 9))), Server(**server), 0, MB)
    assert keep_busy(watched, 30) == keep_busy(world_of(RESTLESS, 9, **server), 30)


@pytest.mark.parametrize("server", SERVERS)
def test_nothing_knows_the_future(server):
    def log(later):
        fleet = {
            **RESTLESS[0],
            "count": 12,
            "upload": steps((0, "1MB/s"), (3, "0.3MB/s"), (10.5, f"{later}MB/s")),
            "speed": steps((0, 1), (5, 0.7), (10.5, later), (50, 1)),
            "availability": {"kind": "windows", "online": [[0, 10.5 + later]]},
        }
        return keep_busy(world_of(fleet, 12, **server), 10)

    assert log(0) == log(0.7) == log(50)


@pytest.mark.parametrize("seed", range(5))
def test_bytes_are_conserved_and_capacity_is_never_exceeded(seed):
    world = world_of(RESTLESS, 30, seed, ingress="3MB/s")
    jobs, readings = [], [0]
    for _ in range(200):
        jobs += [send(world, client, down=0) for client in np.flatnonzero(world.online() & ~world.busy)]
        run_until(world, world.now / NS + 0.05)
        readings.append(world.totals()[0])
    assert np.diff(readings).min() >= -1e-3
    assert np.diff(readings).max() == pytest.approx(3 * MB * 0.05, rel=1e-6)
    for job in jobs:
        if job.fate is None:
            world.cancel(job)
    assert sum(job.bytes_up for job in jobs) == pytest.approx(readings[-1], rel=1e-12)
    assert all(job.bytes_up == MB if job.fate == "arrived" else job.bytes_up < MB for job in jobs)
    for client in range(30):
        assert all(a.end <= b.start for a, b in pairwise(job for job in jobs if job.client == client))


def test_processor_sharing_has_the_mean_sojourn_of_theory():
    """Whatever the law of the sizes, it is the mean service time over one less the load."""
    rng, world, jobs = np.random.default_rng(0), world_of({}, 200, ingress="1MB/s"), []
    for arrival in np.cumsum(rng.exponential(2, 12_000)):
        run_until(world, arrival)
        jobs.append(send(world, world.busy.argmin(), up=rng.choice([0.2, 4.2], p=[0.8, 0.2]) * MB))
    run_until(world)
    batches = durations(jobs).reshape(30, -1).mean(axis=1)
    assert abs(batches.mean() - 1 / (1 - 0.5)) < 3 * batches.std(ddof=1) / 30**0.5 < 0.3


def test_the_slowest_of_k_exponentials():
    world = world_of({"compute": {"kind": "exponential", "mean": 2, "per": "job"}}, 10)
    rounds = np.array([durations(run_all(world)).max() for _ in range(2000)])
    assert abs(rounds.mean() - 2 * sum(1 / k for k in range(1, 11))) < 3 * rounds.std() / 2000**0.5


def test_a_client_meets_the_same_draws_whatever_the_others_do():
    fleet = {key: RESTLESS[0][key] for key in ("compute", "stragglers", "dropout")}
    together, alone = world_of(fleet, 5), world_of(fleet, 5)
    expected = [run_all(together)[3] for _ in range(40)]
    jobs = [(send(alone, 3), run_until(alone))[0] for _ in range(40)]
    assert durations(jobs).tolist() == durations(expected).tolist()
    assert [job.fate for job in jobs] == [job.fate for job in expected]
    assert len(set(durations(jobs))) == 40


def water_fill(caps, capacity):
    rates = np.zeros(len(caps))
    for place, flow in enumerate(np.argsort(caps)):
        rates[flow] = min(caps[flow], (capacity - rates.sum()) / (len(caps) - place))
    return rates


@pytest.mark.parametrize("seed", range(5))
def test_the_shared_link_agrees_with_plain_water_filling(seed):
    rng = np.random.default_rng(seed)
    caps, starts, sizes = rng.choice([0.2, 0.5, 1, 2, 7], 60), rng.integers(0, 30, 60), rng.uniform(0.1, 6, 60)
    world = world_of({"compute": starts, "upload": [f"{cap}MB/s" for cap in caps]}, 60, ingress="6MB/s")
    jobs = [send(world, client, up=sizes[client] * MB) for client in range(60)]
    run_until(world)
    time, left, ends = 0.0, sizes.copy(), np.full(60, np.nan)
    while np.isnan(ends).any():
        active = np.flatnonzero((starts <= time + 1e-12) & np.isnan(ends))
        rates = water_fill(caps[active], 6)
        step = min([*(left[active] / rates), *(starts[starts > time + 1e-12] - time)])
        time += step
        left[active] -= rates * step
        ends[active[left[active] < 1e-12]] = time
    assert durations(jobs) == pytest.approx(ends, abs=1e-7)


@pytest.mark.parametrize("ingress", [None, 0.4])
def test_a_small_step_integrator_agrees_on_real_traces(shared_data, ingress):
    paths = sorted((shared_data / "norway-hsdpa").glob("metro*/*.log"))
    trace = {"kind": "trace", "format": "hsdpa", "path": paths[0].parent, "offset": 400}
    world = world_of({"upload": trace}, len(paths), ingress=ingress and f"{ingress}MB/s")
    jobs = run_all(world, up=3 * MB)
    step, rates = 0.01, []
    for path in paths:
        moved, milliseconds = np.loadtxt(path, usecols=(4, 5), unpack=True)
        edges = np.cumsum(milliseconds) / 1000
        rows = edges.searchsorted((400 + (np.arange(200_000) + 0.5) * step) % edges[-1])
        rates.append((moved / milliseconds / 1000)[rows])
    left, ends = np.full(len(paths), 3.0), np.zeros(len(paths))
    for caps in np.transpose(rates):
        if not (active := np.flatnonzero(left > 0)).size:
            break
        left[active] -= (water_fill(caps[active], ingress) if ingress else caps[active]) * step
        ends[active] += step
    assert durations(jobs) == pytest.approx(ends, abs=0.15)


def test_work_follows_a_random_profile_to_its_end():
    profile = {"kind": "drift", "timescale": 10, "step": 1}
    world = world_of({"compute": 500, "speed": profile})
    path = Timeline(world.fleet.parts[0].group.speed, seed=0, purpose="speed profile")
    done = np.cumsum([0, *(path.at(second * NS) for second in range(1000))])
    assert durations(run_all(world)) == pytest.approx(np.interp(500, done, range(1001)), abs=1e-8)


def test_an_endless_job_under_a_random_profile_can_be_cancelled():
    world = world_of({"compute": "1e15s", "speed": "markov"})
    job = send(world, finish_by=60)
    assert run_until(world, 60) == []
    world.cancel(job)
    assert (job.fate, job.steps, world.advance(None), world.now) == ("cancelled", 10, [], 60 * NS)


def test_a_job_may_name_its_client_by_a_numpy_integer():
    world = world_of(RESTLESS[1] | {"compute": RESTLESS[0]["compute"]})
    world.start([job := Job(0, np.int64(0), 1, 1, 1, 1)])
    assert world.advance(ticks(99)) == [job]
