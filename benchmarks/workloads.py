"""The FedAvg workloads that every trainer runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

CLIENTS, STEPS, BATCH, LR = 100, 50, 24, 0.05
TOKENS = 80
IMAGE = (1, 28, 28)


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    classes: int
    network: str
    """Its function in `networks`, the name of a built-in model, or both."""
    cohort: int = 10
    products: tuple[int, ...] = ()
    """Each layer's multiply-adds for one sample, going forward."""
    tokens: bool = False
    rows: int = 200
    """A client's."""

    @property
    def flops(self) -> int:
        """For a step: forward, the weights' gradients, and the inputs' gradients in all layers but the first."""
        return 2 * BATCH * (3 * sum(self.products) - self.products[0])


WORKLOADS = {
    "logistic-small": Workload((60,), 10, "logistic", products=(600,)),
    "logistic-wide": Workload((784,), 26, "logistic", cohort=4, products=(784 * 26,)),
    "mlp": Workload((784,), 10, "mlp", products=(784 * 200, 200 * 200, 200 * 10)),
    "lenet": Workload(IMAGE, 10, "lenet5", products=(6 * 25 * 28**2, 16 * 150 * 10**2, 400 * 120, 120 * 84, 84 * 10)),
    "mnist-sized": Workload(IMAGE, 10, "lenet5", rows=700),
    "cnn": Workload(IMAGE, 10, "cnn", cohort=4, rows=30),
    "batchnorm": Workload((1, 12, 12), 10, "batchnorm", cohort=4, rows=50),
    "dropout": Workload((60,), 10, "dropout", rows=50),
    "embedding": Workload((12,), 10, "embedding", tokens=True, rows=50),
    "lstm": Workload((12,), 10, "lstm", cohort=4, tokens=True, rows=50),
    "transformer": Workload((12,), 10, "transformer", cohort=4, tokens=True, rows=50),
}
WORKLOADS |= {
    # Too many rows for the dual form or for the caches, and shapes that fit no register.
    **{f"{name}-1000-rows": replace(WORKLOADS[name], rows=1000) for name in ("logistic-wide", "mlp")},
    "logistic-odd": Workload((131,), 3, "logistic", cohort=7, products=(131 * 3,), rows=333),
    "mlp-odd": Workload((37,), 45, "mlp", cohort=3, products=(37 * 200, 200 * 200, 200 * 45), rows=90),
}
FLEET = {
    "compute": {"kind": "lognormal", "median": "20ms/step", "sigma": 0.5, "per": "job"},
    "download": "20Mbit/s",
    "upload": {"kind": "lognormal", "median": "5Mbit/s", "sigma": 1},
}
ENDS_ONLY = {"every": 10**9}


def scenario(name: str, folder: Path, own_model: bool = False, **changes: Any) -> dict[str, Any]:
    """The workload as a study. Like the peers it is not scored on the way: only its first and last models are."""
    workload = WORKLOADS[name]
    model = f"benchmarks.networks:{workload.network}" if own_model else workload.network
    return {
        "clients": CLIENTS,
        "problem": {"data": {"kind": "npz", "path": folder / f"{name}.npz"}, "model": model},
        "fleet": FLEET,
        "defaults": {"local_steps": STEPS, "batch_size": BATCH, "lr": LR},
        "methods": {"fedavg": {"cohort": workload.cohort}},
        "evaluate": ENDS_ONLY,
    } | changes


def write(name: str) -> None:
    """Overlapping classes, so that the loss stays informative. Clients are equal in size and lie in order."""
    import numpy as np

    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    y = rng.integers(workload.classes, size=CLIENTS * workload.rows)
    if workload.tokens:
        x = (rng.integers(TOKENS // 2, size=(len(y), *workload.shape)) + 4 * y[:, None]) % TOKENS
    else:
        centres = rng.standard_normal((workload.classes, *workload.shape), np.float32)
        contrast = 0.5 if len(workload.shape) == 3 else 3 / centres[0].size ** 0.5
        x = contrast * centres[y] + rng.standard_normal((len(y), *workload.shape), np.float32)
    np.savez(f"{name}.npz", x=x, y=y, client=np.arange(len(y)) // workload.rows)


def write_start(name: str) -> None:
    """The weights that our seed 0 starts from, for the peers to start from too."""
    import numpy as np

    from fedsim_des.scenario.loading import load

    write(name)
    problem = load(scenario(name, Path.cwd()))[0].scenario.problem
    assert problem
    module = problem.module(problem.instance(CLIENTS, 0), 0)
    np.savez(f"{name}-start.npz", *(parameter.detach().numpy() for parameter in module.parameters()))


def read(name: str) -> tuple[Any, Any, list[Any]]:
    """The samples and the labels, each by client, and the first weights if they were written."""
    import numpy as np

    workload, data, start = WORKLOADS[name], np.load(f"{name}.npz"), Path(f"{name}-start.npz")
    weights = list(np.load(start).values()) if start.exists() else []
    return data["x"].reshape(CLIENTS, -1, *workload.shape), data["y"].reshape(CLIENTS, -1), weights
