"""The two papers' whole comparisons, through the command line and with their reports."""

from benchmarks import targets
from benchmarks.harness import Bench, figure
from benchmarks.targets import Rows, below, command

ICGM = {
    "algorithm": "icgm",
    "local_steps": {"kind": "geometric", "mean": 20},
    "prox": 10,
    "smoothness": 100,
    "beta": 0.3,
}
QUADRATIC = {
    "clients": 100,
    "problem": {"data": {"kind": "quadratic", "flat": 0}, "penalty": "log_sum", "dtype": "float64"},
    "costs": {"capacity": 10},
    "defaults": {"cohort": 10, "batch_size": "full", "local_steps": 20},
    "methods": {
        "gd": {"algorithm": "gd", "lr": 0.01},
        "fedavg": {"algorithm": "fedavg", "lr": 2e-4},
        "scaffold": {"algorithm": "scaffold", "lr": 4e-4},
        "scaffnew": {"algorithm": "scaffnew", "lr": 0.01, "probability": 0.1},
        "feddyn": {"algorithm": "feddyn", "lr": 1e-3, "prox": 250},
        "saber": {"algorithm": "saber", "lr": 3e-3, "prox": 30},
        "rg-svrg": ICGM | {"estimator": "rg_svrg"},
        "rg-saga": ICGM | {"estimator": "rg_saga"},
    },
    "target": {"grad_norm": 10},
    "evaluate": {"metrics": ["objective", "grad_norm"]},
}
"""The problem of the scenario `cost-quadratic`, with fixed settings in place of its tuning."""


def simulation_1(bench: Bench) -> Rows:
    smaller = bench.size([], ["--set", "seeds=2", "--set", "stop.time=30s"])
    found = command(bench, "adaptive-simulation-1", *smaller, cores=2)
    label = "simulation 1, five schemes by 50 seeds, on two cores"
    yield below(label, found["seconds"], 300, " s", f"peak {figure(found['megabytes'])} MB")


def quadratic(bench: Bench) -> Rows:
    seeds, cost = bench.size((10, 1000), (2, 50))
    found = command(bench, QUADRATIC | {"seeds": seeds, "stop": {"cost": cost}}, cores=2)
    label = f"the quadratic comparison, 8 methods by {seeds} seeds to cost {cost:,}, on two cores"
    yield below(label, found["seconds"], 120, " s", f"peak {figure(found['megabytes'])} MB")


def run(bench: Bench) -> None:
    targets.run(bench, {"simulation-1": simulation_1, "quadratic": quadratic})
