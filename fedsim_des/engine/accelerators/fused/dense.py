"""A chain of known layers, run forwards and backwards for many lanes at once, without autograd."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.engine.accelerators.fused import heads, layers
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.backend import Context, UnsuitedError
from fedsim_des.engine.blockwise.primitives import Batch, Stack, spans
from fedsim_des.engine.blockwise.runner import Blockwise
from fedsim_des.problems.criterion import Criterion
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import Layer, ModuleModel, seeded
from fedsim_des.problems.objective import Objective

_CACHES = (3 * 2**19, 12 * 2**20)
"""The bytes that a block should keep to on a CPU: about one core's own cache, and its part of the shared one."""
_DEVICE = (2**30, 2**30)
_HEAVY = 2**25
"""The multiplications in a block's forward pass from which threads gain more than they lose to Python's lock."""


class Fused(Blockwise):
    """Dense layers. A subclass puts image layers in front of them."""

    for_images = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        arrays, instance, chain = self.arrays, context.instance, context.once(_chain)
        built: list[layers.FusedLayer] = []
        shape = (prod(instance.input_shape),) if self.objective.model.flat_input else instance.input_shape
        if self.for_images != (("Flatten",) in chain and chain[0][0] == "Conv2d" and len(shape) == 3):
            raise UnsuitedError
        if self.for_images:
            end = chain.index(("Flatten",))
            built, features = self.image_layers(_pooling_first(chain[:end]), shape)
            shape, chain = (features,), chain[end:]
        self.layers = _with_dense(built, arrays, chain, shape)
        self.shapes: list[tuple[int, ...]] = []
        for layer in built:
            layer.slot = len(self.shapes)
            self.shapes += layer.shapes
        self.bounds = spans(self.shapes)
        self.size = self.bounds[-1][1]
        self.head = _head(self.objective, arrays, self.criterion, instance, built[-1].values)
        self.products = sum(layer.products for layer in built)
        self.values = prod(instance.input_shape) + sum(layer.values for layer in built)
        self.uses_torch = arrays.xp is not np or built[0].uses_torch
        self.room, self.outer_room = (
            room // arrays.dtype.itemsize for room in (_CACHES if arrays.on_host else _DEVICE)
        )
        self.piece = max(64, self.outer_room // 2 // self.values)

    def image_layers(self, chain: list[Layer], image: tuple[int, ...]) -> tuple[list[layers.FusedLayer], int]:
        """Those that come before the flatten, and the number of features that they give."""
        raise NotImplementedError

    def lanes(self, width: int) -> int:
        need = 2 * self.size + width * self.values
        # Each call's fixed cost weighs more than the cache, up to a few lanes.
        return max(1, self.room // need, min(10, self.outer_room // need))

    def scored_rows(self, lanes: int) -> int:
        return max(64, self.room // (lanes * self.values) // 16 * 16)

    def heavy(self, width: int) -> bool:
        return self.arrays.on_host and self.lanes(width) * width * self.products >= _HEAVY

    def bind(self, flat: Array) -> Stack:
        places = zip(self.bounds, self.shapes, strict=True)
        return Stack(flat, [flat[:, start:end].reshape(-1, *shape) for (start, end), shape in places])

    def encode(self, y: Array) -> Array:
        return self.head.encode(y)

    def _forward(self, parts: layers.Parts, x: Array, learn: bool) -> tuple[Array, list[Any]]:
        x, passed = (x if x.ndim == 3 else x.reshape(*x.shape[:2], -1)).mT, []
        for layer in self.layers:
            x, kept = layer.forward(parts, x, learn)
            passed.append((layer, kept))
        return x, passed

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        delta, passed = self._forward(at.parts, batch.x, True)
        found = self.head(delta.swapaxes(0, 1), batch.targets, batch.weights, losses)
        while passed:
            layer, kept = passed.pop()
            layer.gradient(kept, delta, out.parts)
            delta = layer.backward(at.parts, kept, delta) if passed else None
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return self._forward(at.parts, x, False)[0].swapaxes(0, 1)

    def losses(self, outputs: Array, y: Array) -> Array:
        return self.head(outputs, self.encode(y[None])[0], None, True)

    def correct(self, outputs: Array, y: Array) -> Array:
        return self.head.correct(outputs, y, self.criterion.threshold)

    def scores(self, outputs: Array, y: Array, lane: int) -> NDArray:
        return self.arrays.get(outputs[:, lane]).T.copy().reshape(prod(y.shape[1:]), -1)

    def as_module_gives(self, outputs: Array, lane: int) -> Any:
        return self.arrays.tensor(outputs[:, lane]).T.clone()


def _chain(context: Context) -> list[Layer]:
    """The model's layers; none if they are not all that it does."""
    objective, instance = context.objective, context.instance
    if instance.task == "quadratic":
        return []
    if not isinstance(objective.model, ModuleModel):
        return objective.model.layers(instance.input_shape, instance.outputs)
    from fedsim_des.engine.accelerators.fused.tracing import chain_of

    with seeded(0), suppress(UnsuitedError):
        return chain_of(objective.module(instance), objective.probe(instance)[0])
    return []


def _with_dense(
    built: list[layers.FusedLayer], arrays: Arrays, chain: Sequence[Layer], shape: tuple[int, ...]
) -> list[layers.FusedLayer]:
    for name, *arguments in chain:
        if name == "Flatten":
            shape = (prod(shape),)
        elif name == "Linear" and shape == (arguments[0],):
            built.append(layers.Dense(arrays, *arguments))
            shape = (arguments[1],)
        elif name in ("ReLU", "Tanh", "Sigmoid") and built:
            built.append(getattr(layers, name)(arrays))
        else:
            raise UnsuitedError
    if not built or not isinstance(built[-1], layers.Dense):
        raise UnsuitedError
    return built


def _pooling_first(chain: list[Layer]) -> list[Layer]:
    for index in range(1, len(chain)):
        if chain[index - 1][0] == "ReLU" and chain[index][0] == "MaxPool2d":  # They commute, and this is less work.
            chain[index - 1], chain[index] = chain[index], chain[index - 1]
    return chain


def _head(objective: Objective, arrays: Arrays, criterion: Criterion, instance: Instance, outputs: int) -> heads.Head:
    if instance.is_sequential or (instance.multilabel and outputs != instance.outputs):
        raise UnsuitedError
    if objective.loss:
        head = heads.UserLoss(arrays, criterion)
        if criterion.whole or not head.is_separable(objective.probe(instance)[1], outputs):
            raise UnsuitedError
        return head
    if instance.task == "regression":
        return heads.SquaredError(arrays)
    if instance.multilabel:
        return heads.MultiLabel(arrays)
    return heads.BinaryCrossEntropy(arrays) if outputs == 1 else heads.CrossEntropy(arrays)
