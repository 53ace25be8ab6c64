"""The trace readers."""

import gzip
import json
import os
import pickle

import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import plain
from fedsim_des.core.units import NS
from fedsim_des.world.world import online_counts
from tests.world.worlds import MB, durations, fleet_of, groups_of, run_all, run_one, world_of


@pytest.fixture
def trace(tmp_path):
    def write(content, format, **options):
        path = tmp_path / "trace [1]"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return {"kind": "trace", "format": format, "path": path, **options}

    return write


NAMED = {"time_column": "t", "column": "rate", "unit": "MB/s"}


@pytest.mark.parametrize(
    ("format", "text", "options"),
    [
        ("hsdpa", "9 9 59.1 10.2 500000 1000\n9 9 NOFIX NOFIX 3000000 2000\n9 9 1 1 0 1000\n", {}),
        (
            "belgium",
            "Bus 7\ntime;clock;lat;lon;bytes;ms\n9;9;5,1;1;500000;1000\n\n9;9;1;1;3e6;2000\n9;9;1;1;0;1000",
            {},
        ),
        ("hsdpa", '9,9,1,1,"500,000","1,000"\n9,9,1,1,"3,000,000","2,000"\n9,9,1,1,0,"1,000"\n', {"decimal": "."}),
        ("two_column", "5.0\t4\n6.0\t12\n7.0\t12\n8.0\t0\n", {}),
        ("fcc", "\ufeff0;0,5\r\n1000;1,5\r\n2000;1,5\r\n;\r\n3000;0\r\n", {"unit": "MB/s", "time_unit": "ms"}),
        ("fcc", "0;0,500\n1;1,500\n3;0\n2;1,500\n", {"unit": "MB/s"}),
        ("fcc", "0;500\n1;1.500\n2;1.500\n3;0\n", {"unit": "kB/s", "decimal": ","}),
        ("csv", "A log of t and rate\nt  rate\n0 \t.5\n# a, b c\n1 1.5 \nt  rate\n2 1.5\n3 0\nMean 1\n", NAMED),
        ("csv", "My log\n\nT;x;Rate\n3;a;0\n0;b;0,5\n1;;1,5\n2;;1,5\n", NAMED),
        (
            "csv",
            't,rate\n"31/12/2023 23:59:59",.5\n1/1/2024 0:0:0,1.5\n1/1/2024 0:0:1,1.5\n1/1/2024 0:0:2,0\n',
            NAMED | {"date_format": "%d/%m/%Y %H:%M:%S"},
        ),
        (
            "ireland",
            "Timestamp,Speed,DL_bitrate\n2019.12.14_10.16.59,-,4000\n2019.12.14_10.17.00,1,10000\n"
            "2019.12.14_10.17.00,1,14000\n2019.12.14_10.17.01,1,12000\n2019.12.14_10.17.02,1,0\n",
            {},
        ),
    ],
)
def test_each_format_gives_the_same_link(trace, format, text, options):
    """0.5 MB/s for a second, 1.5 for two, and nothing for one; and so again."""
    spec = {"upload": trace(text, format, offset=0, **options)}
    assert [run_one(spec, up=size * MB).end / NS for size in (0.25, 2, 3.5, 4)] == [0.5, 2, 3, 5]
    assert groups_of(plain(groups_of(spec))) == groups_of(spec)
    assert fleet_of(spec).notes == []


def test_a_rate_column_without_a_unit_is_told_the_key(trace):
    with pytest.raises(ValueError, match="set 'unit'"):
        groups_of({"upload": trace("Timestamp,mbps\n0,1\n", "csv", column="mbps")})


def test_mahimahi(trace):
    spec = {"upload": trace("1\n1\n4\n", "mahimahi", offset=0)}
    assert [run_one(spec, up=1500 * packets).end / 1e6 for packets in (1, 2, 3, 4, 3000)] == [0.5, 1, 4, 4.5, 4000]
    assert run_one({"upload": {**spec["upload"], "resolution": "4ms"}}, up=2250).end == 2e6


def test_impossible_records_are_left_out_and_counted(trace):
    spec = {"upload": trace("0 8\n1 -3\n2 -\n3 8\n4 8\n1e9 0\n5\n", "fcc")}
    (note,) = fleet_of(spec).notes
    assert note.endswith("2 with a missing value, 1 out of range, 1 with a wrong clock")
    assert run_one(spec, up=100 * MB).end == 100 * NS


@pytest.mark.parametrize(
    ("format", "content", "options", "message"),
    [
        ("fcc", "", {}, "is empty"),
        ("fcc", "no numbers\n", {}, "expected lines of a time and a rate"),
        ("fcc", "0 1\n1 fast\n", {}, "row 2, column '2': found 'fast'; expected a number"),
        ("fcc", "0;1,500\n1;2,250\n", {}, "row 1, column '2': found '1,500'.*'decimal'"),
        ("fcc", "0 1\n1 2 3\n", {}, "row 2: found 3 cells"),
        ("fcc", "0 1\n".encode("utf-16"), {}, "not UTF-8"),
        ("hsdpa", "0 1\n", {}, "six columns"),
        ("mahimahi", "0\n", {}, "above 0"),
        ("csv", "t,rates\n0,1\n", NAMED, "Did you mean 'rates'"),
        ("csv", "t,rate\n01/02/2024 10:00:00,1\n", NAMED, "set 'date_format'"),
        ("csv", "t,rate\n43813.42813,1\n43813.42814,2\n", NAMED, "day numbers"),
        ("fcc", "about 0;1\n1;2\n", {}, "row 1, column '1': found 'about 0'"),
        ("csv", "t,rate\n", NAMED, "no rows"),
        ("csv", "t,rate\n0,-\n", NAMED, "no usable record"),
        ("fedscale", "[1]", {}, "a mapping from device ids"),
        ("fedscale", '{"1": {"computation": "x"}}', {}, "device 1: expected the numbers"),
        ("fedscale", "[" * 100_000, {}, "cannot read this JSON"),
        ("fedscale", pickle.dumps({1: {}})[:-3], {}, "cannot read this pickle"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_refused_with_the_cause(trace, format, content, options, message):
    with pytest.raises(InputError, match=message):
        fleet_of({"upload": trace(content, format, **options)})


@pytest.mark.parametrize("protocol", [None, 0, 2, 4])
def test_fedscale_check_value(trace, protocol):
    if protocol is None:
        content = json.dumps({1: {"computation": 50, "communication": 8192}})
    else:
        content = pickle.dumps({1: {"computation": np.float64(50), "communication": np.int64(8192)}}, protocol)
    spec = dict.fromkeys(("compute", "download", "upload"), trace(content, "fedscale"))
    job = run_one(spec, steps=20, samples=600, down=2**20, up=2**20)
    assert (job.download_end, job.compute_end, job.end) == (NS, 91 * NS, 92 * NS)
    assert groups_of(plain(groups_of(spec))) == groups_of(spec)


def test_json_may_be_compressed(tmp_path):
    path = tmp_path / "devices.json.gz"
    path.write_bytes(gzip.compress(b'{"1": {"computation": 50, "communication": 8192}}'))
    assert run_one({"compute": {"kind": "fedscale", "path": path}}, steps=20, samples=600).end == 90 * NS


def test_a_pickle_cannot_run_code(trace, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="would run code"):
        fleet_of({"compute": trace(pickle.dumps({1: MakesFolder()}), "fedscale")})
    assert not (tmp_path / "made").exists()


def test_availability_keeps_its_common_clock(trace):
    def counts(spec):
        return online_counts(fleet_of({"availability": spec}, 3), 0, np.arange(12) * NS).tolist()

    stays = json.dumps({"0": [[4, 6], [0, 3], [9, 9]], "1": [[2, 5], [8, 7]], "2": []})
    assert counts(trace(stays, "flash")) == [1, 1, 2, 1, 2, 1, 0, 0, 0, 0, 0, 0]
    assert counts(trace(stays, "flash", merge_gaps=1, offset=1, period=8)) == [1, 2, 2, 2, 1, 0, 0, 1, 1, 2, 2, 2]
    rows = "Client,Start,End\na,4,6\nb,2,5\na,0,3\nc,1,1\n"
    assert counts(trace(rows, "csv")) == [1, 1, 2, 1, 2, 1, 0, 0, 0, 0, 0, 0]
    behaviour = {1: {"active": [0, 3], "inactive": [1, 4], "finish_time": 5, "model": "phone"}}
    assert counts(trace(pickle.dumps(behaviour), "fedscale")) == [3, 0, 0, 3, 0, 3, 0, 0, 3, 0, 3, 0]


@pytest.mark.parametrize(
    ("moment", "options"),
    [("2024-05-01 {:02}:00:00", {}), ("2024-05-01T{:02}:00+02:00", {}), ("{}.00", {"date_format": "%H.%M"})],
)
def test_dated_availability_begins_with_its_first_stay(tmp_path, moment, options):
    for name, start, end in (("a", 10, 12), ("b", 8, 11)):
        (tmp_path / name).write_text(f"client,start,end\n{name},{moment.format(start)},{moment.format(end)}\n")
    fleet = fleet_of({"availability": {"kind": "trace", "format": "csv", "path": tmp_path, **options}}, 2)
    assert online_counts(fleet, 0, np.arange(5) * 3600 * NS).tolist() == [1, 1, 2, 1, 0]


@pytest.mark.parametrize(("column", "options"), [("Client", {}), ("site", {"client_column": "site"})])
def test_a_link_table_holds_a_trace_for_each_client(trace, column, options):
    rows = f"{column},t,rate\na,0,1\nb,0,4\nc,0,-1\na,1,3\nb,1,0.5\n"
    world = world_of({"upload": trace(rows, "csv", offset=0, **NAMED, **options)}, 2)
    assert durations(run_all(world, up=2.5 * MB)).tolist() == [1.5, 0.625]


def test_a_trace_in_unix_time_needs_an_offset(trace):
    stays = json.dumps({"a": [[1.7e9, 1.7e9 + 5]]})
    with pytest.raises(InputError, match="begins at 1700000000 s"):
        fleet_of({"availability": trace(stays, "flash")})
    for offset in (1.7e9, "random"):
        assert run_one({"compute": 9, "availability": trace(stays, "flash", offset=offset)}).end == 5 * NS


def test_measured_jobs_are_replayed_row_by_row(trace):
    rows = "client,train,send\n2,1000,1\n10,7000,7\n2.0,3000,3\n10,,\nTotal,11000,11\n"
    compute, upload = trace(rows, "job_times", column="train", unit="ms"), trace(rows, "job_times", column="send")
    world = world_of({"compute": compute, "upload": upload}, 2)
    times = np.array([durations(run_all(world)) for _ in range(30)])
    assert (set(times[:, 0]), set(times[:, 1])) == ({2, 6}, {14})
    assert world.fleet.nominal_times(1, 1, MB, MB, MB).tolist() == [4, 14]
    assert fleet_of({"compute": {**compute, "per": "client"}}, 2).columns()["compute"][1] == 7


def test_an_edited_file_is_read_again(trace):
    assert run_one({"upload": trace("0 8\n", "fcc")}).end == NS
    assert run_one({"upload": trace("0 16\n", "fcc")}).end == NS / 2


@pytest.mark.parametrize(
    ("format", "pattern", "files"),
    [
        ("hsdpa", "norway-hsdpa/**/*.log", 78),
        ("belgium", "belgium-4g", 35),
        ("csv", "ireland-*/*.csv", 7),
        ("mahimahi", "mahimahi/*", 4),
        ("fcc", "fcc-pensieve/*", 24),
        ("fedscale", "fedscale-excerpt/*.json", 1),
    ],
)
def test_every_public_trace_loads(shared_data, format, pattern, files):
    spec = {"upload": {"kind": "trace", "format": format, "path": shared_data / pattern}}
    world = world_of(spec, 200)
    assert (len(groups_of(spec)[0].upload.files()), world.fleet.notes) == (files, [])
    assert 0.3 < np.median(world.fleet.columns()["upload_rate"]) * 8 / 1e6 < 100
    times = durations(run_all(world))
    assert len(set(times)) > 150
    assert times.tolist() != durations(run_all(world_of(spec, 200, seed=1))).tolist()


def test_flash(shared_data):
    path = shared_data / "flash" / "charging_intervals.json"
    fleet = fleet_of({"availability": {"kind": "trace", "path": path}}, 3477)
    assert "6,116 of zero length" in fleet.notes[0]
    assert "4 that end before they start" in fleet.notes[0]
    phones, times = json.loads(path.read_text()).values(), range(0, 200_000, 20_000)
    expected = [sum(any(-1e7 < start <= time < end for start, end in stays) for stays in phones) for time in times]
    assert online_counts(fleet, 0, [time * NS for time in times]).tolist() == expected
