"""Whole studies on a torch device. `cpu:0` takes a GPU's code path on CPU tensors."""

import pandas as pd
import pytest
import torch

from fedsim_des.core.errors import InputError
from fedsim_des.engine.arrays import Tensors
from fedsim_des.study.executing.run import Run
from fedsim_des.study.storing import checkpoint
from tests.study.support import ROUGH, assert_same_results

ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
COHORT, GIVEN = {"cohort": 3}, {"cohort": 3, "smoothness": 5, "prox": 20}
METHODS = {
    "fedavg": COHORT | {"prox": 0.1, "local_steps": 9},
    "yogi": COHORT | {"server_optimizer": "yogi", "sampler": "oort"},
    "adaptive": COHORT | {"sampler": "adaptive"},
    "fedasync": {"algorithm": "fedasync", "concurrency": 3},
    "fedbuff": {"algorithm": "fedbuff", "concurrency": 4, "buffer": 2},
    "gd": {"algorithm": "gd"},
    **{kind: COHORT | {"algorithm": kind} for kind in ("scaffold", "feddyn")},
    "scaffnew": {"algorithm": "scaffnew"},
    **{kind: GIVEN | {"algorithm": "icgm", "estimator": kind} for kind in ("rg_saga", "rg_svrg", "sarah")},
    "saber": COHORT | {"algorithm": "saber"},
    "top_k": COHORT | {"compression": "top_k"},
    "quantize": COHORT | {"compression": "quantize"},
    "estimated constants": COHORT | {"algorithm": "icgm"},
    "time_aware": {"algorithm": "time_aware", "cohort": 3},
}


def study(methods):
    problem = {"data": {"kind": "synthetic", "samples": 400}, "dtype": "float64"}
    fleet = {"compute": {"kind": "exponential", "mean": 1}}
    return {"clients": 8, "seeds": 2, "problem": problem, "fleet": fleet, "methods": methods, "stop": {"rounds": 6}}


@ON_EACH_DEVICE
def test_every_algorithm_gives_the_result_that_it_does_with_numpy(simulate, device):
    scenario = study(METHODS) | {"evaluate": {"metrics": ["objective", "grad_norm", "smoothness"]}}
    on_device = simulate(scenario, device=device)
    assert {len(group["seeds"]) for group in on_device.manifest["groups"]} == {2}
    pd.testing.assert_frame_equal(on_device.metrics, simulate(scenario).metrics, rtol=1e-7)


def test_a_device_that_computes_wrongly_stops_the_study(simulate, monkeypatch):
    monkeypatch.setattr(
        Tensors, "take", lambda self, data, rows, out=None, take=Tensors.take: take(self, data, 0 * rows, out)
    )
    with pytest.raises(InputError, match="the device 'cpu:0' does not compute what the CPU does: client"):
        simulate(study({"fedavg": COHORT}), device="cpu:0")


@ON_EACH_DEVICE
def test_a_run_that_is_saved_after_every_round_ends_the_same(simulate, monkeypatch, device):
    unbroken, snapshot = simulate(ROUGH, device=device), Run.snapshot
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)
    monkeypatch.setattr(Run, "snapshot", lambda run: checkpoint.loads(checkpoint.dumps(snapshot(run))))
    assert_same_results(unbroken.folder, simulate(ROUGH, device=device).folder)
