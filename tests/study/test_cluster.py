"""A real Dask scheduler and two workers on 127.0.0.1."""

import json
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from fedsim_des.study.plan import Plan
from tests.study.support import ROUGH, assert_same_results

distributed = pytest.importorskip("distributed")

OWN_CODE = """
import torch
import fedsim_des as fd

def model(input_shape, outputs):
    return torch.nn.Linear(input_shape[0], outputs)

class Last(fd.Sampler):
    def select(self, memory, fed, count):
        return fed.available()[-count:]
"""


@pytest.fixture
def cluster(tmp_path):
    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", tmp_path / "scheduler.json"]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)

    processes = [start("scheduler", "--port", "0")]
    processes += [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
    try:
        with distributed.Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads((tmp_path / "scheduler.json").read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_needs_no_shared_files_and_survives_a_lost_worker(simulate, cluster, tmp_path, monkeypatch):
    address, workers = cluster
    (own := tmp_path / "own").mkdir()
    (own / "code.py").write_text(OWN_CODE)
    (own / "link.txt").write_text("0 0.03\n5 0.01\n9 0.05\n")
    rng = np.random.default_rng(0)
    np.savez(own / "data.npz", x=rng.normal(size=(300, 5)), y=rng.integers(3, size=300))
    scenario = ROUGH | {"problem": {"data": {"kind": "npz", "path": own / "data.npz"}, "model": f"{own}/code.py:model"}}
    changes = {
        "methods.sync.sampler": f"{own}/code.py:Last",
        "fleet.download": {"kind": "trace", "format": "two_column", "path": str(own / "link.txt")},
    }
    local = simulate(scenario, set=changes)
    monkeypatch.setattr("fedsim_des.study.foreman.FIRST_SHIFT", 0)
    monkeypatch.setattr("fedsim_des.study.foreman.LONG_SHIFT", 0)
    portable = Plan.portable
    monkeypatch.setattr(Plan, "portable", lambda plan: (portable(plan), shutil.rmtree(own))[0])

    def lose_a_worker():
        while len(list(tmp_path.glob("remote/jobs/*"))) < 6:
            time.sleep(0.01)
        workers[0].kill()

    threading.Thread(target=lose_a_worker, daemon=True).start()
    remote = simulate(scenario, set=changes, out=tmp_path / "remote", cluster=address)
    assert workers[0].poll() is not None
    assert_same_results(local.folder, remote.folder)
