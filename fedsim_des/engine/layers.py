"""Layers with hand-written gradients, and separate weights in each lane.

Samples run along the last axis: features are (lanes, features, width).
"""

from collections.abc import Sequence

from fedsim_des.engine.arrays import Array, Arrays

Parts = Sequence[Array]


class Layer:
    """One stage of a fused network."""

    shapes: Sequence[tuple[int, ...]] = ()
    """Of its parameters in one lane, in the order of the vector."""
    slot = 0
    """The position of its first parameter among the network's."""
    values = 0
    """The size of one sample's output."""
    products = 0
    """Multiplications for one sample's output."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.xp = arrays, arrays.xp

    def forward(self, parts: Parts, x: Array) -> Array:
        raise NotImplementedError

    def backward(self, parts: Parts, x: Array, out: Array, delta: Array) -> Array:
        """The gradient at the input `x`, from `delta` at the output. A layer without parameters may overwrite it."""
        raise NotImplementedError

    def add_gradient(self, into: Parts, x: Array, delta: Array) -> None:
        raise NotImplementedError


class Linear(Layer):
    """`nn.Linear`. Its output lies in memory as (features, lanes, width)."""

    def __init__(self, arrays: Arrays, inputs: int, units: int, bias: bool = True) -> None:
        super().__init__(arrays)
        self.shapes = [(units, inputs), (units, 1)][: 1 + bias]
        self.values, self.products, self.bias = units, units * inputs, bias

    def forward(self, parts: Parts, x: Array) -> Array:
        weight = parts[self.slot]
        out = self.arrays.product(weight, x, self.arrays.empty(self.values, len(weight), x.shape[2]).swapaxes(0, 1))
        if self.bias:
            out += parts[self.slot + 1]
        return out

    def backward(self, parts: Parts, x: Array, out: Array, delta: Array) -> Array:
        lanes, inputs, width = len(delta), *x.shape[1:]
        return self.arrays.product(parts[self.slot].mT, delta, self.arrays.empty(inputs, lanes, width).swapaxes(0, 1))

    def add_gradient(self, into: Parts, x: Array, delta: Array) -> None:
        self.arrays.add_product(delta, x.mT, into[self.slot])
        if self.bias:
            bias = into[self.slot + 1]
            bias += delta @ self.arrays.ones(delta.shape[2])


class ReLU(Layer):
    def forward(self, parts: Parts, x: Array) -> Array:
        return self.arrays.relu(x)

    def backward(self, parts: Parts, x: Array, out: Array, delta: Array) -> Array:
        delta *= out > 0
        return delta


class Tanh(Layer):
    def forward(self, parts: Parts, x: Array) -> Array:
        return self.xp.tanh(x)

    def backward(self, parts: Parts, x: Array, out: Array, delta: Array) -> Array:
        delta *= 1 - out * out
        return delta


class Sigmoid(Layer):
    def forward(self, parts: Parts, x: Array) -> Array:
        return 1 / (1 + self.xp.exp(-x))

    def backward(self, parts: Parts, x: Array, out: Array, delta: Array) -> Array:
        delta *= out * (1 - out)
        return delta
