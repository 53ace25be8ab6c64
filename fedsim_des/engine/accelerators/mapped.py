"""Autograd for many lanes at once, through `vmap`. It pays for small modules, whose time goes to calling torch."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedsim_des.core.work import Loss
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context, UnsuitedError
from fedsim_des.engine.blockwise.blocks import Block
from fedsim_des.engine.blockwise.primitives import Batch, Stack
from fedsim_des.engine.blockwise.runner import Blockwise
from fedsim_des.engine.reference.autograd import write
from fedsim_des.engine.reference.modules import Trial, batch_norms
from fedsim_des.engine.task import Task
from fedsim_des.problems.models import trainable, travelling_buffers
from fedsim_des.problems.templates import copy_of

_MOST_VALUES = 2**17
"""The numbers in one lane's step above which a loop is as quick on a CPU."""
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Mapped(Blockwise):
    """Takes only the blocks of training that it is quicker on."""

    complete = False
    least_lanes = 8

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.trial = trial = context.once(Trial)
        slow = batch_norms(trial.module) or any(isinstance(part, _CONVOLUTIONS) for part in trial.module.modules())
        if slow or trial.random or travelling_buffers(trial.module) or self.criterion.whole:
            raise UnsuitedError
        self.size, self.module = trial.size, copy_of(trial.module).to(self.arrays.device).train()
        self.names = list(trainable(self.module))
        x, y = (part.to(self.arrays.device).expand(2, *part.shape) for part in (trial.x, trial.y))
        parts = [torch.stack([parameter.detach()] * 2) for parameter in trainable(self.module).values()]
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would itself loop.
                whole, part = self._losses(parts, x, y), self._losses(parts, x[:, :5], y[:, :5])
        except Exception as error:
            raise UnsuitedError from error
        # Lanes are padded to one width, so a sample's loss must not depend on the others in its batch.
        if not torch.allclose(whole[:, :5], part, rtol=1e-4, atol=1e-6):
            raise UnsuitedError

    def plan(self, tasks: Sequence[Task]) -> list[Block]:
        several = (block for block in super().plan(tasks) if len(block.members) > 1)
        return [block for block in several if type(tasks[block.members[0]].work) is not Loss]

    def lanes(self, width: int) -> int:
        values = self.size + width * self.trial.values
        if not self.arrays.on_host:
            return max(1, 2**27 // values)
        return 2**21 // values if values <= _MOST_VALUES else 1

    def bind(self, flat: Array) -> Stack:
        parts = self.arrays.tensor(flat).split([shape.numel() for shape in self.trial.shapes], 1)
        return Stack(flat, [part.view(-1, *shape) for part, shape in zip(parts, self.trial.shapes, strict=True)])

    def _losses(self, parts: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
        def lane(own: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
            x = x.flatten(1) if self.objective.model.flat_input else x
            return self.criterion(functional_call(self.module, dict(zip(self.names, own, strict=True)), x.clone()), y)

        return vmap(lane)(parts, x.expand(len(y), *x.shape[1:]), y)

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        parts, tensor = [part.detach().requires_grad_() for part in at.parts], self.arrays.tensor
        found = self._losses(parts, tensor(batch.x), tensor(batch.targets))
        write(torch.autograd.grad(found, parts, tensor(batch.weights), allow_unused=True), out)
        return self.arrays.from_tensor(found.detach()) if losses else None
