"""What scores and models for each client take: `python -m benchmarks.each_client [time | memory]`."""

import resource
import sys
import tempfile
import time
from multiprocessing import get_context

import numpy as np

import fedsim_des as fd
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import BY_CLIENT
from fedsim_des.scenario.loading import load
from fedsim_des.study.planning.study import Study

USUAL = ("train_loss", "test_loss", "test_accuracy")
MLP = {"kind": "mlp", "hidden": [200]}


def scenario(clients: int, rows: int, model: object, **method: object) -> dict:
    problem = {"data": {"kind": "synthetic", "samples": rows}, "partition": "iid", "model": model}
    return {"clients": clients, "problem": problem, "methods": {"fedavg": method}, "stop": {"rounds": 20}}


def evaluation() -> None:
    """The least CPU time of 15 evaluations, with and without a score for each client, in turns."""
    for clients, rows in ((100, 50_000), (100_000, 500_000)):
        for name, model in (("logistic", "logistic"), ("mlp", MLP)):
            setup = Study.of(load(scenario(clients, rows, model, cohort=10))).searches[0].setup
            instance = setup.instance(0)
            engine = Engine(setup.scenario.problem, instance)
            point = instance, np.random.default_rng(0).normal(0, 0.1, engine.size).astype(np.float32), None
            for pooled in (USUAL, (*USUAL, "test_auroc")):
                seconds = np.empty((15, 2))
                for turn, side in np.ndindex(seconds.shape):
                    began = time.process_time()
                    engine.evaluate([point], [*pooled, *(metric + BY_CLIENT for metric in pooled * side)])
                    seconds[turn, side] = time.process_time() - began
                without, each = seconds.min(0)
                case = f"{clients:,} clients, {rows:,} rows, {name}{', with AUROC' * (pooled != USUAL)}"
                print(f"{case}: {1e3 * without:.1f} ms, and {each / without - 1:+.0%} for each client's scores")


def peak(study: dict) -> tuple[int, int]:
    """The estimate, and the most that this process then holds."""
    with tempfile.TemporaryDirectory() as folder:
        fd.run(study | {"evaluate": {"every": 100}}, out=folder, workers=1, progress=False)
    return Study.of(load(study)).worker_bytes, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(clients: int = 5_000, cohort: int = 100) -> None:
    """What `personal` adds to the estimate and to the peak, each run in a fresh process."""
    model = {"kind": "mlp", "hidden": [500]}
    studies = [scenario(clients, 20_000, model, cohort=cohort, personal=personal) for personal in ([], ["1"])]
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, personal = pool.map(peak, studies, chunksize=1)
    estimated, measured = np.subtract(personal, plain) / 2**20
    print(f"{clients:,} clients, 20 rounds of {cohort}: {estimated:.0f} MiB more estimated, {measured:.0f} measured")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("time", "memory"):
        {"time": evaluation, "memory": memory}[part]()
