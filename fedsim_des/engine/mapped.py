"""Autograd for many lanes at once, through `vmap`. It pays for small modules, whose time goes to calling torch."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from fedsim_des.engine.arrays import Array
from fedsim_des.engine.autograd import Looped, add, pull_back
from fedsim_des.engine.path import Batch, Path, Stack
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import trainable

_MOST_VALUES = 2**17
"""The numbers in one lane's step above which a loop is as quick on a CPU."""


class Mapped(Path):
    """Takes the blocks of training that it is quicker on, and leaves the rest to `looped`."""

    least_lanes = 8

    def __init__(self, looped: Looped) -> None:
        super().__init__(looped.objective, looped.arrays, looped.criterion)
        self.looped, self.size = looped, looped.size
        self.module = copy.deepcopy(looped.own.module)
        self.names = list(trainable(self.module))

    @classmethod
    def around(cls, looped: Looped, instance: Instance) -> Path:
        """This path if it gives the same meaning for the module, and otherwise the loop."""
        slow = (torch.nn.modules.conv._ConvNd, torch.nn.modules.batchnorm._BatchNorm)
        if looped.random or looped.own.names or any(isinstance(part, slow) for part in looped.own.module.modules()):
            return looped
        if looped.criterion.whole:
            return looped
        mapped = cls(looped)
        x, y = (part.to(looped.arrays.device).expand(2, *part.shape) for part in looped.objective.probe(instance))
        parts = [torch.stack([parameter.detach()] * 2) for parameter in looped.own.parameters]
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would itself loop.
                whole = mapped._losses(parts, x, y)
                part = mapped._losses(parts, x[:, :5], y[:, :5])
        except Exception:
            return looped
        # Lanes are padded to one width, so a sample's loss must not depend on the others in its batch.
        return mapped if torch.allclose(whole[:, :5], part, rtol=1e-4, atol=1e-6) else looped

    def lanes(self, width: int) -> int:
        values = self.size + width * self.looped.values
        if not self.arrays.on_host:
            return max(1, 2**27 // values)
        return 2**21 // values if values <= _MOST_VALUES else 1

    def heavy(self, width: int) -> bool:
        return self.lanes(width) == 1 and self.looped.heavy(width)

    def alone(self) -> Path:
        return self.looped

    def bind(self, flat: Array) -> Stack:
        parts = self.arrays.tensor(flat).split([shape.numel() for shape in self.looped.shapes], 1)
        return Stack(flat, [part.view(-1, *shape) for part, shape in zip(parts, self.looped.shapes, strict=True)])

    def _losses(self, parts: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
        def lane(own: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
            x = x.flatten(1) if self.objective.model.flat_input else x
            return self.criterion(functional_call(self.module, dict(zip(self.names, own, strict=True)), x.clone()), y)

        return vmap(lane)(parts, x.expand(len(y), *x.shape[1:]), y)

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Any = None, losses: bool = False, train: bool = True
    ) -> Any:
        parts, tensor = [part.detach().requires_grad_() for part in at.parts], self.arrays.tensor
        found = self._losses(parts, tensor(batch.x), tensor(batch.targets))
        add(into, pull_back(found, tensor(batch.weights), parts), keep)
        return self.arrays.from_tensor(found.detach()) if losses else None
