"""The image layers at the front of a network. The lanes are the groups of one convolution, and autograd runs it."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.layers import Layer, Parts, Unfusable
from fedsim_des.problems import models

_PER_CHANNEL = ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "ReLU", "Tanh", "Sigmoid", "GELU", "LeakyReLU")


class Convolutions(Layer):
    """Images to flat features. It comes first, so it passes no gradient back."""

    def __init__(self, arrays: Arrays, chain: list[models.Layer], image: tuple[int, ...]) -> None:
        super().__init__(arrays)
        if len(image) != 3 or any(name != "Conv2d" and name not in _PER_CHANNEL for name, *_ in chain):
            raise Unfusable
        self.image = image
        self.stages = [
            getattr(nn, name)(*rest, **{"device": "meta"} if name == "Conv2d" else {}) for name, *rest in chain
        ]
        for index in range(1, len(chain)):
            if chain[index - 1][0] == "ReLU" and chain[index][0] == "MaxPool2d":  # They commute, and this is less work.
                self.stages[index - 1 : index + 1] = self.stages[index], self.stages[index - 1]
        self.shapes = [tuple(parameter.shape) for stage in self.stages for parameter in stage.parameters()]
        x = torch.zeros(1, *image)
        for stage in self.stages:
            x = self._apply(stage, x, iter([torch.zeros(parameter.shape) for parameter in stage.parameters()]))
            self.values += x.numel()
            self.products += x.numel() * prod(stage.weight.shape[1:]) if isinstance(stage, nn.Conv2d) else 0
        self.features = x.numel()

    @staticmethod
    def _apply(stage: nn.Module, x: Tensor, weights: Any) -> Tensor:
        if not isinstance(stage, nn.Conv2d):
            return stage.forward(x)
        weight, bias = next(weights), None if stage.bias is None else next(weights)
        groups = x.shape[1] // stage.in_channels
        return functional.conv2d(x, weight, bias, stage.stride, stage.padding, stage.dilation, groups)

    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        tensor, lanes, width = self.arrays.tensor, len(parts[0]), x.shape[2]
        weights = [_channels_last(tensor(part).flatten(0, 1)) for part in parts[: len(self.shapes)]]
        images = _channels_last(tensor(x).permute(2, 0, 1).reshape(width, -1, *self.image[1:]))
        remaining = iter([weight.requires_grad_(learn) for weight in weights])
        for stage in self.stages:
            images = self._apply(stage, images, remaining)
        features = images.detach().permute(1, 2, 3, 0).contiguous().view(lanes, -1, width)
        return self.arrays.from_tensor(features), (weights, images)

    def gradient(self, kept: Any, delta: Array, out: Parts) -> None:
        (weights, images), tensor = kept, self.arrays.tensor
        at_images = _channels_last(tensor(delta).permute(2, 0, 1).reshape(images.shape))
        for part, gradient in zip(out, torch.autograd.grad(images, weights, at_images), strict=False):
            tensor(part).copy_(gradient.view(part.shape))


def _channels_last(tensor: Tensor) -> Tensor:
    """A copy in the layout that oneDNN and cuDNN use themselves."""
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)
