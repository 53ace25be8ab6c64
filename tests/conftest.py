import os
from itertools import count
from pathlib import Path

import pytest

import fedsim_des as fd
from fedsim_des.cli import main

# Tests run side by side, where a library's own threads only spin. No library that reads this is loaded yet.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets and traces beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture
def simulate(tmp_path):
    """Runs a scenario into a fresh folder, on one core, and fails on a crashed run unless `crashes` is set."""
    folders = (tmp_path / f"results-{number}" for number in count())

    def run(scenario, crashes=False, **options):
        results = fd.run(scenario, **{"out": next(folders), "workers": 1, "report": False} | options)
        errors = results.runs.query("status == 'error'")["reason"]
        assert crashes or errors.empty, errors.iloc[0]
        return results

    return run


@pytest.fixture
def timeline(simulate):
    """Runs one method timing-only. By default every client takes part in FedAvg."""

    def run(fleet, stop, method=None, **scenario):
        scenario = {"fleet": fleet, "stop": stop, "methods": {"m": method or {}}, "payload": "1MB"} | scenario
        return simulate(scenario, timing_only=True)

    return run


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, from a scratch folder; gives the exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["fedsim-des", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, "".join(capsys.readouterr())

    return run
