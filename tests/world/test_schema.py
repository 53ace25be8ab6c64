"""The `fleet` key, as users write it."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import plain
from tests.world.worlds import RESTLESS, durations, fleet_of, groups_of, run_all, run_one, steps, world_of


@pytest.mark.parametrize(
    "spec",
    [
        {},
        RESTLESS,
        {"compute": {"kind": "weibull_min", "c": 1.5, "scale": "2ms/sample", "per": "job"}},
        {"upload": {"kind": "diurnal", "base": {"kind": "lognormal", "median": "5Mbit/s"}}},
        {"availability": {"kind": "windows", "online": [[0, float("inf")]]}, "compute": 1},
        *({"upload": kind, "speed": kind} for kind in ("steps", "diurnal", "markov", "drift")),
        *({"availability": kind, "compute": 1} for kind in ("windows", "markov", "diurnal")),
    ],
)
def test_a_fleet_is_written_back_as_it_was_read_and_runs(spec):
    groups = groups_of(spec)
    assert groups_of(plain(groups)) == groups == cloudpickle.loads(cloudpickle.dumps(groups))
    assert isinstance(plain(groups), type(spec))
    assert all(job.fate for job in run_all(world_of(spec, 9)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"compte": 1}, "Did you mean 'compute'"),
        ({"compute": -1}, "not negative"),
        ({"compute": float("nan")}, "finite"),
        ({"compute": "5Mbit/s"}, "does not fit"),
        ({"compute": True}, "expected a duration"),
        ({"compute": ["1s", "1s/step"]}, "of one kind"),
        ({"compute": "diurnal"}, "only 'speed', 'download' and 'upload'"),
        ({"compute": {"kind": "exponental", "mean": 1}}, "Did you mean 'exponential'"),
        ({"compute": {"kind": "weibull"}}, "any name in scipy.stats"),
        ({"compute": {"kind": "normal", "mean": 1}}, "kind: norm, loc"),
        ({"upload": {"kind": "diurnal", "base": "Gaussian"}}, "kind: norm, loc"),
        ({"compute": {"kind": "norm", "mean": "1s"}}, "unknown option of norm: 'mean'"),
        ({"upload": {"kind": "norm", "loc": "5Mbit/s"}}, "needs 'scale' too"),
        ({"upload": {"kind": "diurnal", "low": "5Mbit/s"}}, "needs 'high' too"),
        ({"upload": {"kind": "diurnal", "high": "5Mbit/s"}}, "needs 'low' too"),
        ({"compute": {"mean": 1}}, "needs a 'kind'"),
        ({"compute": {"kind": "exponential", "mean": "1Mbit/s"}}, "does not fit"),
        ({"compute": {"kind": "uniform", "low": 2, "high": 1}}, "less than 'low'"),
        ({"compute": {"kind": "gamma"}}, "gamma needs a"),
        ({"compute": {"kind": "gamma", "a": 1, "scal": 1}}, "Did you mean 'scale'"),
        ({"compute": {"kind": "gamma", "a": -1}}, "not defined"),
        ({"upload": {"kind": "uniform", "low": 1, "high": "5Mbit/s"}}, "of one kind"),
        ({"upload": steps((0, 8), (10, 1))}, "needs a rate's unit"),
        ({"upload": steps((0, "8Mbit/s"), (10, 1))}, "unit is missing"),
        ({"upload": steps((0, "8Mbit/s"), base="1Mbit/s")}, "does not fit"),
        ({"upload": steps((1, "8Mbit/s"))}, "begin at 0"),
        ({"speed": steps((0, 1), (5, 2), period=5)}, "before the end of its period"),
        ({"speed": steps((0, "8Mbit/s"))}, "does not fit"),
        ({"speed": {"kind": "markov", "dwell": [1, 2, 3]}}, "one for each of the 2 values"),
        ({"dropout": {}}, "needs either"),
        ({"availability": {"kind": "windows", "online": [[5, 2]]}}, "end after it starts"),
        ({"count": 1, "share": 1}, "not both"),
        ([{"count": 10**7}] * 2, "more than the limit"),
        ({"transport": {"kind": "tcp", "congestion": "reno"}}, "'cubic' or 'bbr'"),
        ({"transport": {"kind": "tcp", "window": "10B"}}, "1448"),
        ([], "a list of groups"),
    ],
)
def test_bad_values_are_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        groups_of(spec)


@pytest.mark.parametrize(
    ("spec", "key"),
    [
        ([{"count": 4}, {"count": 4}], ("fleet", 1, "count")),
        ([{"share": 0.9}, {"share": 0.3}, {}], ("fleet", 1, "share")),
        ([{}, {}], ("fleet", 1)),
        ([{"name": "a", "count": 1}, {"name": "a"}], ("fleet", 1, "name")),
        ({"compute": [1, 2]}, ("fleet", "compute")),
        ([{"count": 1}, {"power": {"upload": [1, 2]}}], ("fleet", 1, "power", "upload")),
        ({"upload": {"kind": "trace", "format": "fcc", "path": "nothing/*.log"}}, ("fleet", "upload", "path")),
    ],
)
def test_a_fleet_that_does_not_fit_names_the_key(spec, key):
    with pytest.raises(InputError) as caught:
        fleet_of(spec, 10)
    assert caught.value.key == key


@pytest.mark.parametrize(
    ("sizes", "clients", "counts"),
    [
        ([{"share": 0.333}] * 3, 10, [4, 3, 3]),
        ([{"share": 0.29}, {}, {"count": 1}], 100, [29, 70, 1]),
        ([{"share": 0.14}, {"share": 0.86}], 10, [1, 9]),
    ],
)
def test_groups_take_clients_in_order(sizes, clients, counts):
    world = world_of([{**size, "compute": index} for index, size in enumerate(sizes)], clients)
    assert durations(run_all(world)).tolist() == np.repeat(range(len(sizes)), counts).tolist()


def test_columns_and_flags():
    fleet = fleet_of([{"name": "phones", "count": 2, "compute": ["1ms/step", "2ms/step"]}, {"upload": "8Mbit/s"}], 3)
    columns = fleet.columns()
    assert columns["group"].tolist() == ["phones", "phones", "group1"]
    np.testing.assert_equal(columns["compute_per_step"], [0.001, 0.002, np.nan])
    np.testing.assert_equal(columns["upload_rate"], [np.nan, np.nan, 1e6])
    assert (fleet.needs_payload, fleet.has_power) == (True, False)
    assert not fleet_of({"upload": 1}).needs_payload


def test_a_users_own_profile_and_distribution(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from fedsim_des.world.distributions import Distribution\n"
        "from fedsim_des.world.levels import Level\n"
        "from fedsim_des.world.profiles import Profile\n"
        "class Blink(Profile):\n"
        "    on: Level\n"
        "    period: float = 2\n"
        "    def shape(self, rng):\n"
        "        return [(0, self.on), (self.period / 2, 0)]\n"
        "class Twice(Distribution):\n"
        "    of: Level\n"
        "    def quantile(self, u):\n"
        "        return 2 * self.of\n"
    )
    spec = {
        "compute": {"kind": f"{tmp_path}/mine.py:Twice", "of": "50ms/step"},
        "upload": {"kind": f"{tmp_path}/mine.py:Blink", "on": "0.4MB/s"},
    }
    assert durations([run_one(spec)]) == 6.5
    assert groups_of(plain(groups_of(spec))) == groups_of(spec)


def test_no_slow_library_is_imported():
    code = "import sys, fedsim_des.world.world; print({'torch', 'scipy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
