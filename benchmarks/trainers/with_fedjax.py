"""FedJAX's `federated_averaging`, and the same round in bare JAX with each job compiled whole.

It uses the jit back end: on one core, pmap is several times slower.
"""

import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import fedjax
import jax
import numpy as np
import optax
from jax import lax

from benchmarks import workloads
from benchmarks.workloads import BATCH, CLIENTS, LR, STEPS, WORKLOADS

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # On one core, a second thread only costs.


def _loss(layers: list, batch: dict, rng: Any = None) -> Any:
    x = batch["x"]
    for index, (weight, bias) in enumerate(layers):
        if weight.ndim == 4:
            padding = "VALID" if index else "SAME"
            x = lax.conv_general_dilated(x, weight, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")) + bias
            rows, height, width, channels = x.shape
            x = x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))
        else:
            x = (x.transpose(0, 3, 1, 2).reshape(len(x), -1) if x.ndim == 4 else x) @ weight + bias
        x = jax.nn.relu(x) if index < len(layers) - 1 else x
    return optax.softmax_cross_entropy_with_integer_labels(x, batch["y"]).mean()


@cache
def _prepared(name: str) -> tuple[list[dict], list]:
    x, y, start = workloads.read(name)
    x = np.ascontiguousarray(np.moveaxis(x, 2, -1)) if x.ndim == 5 else x
    weights = [weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T for weight in start[::2]]
    clients = [{"x": inputs, "y": labels.astype(np.int32)} for inputs, labels in zip(x, y, strict=True)]
    return clients, jax.device_put(list(zip(weights, start[1::2], strict=True)))


@cache
def _library(name: str) -> Callable:
    batches = fedjax.ShuffleRepeatBatchHParams(batch_size=BATCH, num_epochs=None, num_steps=STEPS)
    optimizers = fedjax.optimizers.sgd(LR), fedjax.optimizers.sgd(1.0)
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(jax.jit(jax.grad(_loss)), *optimizers, batches)
    datasets, key = [fedjax.ClientDataset(client) for client in _prepared(name)[0]], jax.random.PRNGKey(0)

    def play(layers: list, cohort: np.ndarray, rng: np.random.Generator) -> list:
        return algorithm.apply(algorithm.init(layers), [(client, datasets[client], key) for client in cohort])[0].params

    return play


@cache
def _by_hand(name: str) -> Callable:
    clients = jax.device_put(_prepared(name)[0])

    @jax.jit
    def job(layers: list, client: dict, rows: Any) -> list:
        def step(layers: list, rows: Any) -> tuple[list, None]:
            gradient = jax.grad(_loss)(layers, {key: values[rows] for key, values in client.items()})
            return jax.tree.map(lambda value, slope: value - LR * slope, layers, gradient), None

        return lax.scan(step, layers, rows)[0]

    mean = jax.jit(lambda models: jax.tree.map(lambda *values: sum(values) / len(values), *models))

    def play(layers: list, cohort: np.ndarray, rng: np.random.Generator) -> list:
        rows = rng.integers(WORKLOADS[name].rows, size=(len(cohort), STEPS, BATCH), dtype=np.int32)
        return mean([job(layers, clients[client], own) for client, own in zip(cohort, rows, strict=True)])

    return play


def train(name: str, rounds: int, score: bool = False, by_hand: bool = False) -> dict:
    play, (clients, layers) = (_by_hand if by_hand else _library)(name), _prepared(name)
    cohort, rng = WORKLOADS[name].cohort, np.random.default_rng(0)
    began = time.perf_counter()
    for _ in range(rounds):
        layers = play(layers, rng.choice(CLIENTS, cohort, replace=False), rng)
    jax.block_until_ready(layers)
    found: dict = {"seconds": time.perf_counter() - began, "units": rounds * cohort * STEPS}
    found["version"] = f"FedJAX {version('fedjax')} on JAX {jax.__version__}"
    if score:
        found["loss"] = float(np.mean([jax.jit(_loss)(layers, client) for client in clients]))
    return found
