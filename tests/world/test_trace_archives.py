"""Traces in zips, and Sabre's JSON."""

import gzip
import json
import zipfile

import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.world.traces import archives
from fedsim_des.world.traces.availability import TraceAvailability
from fedsim_des.world.traces.rates import Trace
from tests.world.worlds import durations, run_one


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "logs [1].ZIP", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("all/car/b.log.gz", gzip.compress(b"0 24\n1 24\n"))
        file.writestr("all/bus/b.log", "\ufeff0;16\r\n1;16\r\n")
        file.writestr("all/bus/a.log", "0 8\n1 8\n")
        file.writestr("all/bus/.DS_Store", "\0")
        file.writestr("__MACOSX/all/bus/a.log", "\0")
        file.writestr("README", "Logs")
    return path


def rates(path, format="two_column"):
    return [curve.mean / 1e6 for file in Trace(format=format, path=path).contents() for curve in file.values()]


@pytest.mark.parametrize(
    ("within", "expected"), [("all", [1, 2, 3]), ("all/bus", [1, 2]), ("all/bus/b.log", [2]), ("**/b.*", [2, 3])]
)
def test_a_zip_is_a_folder(archive, within, expected):
    assert rates(archive / within) == expected
    assert Trace(format="fcc", path=archive / within).files() == [archive]


def test_a_zip_is_refused_with_the_cause(archive, monkeypatch):
    for within, cause in {"": "ZIP/README: expected", "tram": "matches 'tram'; it holds README, all"}.items():
        with pytest.raises(InputError, match=cause):
            rates(archive / within)
    monkeypatch.setattr(archives, "MOST_BYTES", 20)
    with pytest.raises(InputError, match="1 GiB in all"):
        rates(archive / "all")
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(InputError, match="not a zip"):
        rates(archive)


def test_sabres_periods_hold_for_their_durations(tmp_path):
    periods = [(1000, 4000), (0, 99), (500, 0), (2000, None), (2000, 16000)]
    path = tmp_path / "network.json"
    path.write_text(json.dumps([{"duration_ms": t, "bandwidth_kbps": r, "latency_ms": 100} for t, r in periods]))
    trace = Trace(format="sabre", path=path)
    assert trace.notes()[0].endswith("1 with a missing value, 1 out of range")
    assert "latency_ms is not read" in trace.notes()[1]
    link = {"kind": "trace", "format": "sabre", "path": path, "offset": 0}
    assert durations([run_one({"download": link, "compute": 0}, down=1_500_000)]) == pytest.approx(2)
    path.write_text('[{"duration_ms": 1, "bandwidth_kbps": 1}, {"duration_ms": 1}]')
    with pytest.raises(InputError, match="period 2: expected a number as 'bandwidth_kbps'"):
        rates(path, "sabre")


def test_a_csv_of_sessions_needs_no_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("on.CSV", "client,start,end\na,1,5\n")
    (device,) = TraceAvailability(path=tmp_path / "a.zip/on.CSV").devices()
    assert device.sessions.tolist() == [[1, 5]]
