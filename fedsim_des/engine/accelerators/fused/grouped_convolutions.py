"""The image layers at the front of a network. The lanes are the groups of one convolution, and autograd runs it."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim_des.engine.accelerators.fused.dense import Fused
from fedsim_des.engine.accelerators.fused.layers import FusedLayer, Parts, is_halving
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.backend import UnsuitedError
from fedsim_des.problems import models

_PER_CHANNEL = ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "ReLU", "Tanh", "Sigmoid", "GELU", "LeakyReLU")


class GroupedConvolutions(Fused):
    for_images = True

    def image_layers(self, chain: list[models.Layer], image: tuple[int, ...]) -> tuple[list[FusedLayer], int]:
        layer = ImageLayers(self.arrays, chain, image)
        return [layer], layer.features


class ImageLayers(FusedLayer):
    """Images to flat features. It comes first, so it passes no gradient back."""

    uses_torch = True

    def __init__(self, arrays: Arrays, chain: list[models.Layer], image: tuple[int, ...]) -> None:
        super().__init__(arrays)
        if any(name != "Conv2d" and name not in _PER_CHANNEL for name, *_ in chain):
            raise UnsuitedError
        self.image = image
        self.stages = [
            getattr(nn, name)(*rest, **{"device": "meta"} if name == "Conv2d" else {}) for name, *rest in chain
        ]
        self.halving = [stage for stage, layer in zip(self.stages, chain, strict=True) if is_halving(*layer)]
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
            images = _halved(images) if stage in self.halving and not learn else self._apply(stage, images, remaining)
        features = images.detach().permute(1, 2, 3, 0).contiguous().view(lanes, -1, width)
        return self.arrays.from_tensor(features), (weights, images)

    def gradient(self, kept: Any, delta: Array, out: Parts) -> None:
        (weights, images), tensor = kept, self.arrays.tensor
        at_images = _channels_last(tensor(delta).permute(2, 0, 1).reshape(images.shape))
        for part, gradient in zip(out, torch.autograd.grad(images, weights, at_images), strict=False):
            tensor(part).copy_(gradient.view(part.shape))


def _halved(images: Tensor) -> Tensor:
    """2x2 max pooling. Torch's own also finds the positions, and is slow unless the channels fill a vector register."""
    rows, columns = (side // 2 * 2 for side in images.shape[2:])
    images = torch.maximum(images[:, :, 0:rows:2], images[:, :, 1:rows:2])
    return torch.maximum(images[..., 0:columns:2], images[..., 1:columns:2])


def _channels_last(tensor: Tensor) -> Tensor:
    """A copy in the layout that oneDNN and cuDNN use themselves."""
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)
