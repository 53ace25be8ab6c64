"""The backend that defines every gradient: autograd on the module itself, for one job at a time."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedsim_des.core.work import Buffers, Gradient
from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context
from fedsim_des.engine.blockwise.primitives import Batch, Stack, spans
from fedsim_des.engine.blockwise.runner import Blockwise
from fedsim_des.engine.draws import dropout_seed
from fedsim_des.engine.reference.modules import Trial, batch_norms, flat_buffers, norms, set_buffers, single_sample
from fedsim_des.engine.task import Task
from fedsim_des.problems.models import trainable, travelling_buffers
from fedsim_des.problems.sparse import SparseRows
from fedsim_des.problems.templates import copy_of

Gradients = Sequence[Tensor | None]
"""One for each parameter; None for one that has no part in the loss."""


class _Copy(threading.local):
    """A thread's own module."""

    def __init__(self, template: nn.Module, device: Any) -> None:
        self.module = copy_of(template).to(device).train()
        self.parameters = list(trainable(self.module).values())
        self.names = list(travelling_buffers(self.module))
        self.momenta = {layer: layer.momentum for layer in norms(self.module)}
        self.bound: Stack | None = None
        self.training = True


class Reference(Blockwise):
    """A block is one job, and the module's parameters are views of that job's vector."""

    memory_format = torch.contiguous_format

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.trial = trial = context.once(Trial)
        self.size, self.random, self.bounds = trial.size, trial.random, spans(trial.shapes)
        self.own = _Copy(trial.module, self.arrays.device)
        self.initial_buffers = flat_buffers(trial.module)
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in trial.module.modules())
        self.arrays.align_from = 0  # MKL's last bits depend on the alignment of the weights.
        if type(context.instance.train.x) is SparseRows:  # Each piece is made dense.
            self.piece = max(32, 2**23 // context.instance.input_shape[0])
        if self.criterion.whole or batch_norms(trial.module):
            self.piece = 2**62  # The loss, or BatchNorm's statistics, are those of the whole batch.

    def call(self, at: Stack, x: Array, train: bool) -> Any:
        """The module's outputs on one minibatch. Training and evaluation both come through here."""
        own = self.own
        if own.bound is not at:
            own.bound = at
            for parameter, part in zip(own.parameters, at.parts, strict=True):
                parameter.data = part
        if own.training != train:
            own.training = train
            own.module.train(train)
        single = train and len(x) == 1
        x = self.arrays.tensor(x.reshape(len(x), -1) if self.objective.model.flat_input else x)
        x = x.clone(memory_format=self.memory_format)  # A copy, as the module may change its input in place.
        if single:
            with single_sample(own.module):
                return own.module(x)
        return own.module(x)

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        tensor, filled = self.arrays.tensor, batch.filled
        padded = self.xp.zeros_like(batch.weights) if losses else None
        gradients: Gradients = [None] * len(out.parts)
        if filled:
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            with nullcontext() if train or not self.recurrent else torch.backends.cudnn.flags(enabled=False):
                outputs = self.call(at, batch.x[0, :filled], train)
            found = self.criterion(outputs, tensor(batch.targets[0, :filled]))
            gradients = self.pull_back(found, tensor(batch.weights[0, :filled]))
            if padded is not None:
                padded[0, :filled] = self.arrays.from_tensor(found.detach())
        write(gradients, out)
        return padded

    def pull_back(self, values: Tensor, weights: Tensor) -> Gradients:
        """The gradients of the weighted sum of `values`."""
        return torch.autograd.grad(values, self.own.parameters, weights, allow_unused=True)

    def bind(self, flat: Array) -> Stack:
        places = zip(self.bounds, self.trial.shapes, strict=True)
        return Stack(flat, [self.arrays.tensor(flat[0, start:end].reshape(shape)) for (start, end), shape in places])

    def begin(self, tasks: Sequence[Task]) -> None:
        (task,) = tasks
        self._load(task.buffers, dropout_seed(task))
        # A lone gradient would move the running statistics too little to keep up with the model, so it replaces them.
        for layer, momentum in self.own.momenta.items():
            layer.momentum = 1.0 if type(task.work) is Gradient else momentum

    def begin_evaluation(self, buffers: Buffers) -> None:
        self._load(buffers, 0)

    def _load(self, buffers: Buffers, seed: int) -> None:
        (torch.default_generator.manual_seed if self.arrays.on_host else torch.manual_seed)(seed)
        if self.own.names:
            set_buffers(self.own.module, self.own.names, self.initial_buffers if buffers is None else buffers)

    def buffers(self) -> Buffers:
        return flat_buffers(self.own.module, self.own.names)

    @torch.no_grad()
    def outputs(self, at: Stack, x: Array) -> Any:
        return self.call(at, x[0], train=False)

    @torch.no_grad()
    def losses(self, outputs: Any, y: Array) -> Array:
        return self.arrays.from_tensor(self.criterion(outputs, self.arrays.tensor(y[0]))[None])

    def correct(self, outputs: Any, y: Array) -> Array:
        return self.arrays.from_tensor(self.criterion.correct(outputs, self.arrays.tensor(y[0]))[None])

    def as_module_gives(self, outputs: Any, lane: int) -> Any:
        return outputs

    def lanes(self, width: int) -> int:
        return 1

    def scored_rows(self, lanes: int) -> int:
        fewest = min(32, 1 + 2**26 // self.trial.values)  # A language model's outputs are large.
        return min(4096, max(fewest, (2**22 if self.arrays.on_host else 2**28) // self.trial.values))

    def heavy(self, width: int) -> bool:
        # Dropout draws from the one global generator, which threads cannot share.
        return self.arrays.on_host and not self.random and self.size + width * self.trial.values >= 200_000


def write(gradients: Gradients, out: Stack) -> None:
    for part, gradient in zip(out.parts, gradients, strict=True):
        part.zero_() if gradient is None else part.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
