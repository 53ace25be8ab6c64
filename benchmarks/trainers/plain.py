"""Plain PyTorch loops, kept lean: batches gathered once for a client, and an update with no optimizer object."""

import json
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from benchmarks import networks, workloads
from benchmarks.workloads import BATCH, CLIENTS, LR, STEPS, WORKLOADS


@cache
def _tensors(name: str, device: str) -> list[Tensor]:
    x, y, start = workloads.read(name)
    return [torch.from_numpy(array).to(device) for array in (x, y, *start)]


def prepared(name: str, device: str = "cpu") -> tuple[Any, Tensor, Tensor]:
    """A new model, and the data. Convolutions take the channels-last layout, which is the faster."""
    torch.manual_seed(0)
    workload, (x, y, *start) = WORKLOADS[name], _tensors(name, device)
    model = getattr(networks, workload.network)(workload.shape, workload.classes).to(device)
    for parameter, value in zip(model.parameters(), start, strict=False):
        parameter.data.copy_(value)
    return model.to(memory_format=torch.channels_last), x, y


def draw(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of all of one job's minibatches."""
    rows = torch.randint(len(y), (STEPS * BATCH,), device=y.device)
    return x.index_select(0, rows), y.index_select(0, rows)


@torch.no_grad()
def mean_loss(model: nn.Module, x: Tensor, y: Tensor) -> float:
    model.eval()
    return sum(cross_entropy(model(inputs), labels).item() for inputs, labels in zip(x, y, strict=True)) / len(x)


def train(name: str, rounds: int, score: bool = False, device: str = "cpu") -> dict:
    model, x, y = prepared(name, device)
    cohort = WORKLOADS[name].cohort
    parameters: list[Tensor] = list(model.parameters())
    state = [value for value in model.state_dict().values() if value.is_floating_point()]
    began = time.perf_counter()
    for _ in range(rounds):
        server, total = [value.clone() for value in state], [torch.zeros_like(value) for value in state]
        for client in torch.randperm(CLIENTS)[:cohort].tolist():
            torch._foreach_copy_(state, server)
            for inputs, labels in zip(*(rows.split(BATCH) for rows in draw(x[client], y[client])), strict=True):
                gradients = torch.autograd.grad(cross_entropy(model(inputs), labels), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-LR)
            torch._foreach_add_(total, state, alpha=1 / cohort)
        torch._foreach_copy_(state, total)
    state[0].cpu()  # Waits for a GPU.
    seconds = time.perf_counter() - began
    found = {"seconds": seconds, "units": rounds * cohort * STEPS, "version": f"torch {torch.__version__}"}
    return found | ({"loss": mean_loss(model, x, y)} if score else {})


@cache
def _losses(scenario: str) -> tuple[list[Callable[[Tensor], Tensor]], int]:
    """Each client's objective in the quadratic or the binary logistic problem, and the length of its argument."""
    from fedsim_des.scenario.loading import load

    study = load(json.loads(scenario))[0].scenario
    assert study.problem
    assert study.problem.penalty
    instance, penalty = study.problem.instance(study.clients or 0, 0), study.problem.penalty

    def objective(rows: Any) -> Callable[[Tensor], Tensor]:
        x, y = torch.from_numpy(instance.train.x[rows]), torch.from_numpy(instance.train.y[rows]).float()
        if instance.task == "quadratic":
            a, b = x[:, 0] / (2 * len(x)), x[:, 1].contiguous()
            return lambda w: (a * (w - b).square()).sum() + penalty.terms(w, torch).sum()
        return lambda w: binary_cross_entropy_with_logits(x @ w, y) + penalty.terms(w, torch).sum()

    return [objective(instance.rows_of(client)) for client in range(len(instance.shares))], instance.input_shape[-1]


def exact(scenario: dict, rounds: int) -> dict:
    """The gradient calls of the scenario's one method, `gd` or `icgm`. Seeds follow each other, so one is enough."""
    losses, size = _losses(json.dumps(scenario))
    (method,) = scenario["methods"].values()

    def gradient(clients: Sequence[int], at: Tensor) -> Tensor:
        at = at.detach().requires_grad_()
        first, *others = (torch.autograd.grad(losses[client](at), at)[0] for client in clients)
        return sum(others, first) / len(clients) if others else first

    torch.manual_seed(0)
    everyone, x, steps = range(len(losses)), torch.zeros(size), 0
    g, began = gradient(everyone, x), time.perf_counter()
    for _ in range(rounds):
        if method["algorithm"] == "gd":
            x, steps = x - method["lr"] * gradient(everyone, x), steps + len(losses)
            continue
        y, prox, shift = x, method["prox"], g - gradient([0], x)
        for _ in range(int(torch.empty(1).geometric_(1 / method["local_steps"]["mean"]))):
            y, steps = y - (gradient([0], y) + shift + prox * (y - x)) / (prox + method["smoothness"]), steps + 1
        cohort = torch.randperm(len(losses))[: method["cohort"]].tolist()
        x, g = y, g + gradient(cohort, y) - gradient(cohort, x)
    return {"seconds": time.perf_counter() - began, "units": steps}
