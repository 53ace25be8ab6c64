"""A real Dask scheduler and two workers on 127.0.0.1."""

import json
import pickle
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import fedsim_des as fd
from fedsim_des.study.executing import cluster as module
from fedsim_des.study.executing.shipping import pack
from tests.study.support import ROUGH, assert_same_results

distributed = pytest.importorskip("distributed")

OWN_CODE = """
import fedsim_des as fd

def model(input_shape, outputs):
    from own_nets import small

    return small.make(input_shape[0], outputs)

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
        yield json.loads((tmp_path / "scheduler.json").read_text())["address"], processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_needs_no_shared_files_and_survives_a_lost_worker(simulate, cluster, tmp_path, monkeypatch, caplog):
    address, (scheduler, *workers) = cluster
    (own := tmp_path / "own").mkdir()
    (own / "code.py").write_text(OWN_CODE)
    (own / "own_nets").mkdir()
    (own / "own_nets" / "layers.py").write_text("from torch.nn import Linear")
    (own / "own_nets" / "small.py").write_text("from .layers import Linear as make")
    (own / "link.txt").write_text("0 0.03\n5 0.01\n9 0.05\n")
    rng = np.random.default_rng(0)
    np.savez(own / "data.npz", x=rng.normal(size=(300, 5)), y=rng.integers(3, size=300))
    scenario = ROUGH | {"problem": {"data": {"kind": "npz", "path": own / "data.npz"}, "model": f"{own}/code.py:model"}}
    changes = {
        "methods.sync.sampler": f"{own}/code.py:Last",
        "fleet.download": {"kind": "trace", "format": "two_column", "path": str(own / "link.txt")},
    }
    local = simulate(scenario, set=changes)
    monkeypatch.setattr("fedsim_des.study.dispatcher.FIRST_SLICE", 0)
    monkeypatch.setattr("fedsim_des.study.dispatcher.LONG_SLICE", 0)
    versions = module.versions()
    monkeypatch.setattr(module, "versions", lambda: versions | {"torch": versions["torch"].split("+")[0] + "+other"})
    monkeypatch.setattr(module, "pack", lambda plan: (pack(plan), shutil.rmtree(own, ignore_errors=True))[0])

    def lose_a_worker():
        while len(list(tmp_path.glob("remote/jobs/*"))) < 6:
            time.sleep(0.01)
        workers[0].kill()

    threading.Thread(target=lose_a_worker, daemon=True).start()
    remote = simulate(scenario, set=changes, out=tmp_path / "remote", cluster=address)
    assert workers[0].poll() is not None
    assert_same_results(local.folder, remote.folder)
    assert remote.rows(2).equals(local.rows(2))

    def lose_the_scheduler():
        while not any(tmp_path.glob("endless/jobs/*")):
            time.sleep(0.01)
        scheduler.kill()

    endless = {"scenario": ROUGH | {"stop": {"rounds": 10**7}}, "cluster": address, "timing_only": True}
    with monkeypatch.context() as patch:
        patch.setattr(module, "versions", lambda: versions | {"torch": "1.0"})
        with pytest.raises(fd.InputError, match="install the same versions"):
            simulate(**endless)
    threading.Thread(target=lose_the_scheduler, daemon=True).start()
    with pytest.raises(ConnectionError, match=f"lost the Dask scheduler at {address}"):
        simulate(**endless, out=tmp_path / "endless")
    assert "Traceback" not in caplog.text


SCRIPT = """
import pickle, sys
sys.path.append("library")
from fedsim_des.study.executing.shipping import pack
from named import double

def late():
    from tools import constants
    return double(constants.VALUE)

sys.stdout.buffer.write(pickle.dumps(pack(late)))
"""


def test_a_script_s_modules_travel_and_leave_no_trace(tmp_path):
    (tmp_path / "library" / "tools").mkdir(parents=True)
    (tmp_path / "named.py").write_text("def double(x):\n    return 2 * x")
    (tmp_path / "library" / "tools" / "__init__.py").write_text("")
    (tmp_path / "library" / "tools" / "constants.py").write_text("VALUE = 21")
    sent = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True, capture_output=True).stdout
    shutil.rmtree(tmp_path / "library")
    (tmp_path / "named.py").unlink()
    packed, modules = pickle.loads(sent)
    assert set(modules.sources) == {"named", "tools", "tools.constants"}
    with modules.importable():
        assert pickle.loads(packed)() == 42
    assert not sys.modules.keys() & modules.sources.keys()
