"""Overhead, idle power, the server's power, and the totals of a past instant."""

import numpy as np
import pytest

from fedsim_des.core.units import NS, ticks
from tests.world.worlds import RESTLESS, keep_busy, run_one, run_until, world_of
from tests.world.worlds import timeline as stages


def test_overhead_is_fixed_and_draws_compute_power():
    fleet = {"overhead": 3, "compute": "1s/step", "speed": 2, "download": 1, "upload": 1, "power": {"compute": 2}}
    job = run_one(fleet | {"stragglers": {"probability": 1, "slowdown": 2}})
    assert (stages(job), job.energy) == ((1, 14, 15), 26)
    assert stages(run_one(fleet, steps=0)) == (1, 4, 5)
    assert run_one(fleet, finish_by=7).steps == 4


def test_idle_clients_and_the_server_count_in_totals_and_budgets(timeline):
    fleet = {"compute": [1, 4], "power": {"compute": 2, "idle": [0.5, 9]}}
    results = timeline(fleet, {"energy": 100}, clients=2, server={"power": "10W"})
    # A round: 10 J in jobs, 3 s of the first client's idling, and 4 s of the server.
    assert results.runs[["rounds", "energy"]].to_numpy().tolist() == [[2, 2 * (10 + 1.5 + 40)]]
    assert results.jobs["energy"].sum() == 20
    assert timeline({"compute": 2}, {"energy": 50}, clients=2, server={"power": 5}).runs["time"].item() == 10


@pytest.mark.parametrize(
    "availability",
    [
        {"kind": "windows", "online": [[1, 3], [4, 6.5]], "period": 7},
        {"kind": "windows", "online": [[20, 30]]},
        {"kind": "diurnal", "period": 9},
        {"kind": "markov", "mean_online": 3, "mean_offline": 1},
        {"kind": "markov", "mean_online": 3, "mean_offline": 5, "per": "group"},
    ],
)
def test_idle_power_is_drawn_only_while_online(availability):
    watts = [1, 2, 4, 8, 16]
    fleet = [{"count": 2}, {"availability": availability, "power": {"idle": watts}}]
    world, drawn = world_of(fleet, 7), 0.0
    presence = world.fleet.parts[1].presence(0)
    for client, power in enumerate(watts):
        time = 0
        while time < 100 * NS:
            if presence.online(np.array([client]), time)[0]:
                end = min(presence.leaves(client, time), 100 * NS)
                drawn, time = drawn + power * (end - time) / NS, end
            else:
                time = presence.next_online(np.array([client]), time)
    world.advance(ticks(100))
    assert world.totals()[1] == pytest.approx(drawn, rel=1e-9)


@pytest.mark.parametrize("server", [{}, {"ingress": "2MB/s", "egress": "5MB/s", "detect_after": 1.5, "power": 3}])
@pytest.mark.parametrize("every", [1, 2, 7, 40])
def test_the_totals_of_a_past_instant_are_exact(server, every):
    kept = []

    def look(world, flying):
        if len(kept) % every == 0:
            assert not kept or world.remembered() == kept[-every]
            world.remember()
        kept.append(world.totals())
        return world, flying

    world = world_of(RESTLESS, 9, **server)
    keep_busy(world, 20, look)
    run_until(world, 30)
    assert world.remembered() == kept[(len(kept) - 1) // every * every]
