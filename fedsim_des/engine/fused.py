"""The fused path: a chain of known layers, run forwards and backwards for many lanes at once, without autograd."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from math import prod
from typing import Any

import numpy as np

from fedsim_des.engine import heads, layers
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.layers import Unfusable
from fedsim_des.engine.path import Batch, Path, Stack
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import Layer
from fedsim_des.problems.objective import Objective

_CACHE = 2**20
"""The bytes that a block should keep to on a CPU: about one core's own cache."""
_IMAGES = 2**23
"""The same for convolutions, whose calls cost more."""
_DEVICE = 2**30
_HEAVY = 2**24
"""The multiplications in a block's forward pass from which threads gain more than they lose to Python's lock."""


class Fused(Path):
    """Raises `Unfusable` unless it knows every one of the layers."""

    def __init__(self, objective: Objective, arrays: Arrays, instance: Instance, chain: Sequence[Layer]) -> None:
        super().__init__(objective, arrays)
        self.layers = _build(arrays, chain, instance.input_shape, objective.model.flat_input)
        self.shapes: list[tuple[int, ...]] = []
        for layer in self.layers:
            layer.slot = len(self.shapes)
            self.shapes += layer.shapes
        self.bounds = list(pairwise(accumulate(map(prod, self.shapes), initial=0)))
        self.size = self.bounds[-1][1]
        self.in_place = {layer.slot for layer in self.layers if layer.in_place}
        runs = [list(run) for alone, run in groupby(range(len(self.shapes)), self.in_place.__contains__) if not alone]
        self.summed = [slice(self.bounds[run[0]][0], self.bounds[run[-1]][1]) for run in runs]
        """The stretches of the vector whose gradient is written to scratch memory and then added."""
        self.head = _head(objective, arrays, instance, self.layers[-1].values)
        self.products = sum(layer.products for layer in self.layers)
        self.values = prod(instance.input_shape) + sum(layer.values for layer in self.layers)
        dense = isinstance(self.layers[0], layers.Linear)
        self.uses_torch = not dense or arrays.xp is not np
        self.room = ((_CACHE if dense else _IMAGES) if arrays.on_host else _DEVICE) // arrays.dtype.itemsize
        self.piece = max(64, 4 * self.room // self.values)

    def lanes(self, width: int) -> int:
        return max(1, self.room // (2 * self.size + width * self.values))

    def sweep_rows(self, lanes: int) -> int:
        return max(32, self.room // (lanes * self.values) // 16 * 16)

    def heavy(self, width: int) -> bool:
        return self.arrays.on_host and self.lanes(width) * width * self.products >= _HEAVY

    def bind(self, flat: Array) -> Stack:
        spare = self.arrays.empty(*flat.shape)
        return Stack(flat, self._parts(flat), (self._parts(spare), [(flat[:, s], spare[:, s]) for s in self.summed]))

    def _parts(self, flat: Array) -> list[Array]:
        spans = zip(self.bounds, self.shapes, strict=True)
        return [flat[:, start:end].reshape(-1, *shape) for (start, end), shape in spans]

    def encode(self, y: Array) -> Array:
        return self.head.encode(y)

    def _forward(self, parts: layers.Parts, x: Array, learn: bool) -> tuple[Array, list[Any]]:
        x, passed = (x if x.ndim == 3 else x.reshape(*x.shape[:2], -1)).mT, []
        for layer in self.layers:
            x, kept = layer.forward(parts, x, learn)
            passed.append((layer, kept))
        return x, passed

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Array = None, losses: bool = False, train: bool = True
    ) -> Array:
        delta, passed = self._forward(at.parts, batch.x, True)
        found = self.head(delta.swapaxes(0, 1), batch.targets, batch.weights, losses)
        spare, sums = into.scratch
        while passed:
            layer, kept = passed.pop()
            layer.gradient(kept, delta, spare)
            below = layer.backward(at.parts, kept, delta) if passed else None
            if layer.in_place:  # Only now, as `backward` reads the old weights.
                layer.accumulate(kept, delta, into.parts, 1.0 if keep is None else keep)
            delta = below
        for stretch, gradient in sums:
            if keep is not None:
                stretch *= keep
            stretch += gradient
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return self._forward(at.parts, x, False)[0].swapaxes(0, 1)

    def losses(self, outputs: Array, y: Array) -> Array:
        return self.head(outputs, self.encode(y[None])[0], None, True)

    def correct(self, outputs: Array, y: Array) -> Array:
        return self.head.correct(outputs, y)

    def as_module_gives(self, outputs: Array, lane: int) -> Any:
        return self.arrays.tensor(outputs[:, lane]).T.clone()


def _build(arrays: Arrays, chain: Sequence[Layer], shape: tuple[int, ...], flat_input: bool) -> list[layers.Layer]:
    built: list[layers.Layer] = []
    shape = (prod(shape),) if flat_input else shape
    if chain and chain[0][0] == "Conv2d" and ("Flatten",) in chain:
        from fedsim_des.engine.convolution import Convolutions

        images = Convolutions(arrays, list(chain[: chain.index(("Flatten",))]), shape)
        built, shape, chain = [images], (images.features,), chain[len(images.stages) :]
    for name, *arguments in chain:
        if name == "Flatten":
            shape = (prod(shape),)
        elif name == "Linear" and shape == (arguments[0],):
            built.append(layers.Linear(arrays, *arguments))
            shape = (arguments[1],)
        elif name in ("ReLU", "Tanh", "Sigmoid") and built:
            built.append(getattr(layers, name)(arrays))
        else:
            raise Unfusable
    if not built or not isinstance(built[-1], layers.Linear):
        raise Unfusable
    return built


def _head(objective: Objective, arrays: Arrays, instance: Instance, outputs: int) -> heads.Head:
    if instance.train.x.dtype.kind != "f" or (instance.task == "classification" and instance.train.y.ndim > 1):
        raise Unfusable
    if objective.loss:
        return heads.UserLoss(arrays, objective.sample_losses(instance.task))
    if instance.task == "regression":
        return heads.SquaredError(arrays)
    return heads.Sigmoid(arrays) if outputs == 1 else heads.Softmax(arrays)
