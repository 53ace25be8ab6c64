"""Whole studies on a torch device. `cpu:0` takes a GPU's code path on CPU tensors."""

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim_des as fd
from fedsim_des.engine.arrays import Tensors
from fedsim_des.engine.resident import Resident
from fedsim_des.study.executing.run import Run
from fedsim_des.study.storing import checkpoint
from tests.study.support import ROUGH, assert_same_results

ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
COHORT, GIVEN = {"cohort": 3}, {"cohort": 3, "smoothness": 5, "prox": 20}
STAYING = {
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
}
LEAVING = {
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
    scenario = study(STAYING | LEAVING) | {"evaluate": {"metrics": ["objective", "grad_norm", "smoothness"]}}
    on_device = simulate(scenario, device=device)
    assert {len(group["seeds"]) for group in on_device.manifest["groups"]} == {2}
    pd.testing.assert_frame_equal(on_device.metrics, simulate(scenario).metrics, rtol=1e-7)


@ON_EACH_DEVICE
@pytest.mark.parametrize("name", STAYING)
def test_no_model_crosses_to_or_from_the_host_in_a_round(simulate, monkeypatch, device, name):
    crossings, rounds = [], []

    def spy(owner, method, crosses):
        def watched(*arguments, **options):
            crossings.extend([method] * crosses(*arguments))
            return original(*arguments, **options)

        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, watched)

    async def counted(run, step=Run._step):
        before = len(crossings)
        await step(run)
        rounds.append(crossings[before:])

    spy(Resident, "__array__", lambda *_: True)
    spy(Resident, "_beside", lambda _, vector: type(vector) is not Resident)
    spy(Tensors, "stack", lambda _, vectors: any(type(vector) is not Resident for vector in vectors))
    monkeypatch.setattr(Run, "_step", counted)
    simulate(study({name: STAYING[name]}), device=device)
    assert len(rounds) >= 10
    assert not any(rounds)


@ON_EACH_DEVICE
def test_a_run_that_is_saved_after_every_round_ends_the_same(simulate, monkeypatch, device):
    unbroken, snapshot = simulate(ROUGH, device=device), Run.snapshot
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)
    monkeypatch.setattr(Run, "snapshot", lambda run: checkpoint.loads(checkpoint.dumps(snapshot(run))))
    assert_same_results(unbroken.folder, simulate(ROUGH, device=device).folder)


class Strict(fd.Algorithm):
    async def step(self, state, fed):
        (reply,) = await fed.ask(fed.random(1), fd.Descend(state.x, 2, 0.01))
        assert type(state.x) is type(reply.x) is np.ndarray
        return fd.State(reply.x)


@ON_EACH_DEVICE
def test_an_algorithm_of_the_user_gets_numpy_arrays(simulate, device):
    assert simulate(study({"own": {"algorithm": Strict}}), device=device).runs["rounds"].tolist() == [6, 6]
