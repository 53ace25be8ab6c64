"""Traces that name the data's clients. In each of them, the client `site k` has the value k."""

import json

import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS
from fedsim_des.world.world import online_counts
from tests.world.worlds import fleet_of

SITES = [f"site {k}" for k in (1, 2, 3, 4)]


@pytest.fixture
def traced(tmp_path):
    def group(numbers, name="site {}"):
        table, devices = tmp_path / "sites.csv", tmp_path / "devices.json"
        table.write_text("client,start,end\n" + "".join(f"{name.format(k)},0,{k}\n" for k in numbers))
        records = {name.format(k): {"computation": 1, "communication": k} for k in numbers}
        devices.write_text(json.dumps({"unusable": {"computation": 0, "communication": 0}} | records))
        csv = {"kind": "trace", "format": "csv", "path": table}
        return {
            "compute": {"kind": "job_times", "path": table, "column": "end"},
            "download": {"kind": "fedscale", "path": devices},
            "upload": csv | {"time_column": "start", "column": "end", "unit": "B/s"},
            "availability": csv,
        }

    return group


@pytest.mark.parametrize("name", ["site {}", "Site {}"])
@pytest.mark.parametrize("numbers", [(4, 2, 1, 3), (9, 3, 1, 4, 7, 2)])
def test_each_client_gets_its_own_record(traced, numbers, name):
    group = traced(numbers, name)
    for seed in range(3):
        fleet = fleet_of([group | {"count": 1}, group], 4, seed, SITES)
        columns = fleet.columns()
        for values in (columns["compute"], columns["upload_rate"], columns["download_rate"] / 128):
            assert values.tolist() == [1, 2, 3, 4]
        assert online_counts(fleet, seed, np.arange(5) * NS).tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("key", ["compute", "download", "upload", "availability"])
def test_a_missing_client_is_named(traced, key):
    with pytest.raises(InputError, match="no usable record for 'site 3'") as refused:
        fleet_of({key: traced((1, 2, 4, 5))[key]}, 4, names=SITES)
    assert refused.value.key == ("fleet", key, "path")


def test_a_client_in_two_files_is_refused(traced, tmp_path):
    availability = traced((1, 2, 3, 4))["availability"] | {"path": tmp_path / "*.csv"}
    (tmp_path / "more.csv").write_text("client,start,end\nsite 2,5,6\n")
    with pytest.raises(InputError, match="more than one file has records for 'site 2'"):
        fleet_of({"availability": availability}, 4, names=SITES)


@pytest.mark.parametrize(("name", "names"), [("phone {}", SITES), ("{}", SITES), ("{}", [1, 2, 3, 4]), ("{}", "0123")])
def test_unrelated_names_change_nothing(traced, name, names):
    group = traced(range(1, 10), name)
    named, unnamed = (fleet_of(group, 4, names=given).columns() for given in (list(names), None))
    np.testing.assert_equal(named, unnamed)


def test_the_names_come_from_each_seeds_data(simulate, traced, tmp_path):
    """Site k has k rows, and each seed draws three of the sites."""
    (tmp_path / "data.csv").write_text(
        "site,x,label\n" + "".join(f"site {k},{row},{row % 2}\n" for k in range(1, 7) for row in range(k))
    )
    problem = {
        "data": {"kind": "csv", "path": tmp_path / "data.csv", "client": "site"},
        "partition": {"kind": "natural", "subset": True},
    }
    scenario = {"clients": 3, "seeds": 3, "problem": problem, "fleet": traced(range(7, 0, -1))}
    clients = simulate(scenario | {"methods": {"m": {}}, "stop": {"time": 1}}, timing_only=True).clients
    assert clients["samples"].nunique() > 3
    assert clients["compute"].tolist() == clients["samples"].tolist()
