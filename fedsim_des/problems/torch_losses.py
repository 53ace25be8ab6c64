"""Watching and adjusting the calls that a user's loss makes to torch's own losses, however it wraps them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsim_des.problems.outputs import by_position, scores_in

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_OF_AMOUNTS = (
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    functional.poisson_nll_loss,
)
_OF_VALUES = (
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, functional.kl_div),
    *(*_OF_AMOUNTS, functional.soft_margin_loss, functional.multilabel_soft_margin_loss),
)
_PARAMETERS = {loss: list(inspect.signature(loss).parameters) for loss in (*_OF_CLASSES, *_OF_VALUES)}


@dataclass
class Call:
    """One call of a loss of torch's, with its arguments as they were given."""

    function: Callable[..., Tensor]
    input: Tensor
    target: Tensor
    options: dict[str, Any]
    result: Tensor | None = None

    @property
    def of_classes(self) -> bool:
        return self.function in _OF_CLASSES and not self.target.is_floating_point()

    def unreduced(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The same loss, for other outputs and targets, with a value for each of them."""
        return partial(_fitted, self.function, _without_reduction(self.options))


class Adjusted(TorchFunctionMode):
    """Within it, torch's losses take labels in the form that the data has, and reduce only if `reduces` is set."""

    def __init__(self, reduces: bool) -> None:
        super().__init__()
        self.reduces = reduces
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PARAMETERS:
            return func(*args, **kwargs or {})
        options = dict(zip(_PARAMETERS[func], args, strict=False)) | (kwargs or {})
        self.calls.append(call := Call(func, options.pop("input"), options.pop("target"), options))
        call.result = _fitted(func, options if self.reduces else _without_reduction(options), call.input, call.target)
        return call.result


class Watched(Adjusted):
    """Also refuses arithmetic on outputs and targets of shapes (n,) and (n, 1), whose mean looks like a loss."""

    def __init__(self, samples: int) -> None:
        super().__init__(reduces=True)
        self.samples = samples

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, n = super().__torch_function__(func, types, args, kwargs), self.samples
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        crossed = sorted(tuple(tensor.shape) for tensor in tensors) == [(n,), (n, 1)]
        if crossed and tensors[0].requires_grad != tensors[1].requires_grad and getattr(result, "shape", 0) == (n, n):
            raise ValueError(f"it compares every sample with every other: shapes ({n},) and ({n}, 1) give ({n}, {n})")
        return result


def adjusted(loss: Callable[..., Tensor], reduces: bool, outputs: Any, targets: Tensor) -> Tensor:
    with Adjusted(reduces):
        return loss(outputs, targets)


def fits_values(loss: Any, outputs: Any, targets: Tensor, classes: int) -> bool:
    """Whether the model gives one number for each label, which the loss takes as an amount and not as a class."""
    if scores_in(outputs).numel() != targets.numel():
        return False
    if classes > 2:
        return True
    with Adjusted(reduces=True) as mode:
        (loss() if isinstance(loss, type) else loss)(outputs, targets)
    return any(call.function in _OF_AMOUNTS for call in mode.calls)


def is_torchs(loss: Any) -> bool:
    """Whether it is one of torch's losses, with none of the user's code around it."""
    loss = loss.func if isinstance(loss, partial) else loss
    return type(loss).__module__ == "torch.nn.modules.loss" or (inspect.isfunction(loss) and loss in _PARAMETERS)


def _without_reduction(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("size_average", "reduce")} | {
        "reduction": "none"
    }


def _fitted(function: Callable[..., Tensor], options: dict[str, Any], outputs: Tensor, targets: Tensor) -> Tensor:
    """Call it with its weights on the outputs' device, and the targets in the type and shape that it takes."""
    for name in ("weight", "pos_weight"):
        if isinstance(options.get(name), Tensor):
            options[name] = options[name].to(outputs)  # Kept, so that it is moved once.
    if function is functional.soft_margin_loss and not targets.is_floating_point():
        targets = targets.where(targets != 0, -1)  # It wants the classes as -1 and 1.
    if function not in _OF_CLASSES:
        targets = (targets.reshape(outputs.shape) if targets.numel() == outputs.numel() else targets).to(outputs.dtype)
    elif (
        targets.ndim > 1
        and outputs.shape[:-1] in (targets.shape, (targets.numel(),))
        and outputs[:, 0].shape != targets.shape
    ):
        found = function(by_position(outputs, targets), targets.flatten(), **options)
        return found.reshape(targets.shape) if found.ndim else found
    return function(outputs, targets, **options)
