"""A model's operations, counted while it runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedsim_des.core.operations import Counts, Operations, Pass
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import seeded
from fedsim_des.problems.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor, nn

Batch = tuple["Tensor", "Tensor"]
MeanLoss = Callable[["nn.Module", Batch], "Tensor"]


def count_operations(problem: Objective, instance: Instance) -> Operations:
    """The operations of the problem's model and loss. They do not depend on the seed."""
    with seeded(0):
        module, loss, probe = trial(problem, instance)
        return count_module(module, loss, probe)


def trial(problem: Objective, instance: Instance) -> "tuple[nn.Module, MeanLoss, Batch]":
    """The problem in plain PyTorch: a fresh module, its mean loss on a batch, and a batch."""
    import torch

    probe = problem.probe(instance)
    if instance.task == "quadratic":
        x = probe[0].reshape(-1, *instance.input_shape)
        vector = torch.nn.ParameterList([torch.zeros_like(x[0, 0])])
        return vector, _quadratic_loss, (x, probe[1])
    losses = problem.criterion(instance)
    return problem.module(instance), lambda module, batch: losses(module(batch[0]), batch[1]).mean(), probe


def _quadratic_loss(module: "nn.Module", batch: Batch) -> "Tensor":
    (vector,), rows = module.parameters(), batch[0]
    return (rows[:, 0] * (vector - rows[:, 1]).square()).sum() / (2 * len(rows))


def train_step(module: "nn.Module", loss: MeanLoss, batch: Batch, lr: float = 0.0) -> None:
    """One step of SGD. At the default rate it does all the work and leaves the parameters as they are."""
    import torch

    module.zero_grad()
    loss(module, batch).backward()
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-lr)


def count_module(module: "nn.Module", loss: MeanLoss, batch: Batch) -> Operations:
    """Two sizes of batch tell what grows with the batch from what does not. `batch` holds at least a sample."""
    import torch

    from fedsim_des.problems.counter import counted

    def count(step: Callable[[Batch], object]) -> Pass:
        # Copies of one sample, so that a model whose work depends on its input does the same for each.
        batches = [(batch[0][[0] * size], batch[1][[0] * size]) for size in (2, 4)]
        two, four = (counted(step, each) for each in batches)
        per_sample = Counts(*(max(0, b - a) / 2 for a, b in zip(two, four, strict=True)))
        return Pass(Counts(*(max(0, a - 2 * b) for a, b in zip(two, per_sample, strict=True))), per_sample)

    with torch.enable_grad():
        module.train()
        training = count(lambda each: train_step(module, loss, each))
    with torch.no_grad():
        module.eval()
        return Operations(training, count(lambda each: loss(module, each)))
