"""Files that travel to workers inside the scenario."""

import shutil

import cloudpickle
import numpy as np

from fedsim_des.core.files import preload
from fedsim_des.core.options import plain
from fedsim_des.federation.budget import Tariff
from fedsim_des.scenario.schema import Scenario
from fedsim_des.world.fleet import Fleet
from fedsim_des.world.world import World
from tests.world.worlds import MB, durations, run_all


def own_data(path):
    return np.load(path)["x"], np.load(path)["y"]


def scenario_in(folder, point=0, data="npz"):
    if not folder.exists():
        folder.mkdir()
        rng = np.random.default_rng(0)
        np.savetxt(folder / "rates", np.column_stack([np.arange(5000), rng.uniform(1, 9, 5000)]))
        np.savez(folder / "data.npz", x=rng.normal(size=(1000, 20)), y=np.arange(1000) % 3)
        (folder / "jobs").write_text("duration\n1\n2\n3\n")
        (folder / "stays").write_text('{"a": [[0, 1e6]]}')
    rates = {"kind": "trace", "format": "fcc", "path": folder / "rates", "offset": point}
    jobs = {"kind": "job_times", "path": folder / "jobs"}
    fleet = {
        "upload": rates,
        "download": {"kind": "steps", "base": jobs},
        "compute": jobs,
        "availability": {"kind": "trace", "path": folder / "stays"},
    }
    problem = {"data": {"kind": data, "path": folder / "data.npz", "samples": 100 + point}}
    return Scenario(fleet=fleet, problem=problem, costs={"random": rates | {"unit": "factor"}}, methods={"a": {}})


def outcome(scenario):
    world = World(Fleet(scenario.fleet, 4, 0), scenario.server, 0, MB)
    price = Tariff(scenario.costs, 0).price("random", 0)
    return durations(run_all(world)).tolist(), price, scenario.problem.instance(4, 0).train.x.sum(), plain(scenario)


def test_a_preloaded_scenario_needs_no_file(tmp_path):
    scenario = scenario_in(tmp_path / "files")
    expected, sent = outcome(scenario), cloudpickle.dumps(preload(scenario))
    shutil.rmtree(tmp_path / "files")
    assert outcome(cloudpickle.loads(sent)) == expected


def test_a_file_that_many_points_use_travels_once(tmp_path):
    for data in ("npz", own_data):
        points = [preload(scenario_in(tmp_path / "files", point, data)) for point in range(20)]
        assert len(cloudpickle.dumps(points)) < 1.2 * len(cloudpickle.dumps(points[0]))
