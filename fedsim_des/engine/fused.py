"""The fused path: a chain of known layers, run forwards and backwards for many lanes at once, without autograd."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from fedsim_des.engine import heads, layers
from fedsim_des.engine.arrays import Array, Arrays
from fedsim_des.engine.path import Batch, Path, Stack
from fedsim_des.problems.instance import Instance
from fedsim_des.problems.models import Layer
from fedsim_des.problems.objective import Objective

_CACHE = 2**20
"""The bytes that a block should keep to on a CPU: about one core's own cache."""
_DEVICE = 2**30
_HEAVY = 2_000_000
"""The multiplications in a forward pass from which threads gain more than they lose to the interpreter's lock."""


class Unfusable(Exception):
    """The model has a part for which there is no fused layer."""


class Fused(Path):
    """Raises `Unfusable` unless it knows every one of the layers."""

    def __init__(self, objective: Objective, arrays: Arrays, instance: Instance, chain: Sequence[Layer]) -> None:
        super().__init__(objective, arrays)
        self.layers = _build(arrays, chain, instance.input_shape, objective.model.flat_input)
        self.weighted = [index for index, layer in enumerate(self.layers) if layer.shapes]
        self.shapes: list[tuple[int, ...]] = []
        for layer in self.layers:
            layer.slot = len(self.shapes)
            self.shapes += layer.shapes
        self.bounds = list(pairwise(accumulate(map(prod, self.shapes), initial=0)))
        self.size = self.bounds[-1][1]
        self.head = _head(objective, arrays, instance, self.layers[self.weighted[-1]].values)
        self.products = sum(layer.products for layer in self.layers)
        self.values = prod(instance.input_shape) + sum(layer.values for layer in self.layers)
        self.room = (_CACHE if arrays.on_host else _DEVICE) // arrays.dtype.itemsize
        self.piece = max(64, 4 * self.room // self.values)

    def lanes(self, width: int) -> int:
        return max(1, self.room // (2 * self.size + width * self.values))

    def sweep_rows(self, lanes: int) -> int:
        return max(32, self.room // (lanes * self.values) // 16 * 16)

    def heavy(self, width: int) -> bool:
        return self.arrays.on_host and width * self.products >= _HEAVY

    def bind(self, flat: Array) -> Stack:
        spans = zip(self.bounds, self.shapes, strict=True)
        return Stack(flat, [flat[:, start:end].reshape(-1, *shape) for (start, end), shape in spans])

    def encode(self, y: Array) -> Array:
        return self.head.encode(y)

    def _forward(self, at: Stack, x: Array) -> list[Array]:
        values = [(x if x.ndim == 3 else x.reshape(*x.shape[:2], -1)).mT]
        for layer in self.layers:
            values.append(layer.forward(at.parts, values[-1]))
        return values

    def add_gradient(
        self, at: Stack, batch: Batch, into: Stack, keep: Array = None, losses: bool = False, train: bool = True
    ) -> Array:
        layers, values = self.layers, self._forward(at, batch.x)
        deltas = [values[-1]] * len(values)
        found = self.head(values[-1].swapaxes(0, 1), batch.targets, batch.weights, losses)
        for index in range(len(layers) - 1, self.weighted[0], -1):
            deltas[index] = layers[index].backward(at.parts, values[index], values[index + 1], deltas[index + 1])
        # The weights change only now that nothing needs them.
        if keep is not None:
            self.xp.multiply(into.flat, keep, out=into.flat)
        for index in self.weighted:
            layers[index].add_gradient(into.parts, values[index], deltas[index + 1])
        return found

    def outputs(self, at: Stack, x: Array) -> Array:
        return self._forward(at, x)[-1].swapaxes(0, 1)

    def losses(self, outputs: Array, y: Array) -> Array:
        return self.head(outputs, self.encode(y[None])[0], None, True)

    def correct(self, outputs: Array, y: Array) -> Array:
        return self.head.correct(outputs, y)

    def as_module_gives(self, outputs: Array, lane: int) -> Any:
        return self.arrays.tensor(outputs[:, lane]).T.clone()


def _build(arrays: Arrays, chain: Sequence[Layer], shape: tuple[int, ...], flat_input: bool) -> list[layers.Layer]:
    built: list[layers.Layer] = []
    shape = (prod(shape),) if flat_input else shape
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
