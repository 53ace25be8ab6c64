"""The models that a scenario can name. Built-in ones know their size without torch."""

import inspect
from contextlib import AbstractContextManager
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import field_validator

from fedsim_des.core.options import Component, Count, plain
from fedsim_des.core.usercode import check_keywords, reference_to, seeded_globals
from fedsim_des.problems.templates import copy_of

if TYPE_CHECKING:
    from torch import Tensor, nn

Shape = tuple[int, ...]
Layer = tuple[Any, ...]
"""The name of a class in `torch.nn`, and its arguments."""


class Architecture(Component, family="model"):
    """The model that clients train."""

    tasks: ClassVar[tuple[str, ...]] = ("classification", "regression")
    flat_input: ClassVar[bool] = False
    """Whether each sample is flattened before the module sees it."""

    probe_rows: ClassVar[int] = 37
    """The samples on which it is tried under the default loss."""

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        """The layers in order. Raises ValueError if the model cannot take such data."""
        raise NotImplementedError

    def build(self, input_shape: Shape, outputs: int) -> "nn.Module":
        from torch import nn

        return nn.Sequential(*(getattr(nn, name)(*arguments) for name, *arguments in self.layers(input_shape, outputs)))

    def parameters(self, input_shape: Shape, outputs: int) -> dict[str, Shape]:
        """Each tensor's shape under its name in the module, found without importing torch."""
        shapes: dict[str, Shape] = {}
        for index, (name, *arguments) in enumerate(self.layers(input_shape, outputs)):
            prefix = "" if self.flat_input else f"{index}."
            if name == "Linear":
                inputs, units, *bias = arguments
                shapes |= {f"{prefix}weight": (units, inputs)} | ({f"{prefix}bias": (units,)} if all(bias) else {})
            elif name == "Conv2d":
                channels, filters, side = arguments[:3]
                shapes |= {f"{prefix}weight": (filters, channels, side, side), f"{prefix}bias": (filters,)}
        return shapes

    @classmethod
    def adopt(cls, code: Any, options: dict[str, Any]) -> "Any":
        return UserModel(code=code, reference=reference_to(code)).with_options(options)


class _Affine(Architecture):
    flat_input = True

    bias: bool = True
    """Whether there is an intercept."""

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        return [("Linear", prod(input_shape), outputs, self.bias)]

    def build(self, input_shape: Shape, outputs: int) -> "nn.Module":
        (layer,) = super().build(input_shape, outputs).children()
        for parameter in layer.parameters():
            parameter.data.zero_()
        return layer


class Logistic(_Affine, kind="logistic"):
    """Softmax regression: an `nn.Linear` on the flattened sample, starting at zero."""

    tasks = ("classification",)


class BinaryLogistic(_Affine, kind="binary_logistic"):
    """Logistic regression for two classes: an `nn.Linear` with one output, the log-odds of class 1, from zero."""

    tasks = ("classification",)

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        if outputs != 2:
            raise ValueError(f"it needs two classes, and the data has {outputs}; use 'logistic'")
        return super().layers(input_shape, 1)


class Linear(_Affine, kind="linear"):
    """Least squares: an `nn.Linear` on the flattened sample, starting at zero."""

    tasks = ("regression",)


class MLP(Architecture, kind="mlp"):
    """A fully connected network with ReLU between its layers."""

    hidden: tuple[Count, ...] = (200, 200)
    """The width of each hidden layer."""

    @field_validator("hidden", mode="before")
    @classmethod
    def _one_layer(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int) else value

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        return _dense(prod(input_shape), *self.hidden, outputs)


class LeNet5(Architecture, kind="lenet5"):
    """LeNet-5 with ReLU and max pooling: 6 and 16 filters of 5x5, then 120 and 84 units. Pads images under 32x32."""

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        padding = 2 if min(input_shape[1:], default=0) < 32 else 0
        return _convolutional(input_shape, [(6, padding), (16, 0)], 120, 84, outputs)


class CNN(Architecture, kind="cnn"):
    """The network of the FedAvg paper: two padded 5x5 convolutions with ReLU and max pooling, then a hidden layer."""

    channels: tuple[Count, ...] = (32, 64)
    """The filters of each convolution."""
    hidden: Count = 512
    """The width of the hidden layer."""

    def layers(self, input_shape: Shape, outputs: int) -> list[Layer]:
        return _convolutional(input_shape, [(filters, 2) for filters in self.channels], self.hidden, outputs)


def _dense(*widths: int) -> list[Layer]:
    return [("Flatten",), *(layer for pair in pairwise(widths) for layer in [("Linear", *pair), ("ReLU",)])][:-1]


def _convolutional(input_shape: Shape, stages: list[tuple[int, int]], *widths: int) -> list[Layer]:
    if len(input_shape) != 3:
        raise ValueError(f"it needs images of shape (channels, height, width), and a sample has shape {input_shape}")
    channels, *sides = input_shape
    layers: list[Layer] = []
    for filters, padding in stages:
        layers += [("Conv2d", channels, filters, 5, 1, padding), ("ReLU",), ("MaxPool2d", 2)]
        channels, sides = filters, [(side + 2 * padding - 4) // 2 for side in sides]
        if min(sides) < 1:
            raise ValueError(f"images of {input_shape[1]}x{input_shape[2]} are too small for it")
    return layers + _dense(channels * prod(sides), *widths)


class ModuleModel(Architecture):
    """A model that is known only by the module that it builds. For a dict, `input_shape` has each value's shape."""

    only_scores: ClassVar[bool] = False
    """Whether the user's loss, too, gets just the scores of all that the module returns."""
    library_bytes: ClassVar[int] = 0
    """The memory that its libraries add to a process."""


class UserModel(ModuleModel):
    """The user's function of `(input_shape, outputs)`, `nn.Module` class or `nn.Module`."""

    code: Any
    """What makes the module. A module itself is copied, so that every seed starts from its weights."""
    reference: str
    """The name under which a scenario finds the code."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Further keyword arguments for the code."""

    def with_options(self, options: dict[str, Any]) -> Self:
        if not callable(self.code):
            raise ValueError(f"{self.reference} must be an nn.Module, or a function or class that makes one")
        model = self.model_copy(update={"options": options})
        accepted = {} if model._is_module else inspect.signature(self.code).parameters
        check_keywords(options, accepted, f"option of model {self.reference}:")
        return model

    @property
    def _is_module(self) -> bool:
        return hasattr(self.code, "state_dict") and not isinstance(self.code, type)

    def build(self, input_shape: Shape, outputs: int) -> "nn.Module":
        from torch import nn

        if self._is_module:
            return copy_of(self.code)
        wanted = [
            name
            for name, parameter in inspect.signature(self.code).parameters.items()
            if name not in self.options
            and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and (parameter.default is parameter.empty or name in ("input_shape", "outputs"))
        ]
        facts = {"input_shape": input_shape, "outputs": outputs}
        by_name = facts.keys() >= set(wanted)
        given = {name: facts[name] for name in wanted} if by_name else facts
        try:
            module = self.code(**given, **self.options) if by_name else self.code(*given.values(), **self.options)
        except Exception as error:
            call = ", ".join(f"{name}={value!r}" for name, value in (given | self.options).items())
            hint = ", where input_shape is a tuple: the number of inputs is math.prod(input_shape)"
            hint *= isinstance(given.get("input_shape"), tuple)
            raise ValueError(f"called with ({call}){hint}. It raised {type(error).__name__}: {error}") from error
        if not isinstance(module, nn.Module):
            raise ValueError(f"it must return an nn.Module, and returned {type(module).__name__}")
        return module

    def __plain__(self) -> Any:
        return {"kind": self.reference, **plain(self.options)} if self.options else self.reference


def seeded(seed: int) -> AbstractContextManager[None]:
    """Models initialise themselves from the global generators, torch's among them."""
    import torch  # noqa: F401

    return seeded_globals(seed, "model")


def trainable(module: "nn.Module") -> "dict[str, nn.Parameter]":
    """What a vector holds, in its order. A tied parameter appears once."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def travelling_buffers(module: "nn.Module") -> "dict[str, Tensor]":
    """The buffers that are sent and averaged: those in the state_dict, except masks that hold infinities."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved and buffer.isfinite().all()}
