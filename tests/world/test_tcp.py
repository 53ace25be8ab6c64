"""The TCP model, against timelines worked by hand and the Linux kernel's measured rounds."""

import copy

import numpy as np
import pytest

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.fleet import Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World
from tests.world.worlds import MB, durations, keep_busy, run_all, run_one, run_until, send, steps, world_of

SEGMENT = 1448
PATH = {"download": "1448kB/s", "upload": "1448kB/s", "latency": "50ms"}
"""A segment takes 1 ms, so a round trip takes 101 ms and holds 101 segments."""


def tcp(**options):
    return {"transport": {"kind": "tcp", **options}}


def download(world, segments):
    """The milliseconds from the first byte to the last."""
    job = send(world, down=segments * SEGMENT, up=0)
    run_until(world)
    return pytest.approx((job.download_end - job.start) / 1e6 - 50, abs=1e-5)


@pytest.mark.parametrize("server", [{}, {"egress": "1GB/s"}, {"egress": "1447.999999999kB/s"}])
@pytest.mark.parametrize(
    ("options", "segments", "expected"),
    [
        ({}, 10, 10),
        ({}, 11, 101 + 1),
        ({}, 75, 3 * 101 + 5),
        ({}, 1000, 4 * 101 + 850),  # After 10, 20, 40 and 80 segments, the window fills the path.
        ({"window": 25 * SEGMENT}, 100, 4 * 101 + 20),  # 10, 20, 25, 25 and 20.
        ({"connection": "new"}, 11, 100 + 102),
        ({"connection": "new", "tls": True}, 11, 200 + 102),
        ({"tls": True}, 11, 102),
    ],
)
def test_slow_start(options, segments, expected, server):
    assert download(world_of(PATH | tcp(**options), **server), segments) == expected


@pytest.mark.parametrize(("pause", "expected"), [(0, 70), (0.3, 101 + 30), (0.6, 202 + 10), (60, 202 + 40)])
def test_cubic_halves_its_window_for_each_timeout_that_it_idles(pause, expected):
    world = world_of(PATH)
    assert download(world, 70) == 202 + 40  # This leaves a window of 80.
    world.advance(world.now + ticks(pause))
    assert download(world, 70) == expected
    assert durations(run_all(world, down=0, up=70 * SEGMENT)) == pytest.approx(0.1 + 0.242)


@pytest.mark.parametrize(("earlier", "expected"), [(1, 20), (30, 401 + 10)])
def test_a_young_connection_has_a_longer_timeout(earlier, expected):
    world = world_of(PATH | {"latency": "200ms"})
    for _ in range(earlier):
        download(world, 10)  # This leaves a window of 20.
    # It idles for 0.9 s. The timeout falls from three round trips, 1.2 s, to one and 200 ms.
    world.advance(world.now + ticks(0.5))
    assert download(world, 20).expected - 150 == pytest.approx(expected)


@pytest.mark.parametrize(("segments", "repair"), [(150, 0), (180, 250 - 180 / 2), (404, 250 - 300 / 2), (1000, 0)])
def test_bbr_repairs_a_last_burst_that_overflows_the_queue(segments, repair):
    world = world_of(PATH | tcp(congestion="bbr"))
    download(world, 1000)  # This leaves a window of two paths, 196 segments. Path and queue hold 200.
    assert download(world, segments).expected == pytest.approx(1.03 * segments + repair, abs=0.1)


def test_bbr_keeps_its_window_unless_the_connection_breaks():
    online = {"availability": {"kind": "windows", "online": [[0, 100], [200, None]]}}
    world = world_of(PATH | tcp(congestion="bbr") | online)
    first = download(world, 1000).expected
    world.advance(ticks(60))
    assert download(world, 1000) == 1000 * 1.03  # ProbeRTT takes 0.3 s in every 10.
    send(world, down=1e12)
    run_until(world, 200)
    assert download(world, 1000) == first > 1250


def test_random_loss_gives_renos_rate_on_a_short_path_and_spares_bbr():
    def rate(**options):
        fleet = {"upload": "1Gbit/s", "latency": "10ms"} | tcp(loss=0.01, **options)
        return 1e10 / durations([run_one(fleet, down=0, up=1e10)]).item()

    assert rate() == pytest.approx(1.05 * SEGMENT / (0.02 * 0.1), rel=0.01)
    assert rate(congestion="bbr") == pytest.approx(125e6, rel=0.04)


@pytest.mark.parametrize("fleet", [PATH | {"latency": 0}, {"download": 1, "upload": 2, "latency": 0.1}])
def test_without_latency_or_a_rate_it_is_ideal(fleet):
    options = tcp(congestion="bbr", connection="new", tls=True, window="2kB")
    logs = [keep_busy(world_of(fleet | each, 3, ingress="1MB/s"), 9) for each in ({"transport": "ideal"}, options)]
    assert logs[0] == logs[1]


@pytest.mark.parametrize("seed", range(12))
def test_the_closed_form_the_ramp_and_the_bursts_on_a_shared_link_agree(seed):
    rng = np.random.default_rng(seed)
    rate, size = 10 ** rng.uniform(5, 7), round(10 ** rng.uniform(4, 6.5))
    options = {"congestion": ["cubic", "bbr"][seed % 2], "loss": [0, 0, 0.003][seed % 3]}
    fleet = {"latency": rng.uniform(0.002, 0.15), "compute": 0.3} | tcp(window=10 ** rng.uniform(4, 6.5), **options)
    rippling = steps((0, 1), (0.05, 1 + 1e-12), period=0.1, base=f"{rate}B/s")

    def rounds(link, **server):
        world = world_of(fleet | {"download": link, "upload": link}, **server)
        return [durations(run_all(world, down=size, up=size)).item() for _ in range(3)]

    expected = pytest.approx(rounds(f"{rate}B/s"), rel=1e-6)
    assert rounds(rippling) == expected
    for link in (f"{rate}B/s", rippling):
        assert rounds(link, ingress="1GB/s", egress="1GB/s") == expected


@pytest.mark.parametrize("server", [{}, {"egress": "1447.999999999kB/s"}])
def test_a_transfer_that_is_cut_short_has_moved_its_bursts(server):
    world = world_of(PATH, **server)
    job = send(world)
    run_until(world, 0.05 + 0.09)
    assert world.totals()[0] == pytest.approx(10 * SEGMENT)
    run_until(world, 0.05 + 0.202 + 0.005)
    world.cancel(job)
    assert job.bytes_down == pytest.approx(35 * SEGMENT)


def test_an_outage_in_slow_start_stalls_it():
    link = steps((0, "1448kB/s"), (0.1, "0B/s"), (5, "1448kB/s"))
    # The second burst ends at 5.02 s, and the third has the last 5 segments.
    assert download(world_of(PATH | {"download": link}), 35) == 5025 - 50


def test_flows_that_share_the_servers_link_fill_it_sooner():
    world = world_of({"latency": "50ms"}, 4, egress="1448kB/s")
    # Four bursts of 10 and of 20 fit in a round trip; those of 40 do not. Path and queue hold 50 segments of each.
    jobs = run_all(world, down=1000 * SEGMENT, up=0)
    assert durations(jobs) == pytest.approx(0.1 + 0.208 + 4 * 0.970 + (1 - 50 / 64) * 0.2 * 3 / 4)


@pytest.mark.parametrize(("congestion", "least", "most"), [("cubic", 1, 3), ("bbr", 15, 17)])
def test_cubic_takes_up_slowly_what_others_leave(congestion, least, most):
    world = world_of({"latency": "50ms"} | tcp(congestion=congestion), 16, egress="1448kB/s")
    jobs = [Job(client, client, 0, 0, (100 if client else 400) * SEGMENT, 0, None) for client in range(16)]
    world.start(jobs)
    run_until(world, 1.66)  # The other 15 have left by then.
    moved = world.totals()[0]
    run_until(world, 1.76)
    assert least <= (world.totals()[0] - moved) / 0.1 / (1448e3 / 16) * 1.001 <= most


def test_a_transfer_that_waits_for_a_timeout_has_moved_its_bytes():
    world = world_of({"latency": "10ms"}, 4, egress="144.8kB/s")
    jobs = [send(world, client, down=10 * SEGMENT, up=0) for client in range(4)]
    run_until(world, 0.45)
    assert world.totals()[0] == pytest.approx(40 * SEGMENT)
    run_until(world)
    # Path and queue hold 3 segments of each, and the timeout outlasts the queue by 120 ms.
    assert durations(jobs) == pytest.approx(0.02 + 0.4 + (1 - 3 / 64) * 0.12 * 3 / 4)


@pytest.mark.parametrize("server", [{}, {"egress": "1GB/s"}])
@pytest.mark.parametrize(("congestion", "first"), [("cubic", 0.85 * 2), ("bbr", 1.25 / 1.03)])
def test_a_sender_follows_a_rise_slowly_and_remembers_its_ceiling(congestion, first, server):
    rising = steps((0, "1448kB/s"), (10, "14480kB/s"))
    world = world_of(PATH | {"download": rising} | tcp(congestion=congestion), **server)

    def speed(start):
        """In multiples of the first rate."""
        run_until(world, start)
        moved = world.totals()[0]
        run_until(world, start + 0.2)
        return (world.totals()[0] - moved) / 0.2 / 1448e3

    job = send(world, down=1e10)
    assert speed(10) == pytest.approx(first)
    world.cancel(job)
    send(world, down=1e10)
    assert first < speed(12) < 2 * first
    assert speed(60) == pytest.approx(10, rel=0.03)


def test_a_young_connection_has_yet_to_meet_its_losses():
    world = world_of({"download": "1Gbit/s", "latency": "50ms"} | tcp(loss=0.001))
    times = [download(world, 630).expected for _ in range(40)]
    assert 500 < times[0] < 700  # Without loss, five doublings would do.
    assert times[-1] == pytest.approx(100 * 630 / (1.054 * 100**0.75), rel=0.05)


@pytest.mark.parametrize("upload", [PATH["upload"], steps((0, PATH["upload"]), (999, "1B/s"))])
def test_partial_work_allows_for_the_window_that_the_upload_will_have(upload):
    for deadline in np.arange(0.6, 3, 0.13):
        world = world_of(PATH | {"upload": upload, "compute": "10ms/step"})
        run_all(world, steps=0, down=0, up=100 * SEGMENT)
        deadline += world.now / NS
        (job,) = run_all(world, steps=1000, down=0, up=100 * SEGMENT, finish_by=deadline)
        assert deadline - 0.12 < job.end / NS <= deadline + 1e-9


@pytest.mark.parametrize("options", [{}, {"congestion": "bbr"}, {"connection": "new", "loss": 0.01}])
def test_the_oracle_gives_the_time_of_a_client_that_is_contacted_now_and_then(options):
    world = world_of(PATH | {"latency": [0, 0.01, 0.1], "overhead": 1} | tcp(**options), 3)
    for _ in range(4):
        world.advance(world.now + ticks(600))
        jobs = run_all(world, down=MB / 10)
    assert world.fleet.nominal_times(10, 100, MB / 10, MB, MB) == pytest.approx(durations(jobs), rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"congestion": "bbr", "loss": 0.01}])
@pytest.mark.parametrize("upload", ["2MB/s", steps((0, "2MB/s"), (1, "0.2MB/s"), period=3)])
def test_bursts_on_a_crowded_link_survive_a_resume(options, upload):
    server = {"ingress": "4MB/s", "egress": "9MB/s"}
    fleet = {"latency": {"kind": "uniform", "low": 0.002, "high": 0.15}, "compute": 0.2, "upload": upload}

    def restored(world, flying):
        state, flying = copy.deepcopy((world.snapshot(), flying))
        fresh = World(world.fleet, Server(**server), 0, MB)
        fresh.restore(state)
        return fresh, flying

    worlds = [world_of(fleet | tcp(**options), 6, **server) for _ in range(2)]
    assert keep_busy(worlds[0], 12, restored) == keep_busy(worlds[1], 12)


@pytest.mark.parametrize(("congestion", "measured"), [("cubic", 3.449), ("bbr", 2.867)])
def test_unlike_round_trips_on_a_shared_link_measured_over_linux(congestion, measured):
    links = {name: f"{wire * SEGMENT / 1500}Mbit/s" for name, wire in (("egress", 20), ("ingress", 10))}
    world = world_of({"latency": [0.005, 0.02, 0.05, 0.1], "compute": 0.3} | tcp(congestion=congestion), 4, **links)
    rounds = [durations(run_all(world, down=MB / 2, up=MB / 2)).max() for _ in range(4)]
    assert np.mean(rounds) == pytest.approx(measured, rel=0.06)


@pytest.mark.parametrize(
    ("size", "down", "up", "latency", "compute", "cubic", "bbr"),
    [
        (31e3, 20, 5, 0.035, 0.5, 0.773, 0.683),
        (247e3, 50, 20, 0.075, 0.6, 1.732, 1.167),
        (247e3, 20, 5, 0.035, 1, 1.938, 1.667),
        (1e6, 60, 60, 0.06, 0.6, 1.759, 1.260),
        (2e6, 12, 6, 0.02, 0.5, 4.785, 4.890),
    ],
)
def test_rounds_measured_over_linux(size, down, up, latency, compute, cubic, bbr):
    """The measurements are means of 3 to 6 rounds, at these Mbit/s on the wire."""
    links = {name: f"{wire * SEGMENT / 1500}Mbit/s" for name, wire in (("download", down), ("upload", up))}
    for congestion, measured in (("cubic", cubic), ("bbr", bbr)):
        world = world_of(links | {"latency": latency, "compute": compute} | tcp(congestion=congestion))
        rounds = [durations(run_all(world, down=size, up=size)) for _ in range(4)]
        assert np.mean(rounds) == pytest.approx(measured, rel=0.06)
