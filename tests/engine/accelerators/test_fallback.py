"""A run goes on without an accelerator that cannot load, and the folder says what computed it."""

import sys

import pandas as pd
import pytest

import fedsim_des as fd
from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend
from fedsim_des.engine.accelerators import ACCELERATORS
from fedsim_des.engine.accelerators.compiled.descents import kernel
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective

STUDY = {
    "clients": 4,
    "problem": {"data": {"kind": "synthetic", "samples": 200}},
    "methods": {"fedavg": {"cohort": 2}},
    "stop": {"rounds": 3},
}


def run(out, **options):
    return fd.run(STUDY, out, workers=1, report=False, **options)


def test_an_accelerator_that_cannot_be_imported_is_left_out(kit, monkeypatch):
    monkeypatch.setitem(ACCELERATORS, "fused", "gone:Fused")
    objective, instance = Objective(dtype="float64"), kit.make_instance()
    engine = Engine(objective, instance)
    task = Task(instance, 0, 0, 0, Descend(engine.initial(0)[0], 3, 0.1, 4))
    kit.assert_same(engine.run([task])[0], kit.plain_result(objective, task))
    (note,) = engine.notes
    assert "'fused' could not load (ModuleNotFoundError" in note


def test_a_study_runs_without_numba_and_says_so(tmp_path, monkeypatch):
    usual = run(tmp_path / "usual")
    kernel.cache_clear()
    monkeypatch.delitem(sys.modules, "fedsim_des.engine.accelerators.compiled.kernel")
    monkeypatch.setitem(sys.modules, "numba", None)
    slower = run(tmp_path / "slower")
    assert [each.manifest["computed_by"] for each in (usual, slower)] == [
        {"fedavg": ["compiled", "fused"]},
        {"fedavg": ["fused"]},
    ]
    assert any("'compiled' could not load" in note and "numba" in note for note in slower.manifest["notes"])
    pd.testing.assert_frame_equal(slower.metrics, usual.metrics, rtol=1e-4)


def test_the_reference_gives_the_same_study_in_a_folder_of_its_own(tmp_path):
    usual, plain = run(tmp_path / "usual"), run(tmp_path / "plain", engine="reference")
    assert (plain.manifest["engine"], plain.manifest["computed_by"]) == ("reference", {"fedavg": ["reference"]})
    pd.testing.assert_frame_equal(plain.metrics, usual.metrics, rtol=1e-4)
    assert run(tmp_path / "plain", engine="reference").manifest["computed_by"] == {"fedavg": ["reference"]}
    with pytest.raises(InputError, match='engine was "reference" and is now "auto"'):
        run(tmp_path / "plain")
    with pytest.raises(InputError, match="Did you mean 'reference'"):
        run(tmp_path / "other", engine="referense")
