"""The path that defines every gradient: autograd on the module itself."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedsim_des.core.work import Gradient
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.draws import job_bits
from fedsim_des.engine.path import Batch, Path, Stack, spans
from fedsim_des.engine.task import Task
from fedsim_des.problems.criterion import Criterion
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import seeded, trainable, travelling_buffers
from fedsim_des.problems.objective import Objective


class _Copy(threading.local):
    """A thread's own module."""

    def __init__(self, template: nn.Module) -> None:
        self.module = copy.deepcopy(template).train()
        self.parameters = list(trainable(self.module).values())
        self.names = list(travelling_buffers(self.module))
        self.momenta = {layer: layer.momentum for layer in self.module.modules() if isinstance(layer, _NormBase)}
        self.bound: Stack | None = None
        self.training = True


class Looped(Path):
    """One lane at a time. The module's parameters are views of that lane's vector."""

    plain_classifier: bool
    """Whether the loss's gradient is the softmax less the truth, which spares a small module a tenth of its time."""

    def __init__(self, objective: Objective, arrays: Arrays, criterion: Criterion, instance: Instance) -> None:
        super().__init__(objective, arrays, criterion)
        template = objective.module(instance).to(arrays.device)
        self.own = _Copy(template)
        self.layout = torch.contiguous_format
        self.initial_buffers = flat_buffers(template)
        self.shapes = [parameter.shape for parameter in self.own.parameters]
        self.bounds = spans(self.shapes)
        self.size = self.bounds[-1][1]
        if criterion.whole or any(isinstance(layer, _BatchNorm) for layer in template.modules()):
            self.piece = 2**62  # The loss, or BatchNorm's statistics, are those of the whole batch.
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in template.modules())
        self.random, self.values = self._probe(copy.deepcopy(template), instance)

    def _probe(self, module: nn.Module, instance: Instance) -> tuple[bool, int]:
        """Whether training draws random numbers, and the values that it keeps for each sample."""
        x, y = self.objective.probe(instance)
        kept: list[int] = []

        def keep(tensor: Tensor) -> Tensor:
            kept.append(tensor.numel())
            return tensor

        with seeded(0), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            before = torch.get_rng_state()
            self.criterion(outputs := module.cpu().train()(x), y)
            logits = self.objective.loss is None and y.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1
            in_numpy = self.xp is np and logits and outputs.dtype in (torch.float32, torch.float64)
            self.plain_classifier = in_numpy and instance.task == "classification"
            return not torch.equal(before, torch.get_rng_state()), max(1, (sum(kept) - self.size) // len(x))

    def prefer_channels_last(self, instance: Instance) -> None:
        """Convolution and pooling are quicker on images in this layout, if the module takes them."""
        module, (x, _) = copy.deepcopy(self.own.module).cpu(), self.objective.probe(instance)
        if x.ndim == 4 and not self.random:  # Dropout's mask follows the layout.
            with suppress(RuntimeError), torch.no_grad():
                module(x.clone(memory_format=torch.channels_last))
                self.layout = torch.channels_last

    def lanes(self, width: int) -> int:
        return 1

    def sweep_rows(self, lanes: int) -> int:
        return min(4096, max(32, (2**22 if self.arrays.on_host else 2**28) // self.values))

    def heavy(self, width: int) -> bool:
        # Dropout draws from the one global generator, which threads cannot share.
        return self.arrays.on_host and not self.random and self.size + width * self.values >= 200_000

    def begin(self, tasks: Sequence[Task]) -> None:
        (task,) = tasks
        self._load(task.buffers, dropout_seed(task))
        # A lone gradient would move the running statistics too little to keep up with the model, so it replaces them.
        for layer, momentum in self.own.momenta.items():
            layer.momentum = 1.0 if type(task.work) is Gradient else momentum

    def begin_evaluation(self, buffers: NDArray[np.float64] | None) -> None:
        self._load(buffers, 0)

    def _load(self, buffers: NDArray[np.float64] | None, seed: int) -> None:
        (torch.default_generator.manual_seed if self.arrays.on_host else torch.manual_seed)(seed)
        if self.own.names:
            given = self.initial_buffers if buffers is None else buffers
            set_buffers(self.own.module, self.own.names, given)

    def buffers(self) -> NDArray[np.float64] | None:
        return flat_buffers(self.own.module, self.own.names)

    def bind(self, flat: Array) -> Stack:
        places = zip(self.bounds, self.shapes, strict=True)
        return Stack(flat, [self.arrays.tensor(flat[0, start:end].reshape(shape)) for (start, end), shape in places])

    def _forward(self, at: Stack, x: Array, train: bool) -> Any:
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
        x = x.clone(memory_format=self.layout)  # A copy, as the module may change its input in place.
        if single:
            with _single_sample(own.module):
                return own.module(x)
        return own.module(x)

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Any = None, losses: bool = False, train: bool = True
    ) -> Any:
        tensor, filled = self.arrays.tensor, batch.filled
        plain = self.plain_classifier and not (self.criterion.met_padding and (batch.targets < 0).any())
        # In training, though not in evaluation, all rows of a batch weigh the same.
        if filled and train and plain and not losses:
            outputs = self._forward(at, batch.x[0, :filled], train)
            errors = outputs.detach().softmax(1)
            errors.numpy()[np.arange(filled), batch.targets[0, :filled]] -= 1
            return add(into, pull_back(outputs, errors, self.own.parameters), keep, batch.weights.item(0))
        gradients: Sequence[Tensor | None] = ()
        if filled:
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            with nullcontext() if train or not self.recurrent else torch.backends.cudnn.flags(enabled=False):
                outputs = self._forward(at, batch.x[0, :filled], train)
            found = self.criterion(outputs, tensor(batch.targets[0, :filled]))
            gradients = pull_back(found, tensor(batch.weights[0, :filled]), self.own.parameters)
        add(into, gradients, keep)
        if not losses:
            return None
        padded = self.xp.zeros_like(batch.weights)
        if filled:
            padded[0, :filled] = self.arrays.from_tensor(found.detach())
        return padded

    @torch.no_grad()
    def outputs(self, at: Stack, x: Array) -> Any:
        return self._forward(at, x[0], train=False)

    @torch.no_grad()
    def losses(self, outputs: Any, y: Array) -> Array:
        return self.arrays.from_tensor(self.criterion(outputs, self.arrays.tensor(y[0]))[None])

    def correct(self, outputs: Any, y: Array) -> Array:
        return self.arrays.from_tensor(self.criterion.correct(outputs, self.arrays.tensor(y[0]))[None])

    def as_module_gives(self, outputs: Any, lane: int) -> Any:
        return outputs


def pull_back(values: Tensor, weights: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The gradients of the weighted sum of `values`; None for a parameter that has no part in them.

    This is what `torch.autograd.grad` calls, after checks in Python that take a tenth of a small module's step.
    """
    return torch.autograd.Variable._execution_engine.run_backward(
        (values,), (weights,), False, False, tuple(parameters), allow_unreachable=True, accumulate_grad=False
    )


def add(into: Stack, gradients: Sequence[Tensor | None], keep: Array, factor: float = 1.0) -> None:
    flat = into.flat
    if keep is not None:
        flat *= keep
    if used := [pair for pair in zip(into.parts, gradients, strict=False) if pair[1] is not None]:
        torch._foreach_add_(*zip(*used, strict=True), alpha=factor)


def dropout_seed(task: Task) -> int:
    """What torch's generator is seeded with when this job begins."""
    return int(job_bits(task, "dropout").random_raw())


def flat_buffers(module: nn.Module, names: Sequence[str] | None = None) -> NDArray[np.float64] | None:
    names = list(travelling_buffers(module)) if names is None else names
    return torch.cat([module.get_buffer(name).flatten().double() for name in names]).cpu().numpy() if names else None


def set_buffers(module: nn.Module, names: Sequence[str], values: Any) -> None:
    buffers = [module.get_buffer(name) for name in names]
    for buffer, part in zip(buffers, torch.tensor(values).split([b.numel() for b in buffers]), strict=True):
        buffer.detach().copy_((part if buffer.is_floating_point() else part.round()).view(buffer.shape))


@contextmanager
def _single_sample(module: nn.Module) -> Iterator[None]:
    """BatchNorm cannot train on one value a channel, so there it uses its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training]
    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in norms]
    try:
        yield
    finally:
        for layer, hook in zip(norms, hooks, strict=True):
            hook.remove()
            layer.training = True
