"""What the engine needs to know of a module, and its buffers as one vector."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedsim_des.core.work import Buffers
from fedsim_des.engine.backend import Context
from fedsim_des.problems.models import seeded, trainable, travelling_buffers
from fedsim_des.problems.templates import copy_of, frozen


class Trial:
    """A fresh module on the CPU, and what one training pass of a copy shows."""

    def __init__(self, context: Context) -> None:
        objective, instance = context.objective, context.instance
        self.x, self.y = objective.probe(instance)
        self.module = _Bowl(self.x) if instance.task == "quadratic" else objective.module(instance)
        self.shapes = [parameter.shape for parameter in trainable(self.module).values()]
        self.size = sum(shape.numel() for shape in self.shapes)
        kept: list[int] = []
        base = {tensor.untyped_storage().data_ptr() for tensor in frozen(self.module).values()}

        def keep(tensor: Tensor) -> Tensor:
            kept.append(
                0 if base and not tensor.is_sparse and tensor.untyped_storage().data_ptr() in base else tensor.numel()
            )
            return tensor

        module = copy_of(self.module).train()
        with seeded(0), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            before = torch.get_rng_state()
            context.criterion(outputs := module(self.x.clone()), self.y)
            self.random = not torch.equal(before, torch.get_rng_state())
        self.outputs = outputs.detach() if isinstance(outputs, Tensor) else None
        self.values = max(1, (sum(kept) - self.size) // len(self.x))
        """The numbers that training keeps for each sample."""


class _Bowl(nn.Module):
    """The model of `quadratic` data. A row is a diagonal a and a centre b, and its loss is sum(a (w - b)^2) / 2."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(x.new_zeros(x[0].numel() // 2))

    def forward(self, x: Tensor) -> Tensor:
        diagonal, centre = x.reshape(len(x), 2, -1).unbind(1)
        return (diagonal * (self.weight - centre).square()).sum(1) / 2


def norms(module: nn.Module) -> list[Any]:
    """The layers that can keep running statistics."""
    return [layer for layer in module.modules() if hasattr(layer, "track_running_stats")]


def batch_norms(module: nn.Module) -> list[Any]:
    by_sample = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
    return [layer for layer in norms(module) if not isinstance(layer, by_sample)]


@contextmanager
def single_sample(module: nn.Module) -> Iterator[None]:
    """BatchNorm cannot train on one value a channel, so there it uses its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    layers = [layer for layer in batch_norms(module) if layer.training]
    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True


def flat_buffers(module: nn.Module, names: Sequence[str] | None = None) -> Buffers:
    names = list(travelling_buffers(module)) if names is None else names
    return torch.cat([module.get_buffer(name).flatten().double() for name in names]).cpu().numpy() if names else None


def set_buffers(module: nn.Module, names: Sequence[str], values: Any) -> None:
    buffers = [module.get_buffer(name) for name in names]
    for buffer, part in zip(buffers, torch.tensor(values).split([b.numel() for b in buffers]), strict=True):
        buffer.detach().copy_((part if buffer.is_floating_point() else part.round()).view(buffer.shape))
