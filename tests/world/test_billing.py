"""What a job is charged for, and rates as people type them."""

import pytest

import fedsim_des as fd
from fedsim_des.core.errors import InputError
from fedsim_des.core.units import parse_quantity
from fedsim_des.core.work import Descend, Gradient, Loss
from tests.world.worlds import run_one
from tests.world.worlds import timeline as stages


class Mixed(fd.Algorithm):
    def reads_numbers(self):
        return False

    async def step(self, state, fed):
        x = state.x
        works = [Loss(x, 8), Gradient((x, x), 8), Descend(x, 3, 0.1, 8, shift=x)]
        await fed.ask(fed.everyone(), works.__getitem__)
        return state


def test_work_given_per_client_is_billed_at_its_own_sizes(timeline):
    jobs = timeline({"compute": "1s/sample"}, {"rounds": 1}, {"algorithm": Mixed}, clients=3).jobs
    assert jobs[["bytes_down", "bytes_up", "end"]].to_numpy().tolist() == [[1e6, 0, 8], [2e6, 2e6, 16], [2e6, 1e6, 24]]


def test_a_job_with_no_steps_computes_for_no_time():
    assert stages(run_one({"compute": 5, "download": 1}, steps=0, samples=0)) == (1, 1, 1)


def test_compute_per_sample_needs_no_problem_if_the_batches_are_known(timeline):
    method = {"algorithm": "scaffold", "local_steps": 2, "batch_size": 10}
    assert timeline({"compute": "1s/sample"}, {"rounds": 1}, method, clients=2).runs["time"].item() == 20
    with pytest.raises(InputError, match="all of a client's rows"):
        timeline({"compute": "1s/sample"}, {"rounds": 1}, method | {"batch_size": "full"}, clients=2)


@pytest.mark.parametrize(
    "typed",
    [
        "8mbps",
        "8Mbps",
        "8 MBPS",
        "8mbit/s",
        "8MBit/s",
        "8 Mbits/sec",
        "8Mb/s",
        "8mbit",
        "8 megabits per second",
        "8000kbps",
        "8000 Kbps",
        "0.008gbps",
        "8e6bps",
        "1MB/s",
        "1MBps",
        "1 MB/S",
        "1 mbyte/s",
        "1000 KB / s",
        "976.5625KiB/s",
        "60MB/min",
    ],
)
def test_a_rate_as_people_type_it(typed):
    assert parse_quantity(typed, "s", "B/s") == pytest.approx(1e6)


def test_a_rate_that_could_be_bits_or_bytes_is_refused():
    with pytest.raises(ValueError, match="write Mbit/s or MB/s"):
        parse_quantity("8mb/s", "s", "B/s")


@pytest.mark.parametrize("typed", ["20GFLOP/s", "20 GFLOPS", "20gflops", "0.02 TFLOPs/s"])
def test_a_rate_of_arithmetic(typed):
    assert parse_quantity(typed, "s", "FLOP/s") == pytest.approx(2e10)
