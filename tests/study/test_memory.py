"""The estimate of a worker's memory, against what NumPy really allocates."""

import tracemalloc

import numpy as np
import pytest

from fedsim_des.scenario.loading import load
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.planning import memory, plan
from fedsim_des.study.planning.study import Study


@pytest.fixture
def scenario(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=rng.normal(size=(20_000, 150)), y=rng.integers(2, size=20_000))
    problem = {"data": {"kind": "npz", "path": tmp_path / "data.npz", "standardize": True}}
    methods = {"m": {"cohort": 2, "batch_size": 8, "local_steps": 1}}
    return {"clients": 50, "seeds": 6, "problem": problem, "methods": methods, "stop": {"rounds": 2}}


def test_the_estimate_is_near_what_is_held_in_every_shift(simulate, scenario, monkeypatch):
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)
    simulate(scenario | {"seeds": 1})  # Imports and compiling are not measured; reading is.
    scenario["problem"]["data"]["path"].touch()
    advance, held = Driver.advance, []
    monkeypatch.setattr(Driver, "advance", lambda own: (advance(own), held.append(tracemalloc.get_traced_memory()[0])))
    tracemalloc.start()
    try:
        simulate(scenario | {"stop": {"rounds": 1}})
    finally:
        tracemalloc.stop()
    points = load(scenario)
    estimates = [Study.of(points, device=device).worker_bytes - memory.PROCESS_BYTES for device in ("cpu", "cuda")]
    assert estimates[0] == pytest.approx(max(held), rel=0.15)
    assert estimates[1] - estimates[0] == pytest.approx(3 * 12e6, rel=0.15)  # Six seeds at once, not three.


def test_a_group_is_cut_to_its_room(scenario, monkeypatch):
    arm = Study.of(load(scenario)).searches[0].case(0)
    assert [arm.group_size(100, device) for device in ("cpu", "cuda")] == [10, 100]
    for name in ("GROUP_BYTES", "DEVICE_GROUP_BYTES"):
        monkeypatch.setattr(plan, name, 50_000_000)  # Each seed's inputs take 12 MB.
    assert [arm.group_size(100, device) for device in ("cpu", "cuda")] == [4, 4]


def test_a_robust_combiner_holds_a_copy_of_the_replies(scenario):
    def vectors(**method):
        case = Study.of(load(scenario | {"methods": {"m": method}})).searches[0].case(0)
        return case.state_bytes / case.setup.setting.layout.bytes

    for method in ({"cohort": 20}, {"algorithm": "fedbuff", "concurrency": 3, "buffer": 20}):
        assert vectors(**method, combine="median") - vectors(**method) == 20
