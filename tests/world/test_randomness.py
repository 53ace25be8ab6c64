"""The random models, against their laws."""

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy import stats

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.profiles import FactorProfile, Timeline
from fedsim_des.world.world import online_counts
from tests.world.worlds import MB, durations, fleet_of, run_all, send, steps, timeline, world_of


def timeline_of(profile, seed=0):
    return Timeline(TypeAdapter(FactorProfile).validate_python(profile), seed)


@pytest.mark.parametrize("per", ["client", "job"])
@pytest.mark.parametrize(
    ("options", "law"),
    [
        ({"kind": "exponential", "mean": "500ms"}, stats.expon(scale=0.5)),
        ({"kind": "uniform", "low": 1, "high": "1min"}, stats.uniform(1, 59)),
        ({"kind": "lognormal", "median": "2s", "sigma": 0.7}, stats.lognorm(0.7, scale=2)),
        ({"kind": "pareto", "scale": "2s", "shape": 3}, stats.pareto(3, scale=2)),
        ({"kind": "gamma", "a": 2, "scale": "100ms", "loc": "1s"}, stats.gamma(2, 1, 0.1)),
        ({"kind": "scipy.stats:norm", "loc": "1s", "scale": "1s"}, stats.truncnorm(-1, np.inf, 1, 1)),
    ],
)
def test_distributions(options, law, per):
    world = world_of({"compute": {**options, "per": per}}, 500)
    first, second = durations(run_all(world)), durations(run_all(world))
    assert stats.kstest(first, law.cdf).pvalue > 0.001
    nominal = world.fleet.nominal_times(1, 1, 1, 1, 1)
    if per == "client":
        assert first.tolist() == second.tolist() == pytest.approx(nominal, abs=1e-9)
    else:
        assert abs(stats.spearmanr(first, second).statistic) < 0.15
        assert nominal == pytest.approx(law.mean(), rel=0.002)


@pytest.mark.parametrize("per", ["client", "group"])
def test_markov_availability_does_not_depend_on_who_asked_when(per):
    fleet = fleet_of({"availability": {"kind": "markov", "mean_online": 3, "mean_offline": 1, "per": per}}, 100)
    (part,), everyone = fleet.parts, np.arange(100)
    together = part.presence(0)
    for time in np.random.default_rng(0).integers(5 * NS, size=30).tolist():
        online, alone = together.online(everyone, time), part.presence(0)
        assert online.tolist() == [alone.online(everyone[[client]], time)[0] for client in everyone]
        for client in np.flatnonzero(online)[:3].tolist():
            end = together.leaves(client, time)
            around = [part.presence(0).online(everyone[[client]], at)[0] for at in (end - 1, end)]
            assert around == [True, False]


def test_nominal_values_are_the_means():
    rate = {"kind": "empirical", "values": ["1MB/s", "4MB/s"], "per": "job"}
    fleet = {"compute": "10ms/step", "speed": 2, "stragglers": {}, "download": 1, "upload": rate, "latency": 0.1}
    fleet["transport"] = "ideal"
    world = world_of({**fleet, "power": {"compute": 2, "upload": 1}, "price": {"per_byte": "1/MB"}}, 4000)
    jobs, size = run_all(world), (10, 100, MB, MB, MB)
    assert world.fleet.nominal_times(*size) == pytest.approx(0.07 + 1.1 + 0.725)
    assert durations(jobs).mean() == pytest.approx(1.895, abs=0.02)
    assert world.fleet.nominal_energy(*size) == pytest.approx(np.mean([job.energy for job in jobs]), abs=0.02)
    assert world.fleet.nominal_money(*size) == pytest.approx(2)


@pytest.mark.parametrize("server", [{}, {"ingress": "1TB/s", "egress": "1TB/s"}])
def test_dropout_strikes_at_a_uniform_fraction_of_the_work(server):
    fleet = {"download": 1, "compute": 2, "upload": 1, "dropout": {"probability": 0.3}}
    dead = [job for job in run_all(world_of(fleet, 2000, **server)) if job.fate == "dropped"]
    assert stats.binomtest(len(dead), 2000, 0.3).pvalue > 0.001
    assert stats.kstest(durations(dead), stats.uniform(0, 4).cdf).pvalue > 0.001
    for job, end in zip(dead, durations(dead), strict=True):
        assert timeline(job)[:2] == (1 if end > 1 else None, 3 if end > 3 else None)
        assert (job.bytes_down, job.bytes_up) == pytest.approx((min(end, 1) * MB, max(end - 3, 0) * MB), abs=0.01)


def test_time_to_failure():
    jobs = run_all(world_of({"compute": 5, "dropout": {"mean_time_to_failure": 10}}, 3000))
    assert stats.binomtest(sum(job.fate == "arrived" for job in jobs), 3000, np.exp(-0.5)).pvalue > 0.001


def test_markov_availability():
    fleet = {"compute": "1d", "availability": {"kind": "markov", "mean_online": 30, "mean_offline": 10}}
    world = world_of(fleet, 3000)
    online = world.online()
    assert stats.binomtest(online.sum(), 3000, 0.75).pvalue > 0.001
    assert [world.online([client])[0] for client in range(300)] == online[:300].tolist()
    waits = [world.next_online([client]) / NS for client in np.flatnonzero(~online)]
    assert stats.kstest(waits, stats.expon(scale=10).cdf).pvalue > 0.001
    assert world.next_online(np.flatnonzero(~online)) / NS == min(waits)
    jobs = [send(world, client) for client in np.flatnonzero(online)]
    while news := world.advance(None):
        assert not world.online([job.client for job in news]).any()
    assert stats.kstest(durations(jobs), stats.expon(scale=30).cdf).pvalue > 0.001


def test_a_group_can_come_and_go_together():
    fleet = fleet_of({"availability": {"kind": "markov", "per": "group"}}, 50)
    assert set(online_counts(fleet, 0, np.arange(50) * 3600 * NS)) == {0, 50}


@pytest.mark.parametrize(
    "availability",
    [
        {"kind": "markov", "mean_online": 3, "mean_offline": 5},
        {"kind": "markov", "mean_online": 3, "mean_offline": 5, "per": "group"},
        {"kind": "diurnal", "period": 10},
        {"kind": "windows", "online": [[1, 2], [4, 7]], "period": 7},
    ],
)
def test_comings_and_goings_agree_to_the_tick(availability):
    world, client = world_of([{"count": 2}, {"compute": "1d", "availability": availability}], 5), np.array([3])
    for _ in range(30):
        if not world.online(client)[0]:
            back = world.next_online(client)
            world.advance(back - 1)
            assert not world.online(client)[0]
            world.advance(back)
        assert world.online(client)[0]
        job = send(world, 3)
        assert world.advance(None) == [job]
        assert job.end > job.start
        assert not world.online(client)[0]


def test_diurnal_availability():
    fleet = fleet_of({"availability": {"kind": "diurnal", "share": 0.25, "peak": "2h", "spread": "3h"}}, 20_000)
    shares = online_counts(fleet, 0, np.arange(48) * 3600 * NS) / 20_000
    assert shares.mean() == pytest.approx(0.25)
    assert shares[2] == shares[26] == pytest.approx(0.683, abs=0.01)
    assert shares[14] < 0.01


def test_markov_profile_stays_as_long_as_asked():
    path = timeline_of({"kind": "markov", "values": [0, 1, 2], "dwell": [10, 20, 5]})
    values = np.array([path.at(ticks(time)) for time in np.arange(0, 12_000, 0.25)])
    changes = np.flatnonzero(np.diff(values))
    for value, dwell in enumerate([10, 20, 5]):
        stays = np.diff(changes)[values[changes[1:]] == value] * 0.25
        assert abs(stays.mean() - dwell) < 3 * dwell / len(stays) ** 0.5 + 0.25


def test_drift_has_its_spread_and_its_memory():
    profile = TypeAdapter(FactorProfile).validate_python({"kind": "drift", "median": 3, "sigma": 0.5, "timescale": 10})
    paths = [Timeline(profile, seed) for seed in range(2000)]
    logs = np.log([[path.at(time * NS) / 3 for time in (507, 508, 517)] for path in paths])
    assert stats.kstest(logs[:, 0], stats.norm(0, 0.5).cdf).pvalue > 0.001
    assert np.corrcoef(logs.T)[0, 1:] == pytest.approx(np.exp([-0.1, -1]), abs=0.05)


def test_timeline():
    price = timeline_of(steps((0, 1), ("1h", 3), period="2h", base=2))
    assert [price.at(ticks(time)) for time in (0, 3599.999999999, 3600, 7200)] == [2, 2, 6, 2]
    wave = timeline_of({"kind": "diurnal", "low": 1, "high": 3, "peak": "6h"})
    assert [wave.at(hour * 3600 * NS) for hour in (0, 6, 18, 30)] == pytest.approx([2, 3, 1, 3], abs=0.04)


@pytest.mark.parametrize("kind", ["diurnal", "markov", "drift"])
def test_a_profile_is_the_groups_or_each_clients(kind):
    shared, own = (world_of({"compute": "1h", "speed": {"kind": kind, "per": per}}, 6) for per in ("group", "client"))
    assert len(set(durations(run_all(shared)))) == 1
    assert len(set(durations(run_all(own)))) == 6


def test_daily_habits_are_drawn_once_for_all_runs_of_a_fleet(monkeypatch):
    drawn = []
    monkeypatch.setattr("fedsim_des.world.availability.normal_quantile", lambda u: drawn.append(u) or 0)
    fleet = fleet_of({"availability": "diurnal"}, 5)
    for seed in range(3):
        online_counts(fleet, seed, [0])
    assert len(drawn) == 5
