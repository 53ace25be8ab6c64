"""Compute time that follows the model."""

import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.core.operations import Counts, Operations, Pass
from fedsim_des.core.options import plain
from fedsim_des.world.fleet import Fleet, Server
from fedsim_des.world.job import Job
from fedsim_des.world.world import World
from tests.world.worlds import durations, groups_of, run_until, steps

OPERATIONS = Operations(Pass(Counts(calls=10), Counts(matmul=3e9)), Pass(Counts(calls=4), Counts(matmul=1e9)))
RATES = dict.fromkeys(("matmul", "convolution", "depthwise", "elementwise"), "2GFLOP/s") | {"call": "10ms"}


@pytest.mark.parametrize(
    ("fleet", "training", "forward"),
    [
        ({"compute": "6GFLOP/s", "speed": 0.5}, 20, 20 / 3),
        ({"compute": {"kind": "uniform", "low": "6GFLOP/s", "high": "6GFLOP/s", "per": "job"}}, 10, 10 / 3),
        ({"device": RATES}, 0.2 + 30, 0.08 + 10),
        ({"device": RATES, "compute": "1s/step"}, 2, 2),
        # The first second does 10 GFLOP, the second 5, and each later one 10.
        ({"compute": steps((0, "10GFLOP/s"), (1, "5GFLOP/s")), "speed": steps((0, 1), (2, 2))}, 6.5, 2.5),
    ],
)
def test_two_steps_on_twenty_samples(fleet, training, forward):
    world = World(Fleet(groups_of(fleet), 2, 0, operations=OPERATIONS), Server(), 0, 1)
    world.start(jobs := [Job(0, 0, 2, 20, 0, 0), Job(1, 1, 2, 20, 0, 0, forward=True)])
    run_until(world)
    assert durations(jobs) == pytest.approx([training, forward])
    if "speed" not in fleet:
        assert world.fleet.nominal_times(2, 20, 0, 0, 1) == pytest.approx(training)


def test_it_follows_the_problem_timing_only_and_is_refused_without_one(timeline):
    def seconds(hidden):
        problem = {"data": "digits", "model": {"kind": "mlp", "hidden": [hidden]}}
        return timeline({"compute": "1MFLOP/s"}, {"rounds": 1}, clients=2, problem=problem).runs["time"].item()

    # Two products with the first layer's weights and three with the second's, for each of 32 samples.
    assert seconds(200) - seconds(100) == pytest.approx(32 * 100 * 2 * (2 * 64 + 3 * 10) / 1e6, rel=0.05)
    for fleet in ({"compute": "1MFLOP/s"}, {"device": "raspberry-pi-4"}):
        with pytest.raises(InputError, match="needs a `problem`"):
            timeline(fleet, {"rounds": 1}, clients=2)


def test_a_device_supplies_the_power_of_each_phase_that_is_not_given():
    (own,), (given,) = (
        groups_of({"device": "raspberry-pi-4"} | keys) for keys in ({}, {"power": {"upload": 0, "idle": 2}})
    )
    for group in (given, *groups_of(plain(given))):
        assert (group.watts.compute, group.watts.upload, group.watts.idle) == (own.device.power["compute"], 0, 2)
    assert (own.watts.compute, own.watts.idle) == (own.device.power["compute"], 0)
