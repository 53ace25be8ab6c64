"""Timelines worked out by hand."""

import numpy as np
import pytest

from fedsim_des.core.units import NS
from tests.world.worlds import MB, run_all, run_one, run_until, send, steps, timeline, world_of


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        ({}, (0, 0, 0)),
        (
            {"download": "1s", "compute": 2, "upload": "4Mbit/s", "latency": "50ms", "transport": "ideal"},
            (1.05, 3.05, 5.1),
        ),
        ({"compute": "20ms/step", "speed": 0.5}, (0, 0.4, 0.4)),
        ({"compute": "3ms/sample"}, (0, 0.3, 0.3)),
        ({"compute": "1ns", "upload": "3MB/s"}, (0, 1e-9, 0.333333334)),
        ({"compute": 1, "upload": 1, "stragglers": {"probability": 1, "slowdown": 5}}, (0, 5, 6)),
        # Half moves in the first half second, and the rest at an eighth of the rate.
        ({"upload": steps((0, "8Mbit/s"), (0.5, "1Mbit/s"))}, (0, 0, 4.5)),
        ({"compute": 1, "upload": steps((0, "1MB/s"), (1.5, "0MB/s"), (10, "1MB/s"))}, (0, 1, 10.5)),
        ({"upload": steps((0, 0.5), (1, 2), base="1s")}, (0, 0, 1.25)),
        ({"compute": 10, "speed": steps((0, 1), (1, 0), period=3)}, (0, 28, 28)),
        ({"compute": 10, "speed": steps((0, 0), (2, 1), period=3, base=2)}, (0, 15, 15)),
        # Work that ends just as an outage begins is not held up by it.
        ({"compute": 0.7, "speed": steps((0, 0.1), (1, 0.2), (4, 0), (99, 1))}, (0, 4, 4)),
        ({"compute": 1, "speed": {"kind": "markov", "values": [2, 2]}}, (0, 0.5, 0.5)),
    ],
)
@pytest.mark.parametrize("server", [{}, {"ingress": "1GB/s"}])
def test_one_job(fleet, expected, server):
    world = world_of(fleet, **server)
    (job,) = run_all(world)
    if server and "upload" not in fleet:
        expected = (*expected[:2], pytest.approx(expected[2] + 0.001, abs=1e-12))
    assert (job.fate, timeline(job)) == ("arrived", expected)


def test_a_duration_is_per_model_sized_vector():
    assert timeline(run_one({"download": "1s", "upload": "1s"}, down=2 * MB, up=MB / 4)) == (2, 2, 2.25)


def test_asynchronous_clock():
    world, arrivals = world_of({"compute": [1, 2.5]}, 2), []
    send(world, 0), send(world, 1)
    while news := world.advance(5 * NS):
        arrivals += [job.end / NS for job in news]
        for job in news:
            send(world, job.client)
    assert arrivals == [1, 2, 2.5, 3, 4, 5, 5]


def test_a_job_that_ends_at_the_deadline_arrives():
    world = world_of({"compute": [5, 7]}, 2)
    on_time, late = send(world, 0), send(world, 1)
    assert world.advance(5 * NS) == [on_time]
    assert world.advance(5 * NS) == []
    world.cancel(late)
    assert (late.fate, timeline(late), world.busy.any()) == ("cancelled", (0, None, 5), False)
    assert (world.advance(None), world.now) == ([], 5 * NS)
    again = send(world, 1)
    assert (world.advance(None), world.now, again.number) == ([again], 12 * NS, 1)


@pytest.mark.parametrize("server", [{}, {"ingress": "1GB/s"}])
def test_arrivals_come_before_deaths_at_one_instant(server):
    fleet = {"compute": [9.5, 9, 9, 20], "upload": 1, "availability": {"kind": "windows", "online": [[0, 10]]}}
    world = world_of(fleet, 4, **server)
    jobs = [send(world, client) for client in range(4)]
    assert world.advance(None) == [jobs[1], jobs[2], jobs[0], jobs[3]]
    assert [job.fate for job in jobs] == ["dropped", "arrived", "arrived", "dropped"]
    assert [job.bytes_up for job in jobs] == [MB / 2, MB, MB, 0]


def test_a_death_is_heard_of_after_the_delay():
    fleet = {"compute": 10, "power": {"compute": 1}, "availability": {"kind": "windows", "online": [[0, 4]]}}
    world = world_of(fleet, 2, detect_after=3)
    first, second = send(world, 0), send(world, 1)
    assert world.advance(5 * NS) == []
    assert (world.busy.all(), world.totals()[1]) == (True, 8)
    world.cancel(second)
    assert (world.advance(None), world.now) == ([first], 7 * NS)
    assert [(job.fate, job.end) for job in (first, second)] == [("dropped", 4 * NS)] * 2
    assert (world.busy.any(), world.totals()[1]) == (False, 8)


@pytest.mark.parametrize(
    "fleet",
    [
        {"upload": "0Mbit/s"},
        {"compute": 1, "speed": 0},
        {"upload": steps((0, "0B/s"), (1, "0B/s"), period=2)},
        {"upload": {"kind": "markov", "values": ["0B/s", "0B/s"]}},
        {"upload": {"kind": "markov", "base": "0B/s"}},
        {"compute": "1e200s"},
    ],
)
@pytest.mark.parametrize("server", [{}, {"ingress": "1GB/s"}])
def test_a_job_that_can_never_end_does_not_spin(fleet, server):
    world = world_of(fleet, **server)
    job = send(world)
    assert (world.advance(None), world.now, job.fate) == ([], 0, None)
    assert (world.advance(NS), world.now, world.totals()[0]) == ([], NS, MB)


def test_offline_for_a_while_and_for_ever():
    world, everyone = world_of({"availability": {"kind": "windows", "online": [[1000, 1001]]}}, 3), np.arange(3)
    assert (world.online().any(), world.next_online(everyone)) == (False, 1000 * NS)
    world.advance(1000 * NS)
    assert world.online().all()
    world.advance(1001 * NS)
    assert (world.online().any(), world.next_online(everyone)) == (False, None)


def test_windows_that_touch_across_the_period_are_one():
    world = world_of({"compute": 99, "availability": {"kind": "windows", "online": [[0, 2], [8, 10]], "period": 10}})
    world.advance(29 * NS)
    assert run_all(world)[0].end == 32 * NS
    assert world.next_online(np.arange(1)) == 38 * NS


def test_waste_is_counted():
    power, price = {"compute": "2W", "upload": "1W"}, {"per_byte": "2/MB", "per_second": "60/min"}
    world = world_of({"compute": 10, "upload": 8, "power": power, "price": price})
    job = send(world)
    run_until(world, 14)
    in_flight = world.totals()
    world.cancel(job)
    assert (job.energy, job.bytes_down, job.bytes_up, job.money) == (24, MB, MB / 2, pytest.approx(3 + 14))
    assert world.totals() == in_flight == (1.5 * MB, 24, job.money)


def test_energy_and_money_are_missing_without_power_and_price():
    world = world_of({"compute": 1})
    (job,) = run_all(world)
    assert (job.energy, job.money, world.totals()) == (None, None, (2 * MB, None, None))


@pytest.mark.parametrize(
    ("fleet", "finish_by", "done", "end"),
    [
        ({"compute": "1s/step", "download": 1, "upload": 2}, 7, 4, 7),
        ({"compute": "1s/step", "download": 1, "upload": 2, "latency": 0.1}, 7, 3, 6.2),
        ({"compute": "0.1s/step"}, 0.3, 3, 0.3),
        ({"compute": "10s"}, 4.5, 4, 4),
        ({"compute": "1s/step", "upload": 2}, 1, 1, 3),
        ({"compute": "1s/step"}, 100, 10, 10),
        # It sees the slowdown when it comes, and fits two steps of 2 s after the first two.
        ({"compute": "1s/step", "speed": steps((0, 1), (2, 0.5))}, 7, 4, 6),
        # It cannot see that its link will slow down once it has begun to upload.
        ({"compute": "1s/step", "upload": steps((0, "1MB/s"), (4.5, "0.1MB/s"))}, 5, 4, 9.5),
    ],
)
def test_partial_work(fleet, finish_by, done, end):
    job = run_one(fleet, finish_by=finish_by)
    assert (job.steps, job.samples, job.end / NS) == (done, 10 * done, end)


def test_three_flows_on_a_shared_link():
    # 6 MB/s go 1, 2.5, 2.5 until the second is done at 2 s; then 1, 4 (its own limit); then 1.
    world = world_of({"upload": ["1MB/s", "9MB/s", "4MB/s"]}, 3, ingress="6MB/s")
    jobs = [send(world, client, up=size * MB) for client, size in enumerate([4, 5, 9])]
    run_until(world, 1)
    assert world.totals()[0] == 3 * MB + 6 * MB
    run_until(world)
    assert [job.end / NS for job in jobs] == [4, 2, 3]


def test_the_link_is_divided_again_when_a_rate_changes_or_a_job_is_cancelled():
    fleet = [{"count": 1, "download": steps((0, "9MB/s"), (1, "0MB/s"), (2, "9MB/s"))}, {}]
    world = world_of(fleet, 3, egress="3MB/s")
    jobs = [send(world, client, down=6 * MB) for client in range(3)]
    run_until(world, 3)  # They have moved 2, 3.5 and 3.5 MB.
    world.cancel(jobs[2])
    run_until(world)
    assert [job.end / NS for job in jobs] == [5.166666667, 4.666666667, 3]
    assert jobs[2].bytes_down == 3.5 * MB
