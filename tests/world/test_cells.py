"""Cells and backhauls: by hand, and against progressive filling."""

import copy
import gc
import math
from collections import Counter
from itertools import count

import numpy as np
import pytest
from pydantic import ValidationError

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS
from fedsim_des.world.fleet import Server
from fedsim_des.world.job import Job
from fedsim_des.world.tree import Branch, Trunk
from tests.world.worlds import MB, RESTLESS, fleet_of, keep_busy, run_all, run_until, send, steps, world_of


def rates(*values):
    return [f"{value}MB/s" for value in values]


def profile(*points, **options):
    return steps(*((time, f"{value}MB/s") for time, value in points), **options)


def test_a_transfer_is_shared_over_all_its_links_at_once():
    # Cell 0 has 3 MB/s: 1 for its slow client and 2 for the other. The server's other 6 go to cell 1, 3 each.
    # At 2 s those end. At 3 s client 1 ends, and client 0 goes on to 6 s.
    cell = {"clients": 2, "ingress": rates(3, 8)}
    jobs = run_all(world_of({"upload": rates(1, 9, 9, 9), "cell": cell}, 4, ingress="9MB/s"), down=0, up=6 * MB)
    assert [job.end for job in jobs] == [6 * NS, 3 * NS, 2 * NS, 2 * NS]
    assert [job.cell for job in jobs] == [0, 0, 1, 1]
    assert [job.bottlenecks for job in jobs] == [(None, name) for name in ("client", "cell", "server", "server")]


def test_a_backhaul_adds_its_latency_and_its_limit_in_each_direction():
    cell = {"egress": "6MB/s", "ingress": "3MB/s", "backhaul": {"download": "2MB/s", "latency": "30ms"}}
    jobs = run_all(world_of({"latency": "20ms", "compute": 1, "transport": "ideal", "cell": cell}, 2))
    assert {(job.download_end, job.end) for job in jobs} == {(1_050_000_000, 2_766_666_667)}
    assert jobs[0].bottlenecks == ("backhaul", "cell")


def test_the_backhaul_is_part_of_the_round_trip():
    # The manual's example: bursts of 10, 20, 40 and 5 segments, at 1 ms each and 50 ms one way.
    cell = {"backhaul": {"latency": "40ms"}}
    (job,) = run_all(world_of({"download": "1448kB/s", "latency": "10ms", "cell": cell}), down=75 * 1448, up=0)
    assert job.download_end == 358_000_000


@pytest.mark.parametrize("where", ["cell", "backhaul", "server"])
def test_an_outage_stalls_what_crosses_it(where):
    outage = profile((0, 2), (0.5, 0), (3, 4))
    cell = {"cell": {"ingress": outage}, "backhaul": {"backhaul": {"upload": outage}}, "server": {}}[where]
    world = world_of({"cell": cell}, 2, ingress=outage if where == "server" else None)
    jobs = [send(world, client, down=0) for client in (0, 1)]
    run_until(world, 2)
    assert world.totals()[0] == MB
    run_until(world)
    assert [(job.end, job.bottlenecks[1]) for job in jobs] == [(3_250_000_000, where)] * 2


@pytest.mark.parametrize("dead", ["own", "cell", "backhaul", "server"])
@pytest.mark.parametrize("transport", ["tcp", "ideal"])
def test_a_link_that_fails_for_good_stalls_the_run_while_the_others_go_on_changing(dead, transport):
    links = dict.fromkeys(("own", "cell", "backhaul", "server"), profile((0, 1), (1, 2), period=2))
    links[dead] = profile((0, 1), (0.5, 0))
    cell = {"ingress": links["cell"], "backhaul": {"upload": links["backhaul"], "latency": "10ms"}}
    world = world_of({"upload": links["own"], "transport": transport, "cell": cell}, ingress=links["server"])
    (job,) = run_all(world)
    assert job.fate is None
    assert world.now <= 2 * NS


def test_edge_jobs_stay_in_the_cell_and_an_edge_server_has_the_backhaul():
    cell = {"clients": 2, "ingress": "4MB/s", "backhaul": {"upload": rates(1, 9), "latency": 0.25}}
    world = world_of({"transport": "ideal", "power": {"upload": "1W"}, "cell": cell}, 4, ingress="3MB/s")
    jobs = [Job(client, client, 0, 0, 0, MB, route="edge") for client in range(4)]
    relays = [Job(4 + cell, cell, 0, 0, 0, 2 * MB, route="backhaul") for cell in (0, 1)]
    world.start(jobs + relays)
    with pytest.raises(ValueError, match="at the same time"):
        world._launch(Job(6, 0, 0, 0, 0, MB))
    run_until(world, 1)
    assert [job.end for job in jobs] == [NS // 2] * 4
    assert not world.busy.any()
    run_until(world)
    assert [(job.end, job.bottlenecks[1]) for job in relays] == [(2.25 * NS, "backhaul"), (1.25 * NS, "server")]
    assert world.totals() == (8 * MB, 2, None)


def progressive_filling(flows, capacities, cancels):
    """Each flow is a start, a size and its links. Gives each one's end, and the seconds that each link held it."""
    left, ends, now = {i: size for i, (_, size, _) in enumerate(flows)}, {}, 0.0
    held = [Counter() for _ in flows]
    changes = {time for points in capacities.values() for time, _ in points}
    changes |= {start for start, _, _ in flows} | set(cancels.values())
    while left:
        room = {link: [value for time, value in points if time <= now][-1] for link, points in capacities.items()}
        rising, rate, by = {i for i in left if flows[i][0] <= now}, {}, {}
        while rising:
            users = Counter(link for i in rising for link in flows[i][2])
            level, full = min((room[link] / users[link], link) for link in users)
            for i in [i for i in rising if full in flows[i][2]]:
                rising.remove(i)
                rate[i], by[i] = level, full[0]
                for link in flows[i][2]:
                    room[link] -= level
        then = min([time for time in changes if time > now] + [now + left[i] / r for i, r in rate.items() if r > 1e-12])
        for i in rate:
            left[i] -= rate[i] * (then - now)
            held[i][by[i]] += then - now
        now = then
        for i in [i for i in left if left[i] < 1e-11 or cancels.get(i, math.inf) <= now]:
            ends[i] = now
            del left[i]
    return [ends[i] for i in range(len(flows))], held


@pytest.mark.parametrize("seed", range(60))
def test_random_timelines_agree_with_progressive_filling(seed):
    rng, capacities, fleet, paths = np.random.default_rng(seed), {}, [], []
    tiers, few = seed % 3 == 2, seed % 2

    def link(key, high):
        values = rng.choice([1, 2, 3], 4) * high / 3 if few else rng.uniform(0.1, 1, 4) * high
        points = [(0, values[0])]
        if rng.random() < 0.4:
            times = np.sort(rng.choice(40, 3, replace=False) + 1) / 4
            points += zip(times, [values[1], values[2] * rng.integers(2), values[3]], strict=True)
        capacities[key] = points
        return profile(*points) if len(points) > 1 else f"{points[0][1]}MB/s"

    server = link(("server",), 12) if seed % 5 else None
    top = [("server",)] * bool(server)
    for cell in range(int(rng.integers(1, 5))):
        size = int(rng.integers(1, 7))
        spec = {"ingress": link(("cell", cell), 6), "backhaul": {"upload": link(("backhaul", cell), 9)}}
        own = [3 * rng.choice([0.25, 0.5, 1]) if few else rng.uniform(0.2, 3) for _ in range(size)]
        fleet.append({"count": size, "upload": rates(*own), "cell": spec})
        for rate in own:
            capacities["client", len(paths)] = [(0, rate)]
            paths.append([("client", len(paths)), ("cell", cell), *([] if tiers else [("backhaul", cell), *top])])
    fleet.append({"count": 1, "upload": link(("client", len(paths)), 3)})
    paths.append([("client", len(paths)), *top])
    world = world_of(fleet, len(paths), ingress=server)
    orders = [(client, "edge" if tiers else "server", path) for client, path in enumerate(paths[:-1])]
    orders.append((len(paths) - 1, "server", paths[-1]))
    orders += [(cell, "backhaul", [("backhaul", cell), *top]) for cell in range(world.fleet.cells) if tiers]
    flows = [(rng.integers(16) / 4, rng.choice([1, 2, 4]) if few else rng.uniform(0.1, 5), way[2]) for way in orders]
    cancels = {i: flows[i][0] + rng.integers(1, 8) / 4 for i in range(len(flows)) if rng.random() < 0.2}
    jobs, ids = {}, count()
    for time, i in sorted([*((flow[0], i) for i, flow in enumerate(flows)), *((t, i) for i, t in cancels.items())]):
        run_until(world, time)
        if i not in jobs:
            jobs[i] = Job(next(ids), orders[i][0], 0, 0, 0, flows[i][1] * MB, route=orders[i][1])
            world.start([jobs[i]])
        elif not jobs[i].fate:
            world.cancel(jobs[i])
    run_until(world)
    ends, held = progressive_filling(flows, capacities, cancels)
    assert [jobs[i].end / NS for i in range(len(flows))] == pytest.approx(ends, abs=2e-8)
    # Round numbers make links tie, and so do two outages at once.
    if not few and sum(value == 0 for points in capacities.values() for _, value in points) < 2:
        assert [jobs[i].bottlenecks[1] for i in range(len(flows))] == [max(h, key=h.get) for h in held]


@pytest.mark.parametrize("congestion", ["cubic", "bbr"])
@pytest.mark.parametrize("size", [0.05 * MB, 2 * MB])
def test_under_tcp_it_does_not_matter_which_link_everyone_shares(congestion, size):
    group = {"download": rates(1, 2, 3, 4, 2), "upload": "2MB/s", "latency": [0.01, 0.02, 0.07, 0.04, 0.1]}
    group |= {"transport": {"kind": "tcp", "congestion": congestion}}
    both = {"egress": "5MB/s", "ingress": "3MB/s"}
    worlds = [
        world_of(group | {"cell": both}, 5),
        world_of(group | {"cell": {"backhaul": {"download": "5MB/s", "upload": "3MB/s"}}}, 5),
        world_of(group | {"cell": {"clients": 2}}, 5, **both),
        world_of(group, 5, **both),
    ]
    *others, expected = ([job.end for _ in range(2) for job in run_all(each, down=size, up=size)] for each in worlds)
    for ends in others:
        assert ends == pytest.approx(expected, abs=20)


def restless(seed):
    flaky = {"kind": "markov", "values": rates(3, 0, 1.5), "dwell": [2, 0.3, 1], "per": "cell"}
    backhaul = {"download": rates(2, 4), "upload": profile((0, 2), (1.5, 0.5), period=2), "latency": "15ms"}
    fleet = [RESTLESS[0] | {"cell": {"clients": 3, "ingress": flaky, "egress": flaky, "backhaul": backhaul}}]
    fleet += [{"count": 4, "latency": "20ms", "compute": 0.3, "cell": {"clients": 2, "egress": "2MB/s"}}, RESTLESS[1]]
    return world_of(fleet, 11, seed, ingress=profile((0, 3), (2, 0), (2.5, 1), period=4), egress="6MB/s")


@pytest.mark.parametrize("seed", range(3))
def test_a_restored_world_goes_on_bit_for_bit(seed):
    def resume(world, flying):
        if world.now % 3:
            return world, flying
        state, flying = copy.deepcopy((world.snapshot(), flying))
        world = restless(seed)
        world.restore(state)
        return world, flying

    assert keep_busy(restless(seed), 20, resume) == keep_busy(restless(seed), 20)


@pytest.mark.parametrize("seed", range(3))
def test_remembered_totals_are_those_of_their_instant(seed):
    turns, kept = count(), []

    def check(world, flying):
        if next(turns) % 7 == 0:
            if kept:
                assert world.remembered() == kept[-1]
            world.remember()
            kept.append(world.totals())
        return world, flying

    keep_busy(restless(seed), 20, check)
    assert len(kept) > 10


def test_a_jobs_work_does_not_grow_with_the_cells_and_only_those_in_use_have_state(monkeypatch):
    calls = Counter()
    for name in ("send", "_change_sides"):
        real = getattr(Trunk, name)
        monkeypatch.setattr(Trunk, name, lambda *args, real=real: (calls.update("n"), real(*args))[1])

    def work(cells):
        compute = {"kind": "exponential", "mean": 1, "per": "job"}
        fleet = {"compute": compute, "upload": "1MB/s", "cell": {"clients": 3, "ingress": "1MB/s"}}
        calls.clear()
        run_all(world := world_of(fleet, 3 * cells, ingress=f"{0.7 * cells}MB/s"))
        gc.collect()
        assert not any(isinstance(each, Branch) for each in world._network._branches.values())
        return calls["n"] / cells

    assert work(500) < 1.2 * work(10)


def test_the_fleet_knows_its_cells_and_a_lone_jobs_time():
    cell = {"clients": 2, "ingress": "1MB/s", "backhaul": {"download": rates(1, 4), "latency": ["10ms", "30ms"]}}
    groups = [{"count": 1}, {"count": 3, "download": "2MB/s", "latency": "5ms", "cell": cell}, {"cell": {}}]
    fleet = fleet_of(groups, 6)
    assert [fleet.cell_of(client) for client in range(6)] == [-1, 0, 0, 1, 2, 2]
    np.testing.assert_array_equal(fleet.columns()["cell"], [np.nan, 0, 0, 1, 2, 2])
    assert [list(fleet.members(cell)) for cell in range(fleet.cells)] == [[1, 2], [3], [4, 5]]
    for client, nominal in enumerate(fleet.nominal_times(10, 100, MB, MB, MB)):
        job = send(world := world_of(groups, 6), client)
        run_until(world)
        assert job.end / NS == pytest.approx(nominal, rel=0.02)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"clients": 0}, "greater than or equal to 1"),
        ({"ingress": "0Mbit/s"}, "greater than zero"),
        ({"ingress": "2s"}, "rate"),
        ({"ingress": 20}, "rate"),
        ({"ingress": steps((0, 1), base="2s")}, "is a rate"),
        ({"egress": {"kind": "exponential", "mean": "1MB/s", "per": "job"}}, "each job"),
        ({"clients": 2, "backhaul": {"upload": rates(1, 2, 3)}}, "each of 2 cells"),
    ],
)
def test_bad_cells_are_refused(cell, message):
    with pytest.raises((InputError, ValidationError), match=message):
        fleet_of({"cell": cell}, 4)


def test_the_server_has_one_link():
    with pytest.raises(ValidationError, match="cannot be a list"):
        Server(ingress=rates(1, 2))


def test_a_fault_in_the_servers_trace_is_found_with_its_key(tmp_path):
    with pytest.raises(InputError, match="no file matches") as caught:
        fleet_of({}).check(Server(egress={"kind": "trace", "format": "belgium", "path": str(tmp_path / "none")}))
    assert caught.value.key[:2] == ("server", "egress")
