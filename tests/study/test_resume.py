"""A study stopped in any way carries on to the same result, and a changed one is refused."""

import errno
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from ruamel.yaml import YAML

import fedsim_des as fd
from fedsim_des.study.storing import checkpoint, folder, manifest
from tests.study.support import ROUGH, assert_same_results

SHORT_SLICES = "import fedsim_des.study.dispatcher as f; f.FIRST_SLICE = f.LONG_SLICE = 0.002; f.OVERHEAD = 1e9"


@pytest.fixture
def one_round_shifts(monkeypatch):
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_study_that_fails_at_any_write_carries_on(simulate, monkeypatch, tmp_path, fault):
    scenario = ROUGH | {"seeds": 1, "stop": {"rounds": 6}}
    unbroken, write, rng = simulate(scenario), folder.write_atomically, np.random.default_rng(0)

    def unreliable(path, data):
        if rng.random() < 0.15:
            raise fault
        write(path, data)

    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)
    monkeypatch.setattr(folder, "write_atomically", unreliable)
    for failures in range(500):  # noqa: B007
        try:
            simulate(scenario, out=tmp_path / "broken")
            break
        except type(fault):
            continue
    assert failures > 5
    assert_same_results(unbroken.folder, tmp_path / "broken")


KILLED = f"""
import multiprocessing, os, random, signal, sys, time
from pathlib import Path
import fedsim_des.engine.engine
from fedsim_des import run
{SHORT_SLICES}
random.seed(0)
for kill in range(20):
    parts = set(Path().glob("out/jobs/*.parquet"))
    if (child := os.fork()) == 0:
        run("study.yaml", "out", workers=1, report=False)
        os._exit(0)
    while set(Path().glob("out/jobs/*.parquet")) <= parts and not Path("out/runs").exists():
        time.sleep(0.002)
    time.sleep(random.uniform(0, 0.03))
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
"""


def test_twenty_sigkills_at_random_moments(simulate, tmp_path):
    YAML().dump(ROUGH | {"seeds": 2, "stop": {"rounds": 600}}, tmp_path / "study.yaml")
    subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, check=True, timeout=200)
    assert any((tmp_path / "out").glob("checkpoints/*.safetensors"))
    resumed = simulate(tmp_path / "study.yaml", out=tmp_path / "out")
    assert_same_results(simulate(tmp_path / "study.yaml").folder, resumed.folder)


DYING = """
import multiprocessing, os, pathlib, time
import fedsim_des as fd

class Dying(fd.Sampler):
    needs = ()
    marker: str

    def select(self, memory, fed, count):
        marker = pathlib.Path(self.marker)
        while not marker.exists():
            if multiprocessing.parent_process():
                marker.touch()
                os._exit(9)
            time.sleep(0.05)
        return fed.available()[:count]
"""


def test_a_dead_worker_is_replaced(simulate, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    sampler = {"kind": f"{tmp_path}/dying.py:Dying", "marker": str(tmp_path / "died")}
    scenario = ROUGH | {"methods": {"m": {"sampler": sampler, "cohort": 2}}}
    assert_same_results(simulate(scenario, workers=2).folder, simulate(scenario).folder)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_an_interrupted_command(tmp_path, sent, status):
    YAML().dump(ROUGH | {"stop": {"rounds": 10**7}}, tmp_path / "study.yaml")
    command = [sys.executable, "-m", "fedsim_des", "run", "study.yaml", "--timing-only", "--workers", "2"]
    process = psutil.Popen(command, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while len(list(tmp_path.glob("runs/study/checkpoints/*.safetensors"))) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    children = process.children(recursive=True)
    os.kill(process.pid, sent)
    assert process.wait(60) == status
    _, alive = psutil.wait_procs(children, timeout=3)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_added_seeds_and_methods_run_only_what_is_new(simulate):
    first = simulate(ROUGH)
    stamps = {path: path.stat().st_mtime_ns for path in first.folder.rglob("*.parquet")}
    more = ROUGH | {"seeds": 5, "methods": {"new": {"cohort": 2}} | ROUGH["methods"]}
    grown, fresh = simulate(more, out=first.folder), simulate(more)
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    for table in ("runs", "jobs", "clients"):
        pd.testing.assert_frame_equal(getattr(grown, table), getattr(fresh, table))


@pytest.mark.parametrize(
    ("key", "first", "added", "method"),
    [
        ("defaults.lr", [1, 2], 0.5, {}),
        ("defaults.batch_size", [4, 8], "full", {"tune": {"lr": [0.1, 1]}}),
        ("server.detect_after", [1, 0.5], "2s", {"sampler": "statistical"}),
    ],
)
def test_an_added_sweep_value_may_be_of_another_type(simulate, monkeypatch, key, first, added, method):
    scenario = ROUGH | {
        "seeds": 1,
        "methods": {"m": {"cohort": 4} | method},
        "tune": {"seeds": 1},
        "stop": {"rounds": 2},
    }
    path = simulate(scenario | {"sweep": {key: first}}).folder
    scenario |= {"sweep": {key: [*first, added]}}
    fresh = simulate(scenario)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda path, **_: path.name[0] == "." or sys.exit())
        with pytest.raises(SystemExit):
            simulate(scenario, out=path)
    commit, computed = folder.FolderWriter.commit, set()

    def watched(self, state, done):
        computed.add(self.plan.cases[state.group.case].setup.values[key])
        commit(self, state, done)

    monkeypatch.setattr(folder.FolderWriter, "commit", watched)
    assert_same_results(simulate(scenario, out=path).folder, fresh.folder, fresh.tables)
    assert computed == {added}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"set": {"defaults.local_steps": 4}}, "methods.sync.local_steps was 3 and is now 4"),
        ({"set": {"fleet.dropout.probability": 0.2}}, "dropout.probability was 0.1"),
        ({"set": {"seeds": 2}}, "also holds seeds [2]"),
        ({"set": {"methods.sync": None}}, "also holds the method 'sync'"),
        ({"timing_only": True}, "timing_only"),
    ],
)
def test_a_changed_scenario_is_refused_and_nothing_is_lost(simulate, change, words):
    path = simulate(ROUGH | {"stop": {"rounds": 1}}).folder
    before = {file: file.read_bytes() for file in path.rglob("*.*")}
    with pytest.raises(fd.InputError, match="start afresh") as refusal:
        simulate(ROUGH | {"stop": {"rounds": 1}}, out=path, **change)
    assert words in str(refusal.value)
    assert {file: file.read_bytes() for file in path.rglob("*.*")} == before


OWN = (
    "import fedsim_des as fd\nclass Mine(fd.Sampler):\n    def select(self, memory, fed, count):\n        return [0]\n"
)


@pytest.mark.parametrize("edited", ["rows.txt", "link.txt", "mine.py"])
def test_an_edited_file_is_refused(simulate, tmp_path, monkeypatch, edited):
    monkeypatch.chdir(tmp_path)
    for name, text in {"rows.txt": "0 1:1\n1 2:1\n", "link.txt": "0 1\n5 2\n9 1\n", "mine.py": OWN}.items():
        Path(name).write_text(text)
    scenario = {
        "clients": 2,
        "problem": {"data": {"kind": "libsvm", "path": "rows.txt"}},
        "fleet": {"upload": {"kind": "trace", "format": "two_column", "path": "link*.txt"}},
        "methods": {"m": {"sampler": "mine.py:Mine", "cohort": 1}},
        "stop": {"rounds": 1},
    }
    simulate(scenario, out="out")
    simulate(scenario, out="out")
    Path(edited).write_text(Path(edited).read_text().replace("[0]", "[1]").replace("2", "3"))
    with pytest.raises(fd.InputError, match=f"{edited}.* has changed"):
        simulate(scenario, out="out")


def test_changed_arrays_in_a_closure_are_refused(simulate):
    def scenario(scale):
        x = np.eye(4) * scale
        return {"problem": {"data": lambda: [(x, np.arange(4))]}, "methods": {"m": {}}, "stop": {"rounds": 1}}

    path = simulate(scenario(1)).folder
    simulate(scenario(1), out=path)
    with pytest.raises(fd.InputError, match="has changed"):
        simulate(scenario(2), out=path)


def test_another_version_is_refused(simulate, monkeypatch):
    path, versions = simulate(ROUGH, timing_only=True).folder, manifest.versions()
    monkeypatch.setattr(manifest, "versions", lambda: versions | {"fedsim-des": "99"})
    with pytest.raises(fd.InputError, match=r'fedsim-des was .* and is now "99"'):
        simulate(ROUGH, out=path, timing_only=True)


def test_one_writer_at_a_time_and_no_foreign_file_is_overwritten(simulate, tmp_path):
    with folder.locked(tmp_path / "out"), pytest.raises(fd.InputError, match="another process"):
        simulate(ROUGH, out=tmp_path / "out")
    (tmp_path / "scenario.yaml").write_text("mine")
    with pytest.raises(fd.InputError, match="not a result folder"):
        simulate(ROUGH, out=tmp_path)


def test_without_out_another_study_gets_the_next_folder(simulate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [simulate(ROUGH | {"name": "../x", "clients": n}, out=None, timing_only=True).folder for n in (8, 9, 8)]
    assert names == [tmp_path / "runs" / name for name in ("x", "x-2", "x")]


def test_a_checkpoint_keeps_types_and_shared_objects():
    shared, rng = np.arange(3, dtype=np.float32), np.random.default_rng(3)
    tree = [fd.State(shared), shared, {1: (2.5, float("inf"))}, deque([1], 4), defaultdict(list), np.float32(1), rng]
    state, array, *rest, generator = checkpoint.loads(checkpoint.dumps(tree))
    assert state.x is array
    assert repr([array, *rest]) == repr(tree[1:-1])
    assert generator.random() == rng.random()


class Opaque(fd.Sampler):
    def init(self, fed):
        return iter(range(99))

    def select(self, memory, fed, count):
        return [next(memory) % 12]


@pytest.mark.usefixtures("one_round_shifts")
def test_a_state_that_cannot_be_saved_still_runs_and_says_so(simulate):
    results = simulate(ROUGH | {"seeds": 1, "methods": {"m": {"sampler": Opaque, "cohort": 1}}})
    assert results.jobs["client"].tolist() == list(range(12))
    assert "start again" in results.manifest["notes"][0]


def test_runs_whose_files_were_deleted_are_made_again(simulate):
    whole, damaged = simulate(ROUGH).folder, simulate(ROUGH).folder
    next(damaged.glob("metrics/*")).unlink()
    assert_same_results(whole, simulate(ROUGH, out=damaged).folder)
