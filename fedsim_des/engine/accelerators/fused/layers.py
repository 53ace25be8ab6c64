"""Layers with hand-written gradients, and separate weights in each lane. Features are (lanes, features, width)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim_des.engine.accelerators.fused import blas
from fedsim_des.engine.arrays import Array, Arrays

Parts = Sequence[Array]


class FusedLayer:
    """One stage of a fused network."""

    shapes: Sequence[tuple[int, ...]] = ()
    """Of its parameters in one lane, in the order of the vector."""
    slot = 0
    """The position of its first parameter among the network's."""
    values = 0
    """The numbers that it holds for one sample."""
    products = 0
    """The multiplications for one sample's output."""
    bias = False
    uses_torch = False

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.xp = arrays, arrays.xp

    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        """The output, and what the other methods need of this pass."""
        raise NotImplementedError

    def backward(self, parts: Parts, kept: Any, delta: Array) -> Array:
        """The gradient at the input, from `delta` at the output, which it may overwrite."""
        raise NotImplementedError

    def gradient(self, kept: Any, delta: Array, out: Parts) -> None:
        """Write the gradient of its parameters."""


class Dense(FusedLayer):
    """`nn.Linear`. Its output lies in memory as (features, lanes, width), for long loops in the bias and loss."""

    def __init__(self, arrays: Arrays, inputs: int, units: int, bias: bool = True) -> None:
        super().__init__(arrays)
        self.shapes = [(units, inputs), (units, 1)][: 1 + bias]
        self.values, self.products, self.bias = units, units * inputs, bias
        self.product: Any = blas.product if self.xp is np else _torch_product
        self.matmul: Any = np.matmul if self.xp is np else _torch_product

    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        weight = parts[self.slot]
        memory = self.arrays.empty(self.values, len(weight), x.shape[2])
        out = memory.swapaxes(0, 1)
        self.product(weight, x, out)
        if self.bias:
            memory += parts[self.slot + 1].swapaxes(0, 1)
        return out, x

    def backward(self, parts: Parts, kept: Array, delta: Array) -> Array:
        memory = self.arrays.empty(kept.shape[1], len(delta), kept.shape[2])
        return self.product(parts[self.slot].mT, delta, memory.swapaxes(0, 1))

    def gradient(self, kept: Array, delta: Array, out: Parts) -> None:
        self.matmul(delta, kept.mT, out[self.slot])
        if self.bias:
            self.matmul(delta, self.arrays.ones(delta.shape[2]), out[self.slot + 1])


def _torch_product(a: Array, b: Array, out: Array) -> Array:
    return out.copy_(a @ b)


class ReLU(FusedLayer):
    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        passes = self.xp.asarray(x > 0, dtype=x.dtype)  # Quicker than NumPy's maximum against a scalar.
        x *= passes
        return x, passes

    def backward(self, parts: Parts, kept: Array, delta: Array) -> Array:
        delta *= kept
        return delta


class Tanh(FusedLayer):
    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        out = self.xp.tanh(x)
        return out, out

    def backward(self, parts: Parts, kept: Array, delta: Array) -> Array:
        delta *= 1 - kept * kept
        return delta


class Sigmoid(FusedLayer):
    def forward(self, parts: Parts, x: Array, learn: bool) -> tuple[Array, Any]:
        out = 1 / (1 + self.xp.exp(-x))
        return out, out

    def backward(self, parts: Parts, kept: Array, delta: Array) -> Array:
        delta *= kept * (1 - kept)
        return delta


def is_halving(name: str, size: Any = 0, stride: Any = 2, padding: Any = 0, dilation: Any = 1, *flags: bool) -> bool:
    """Whether a layer is plain 2x2 max pooling."""
    settings = zip((size, stride, padding, dilation), (2, 2, 0, 1), strict=True)
    return name == "MaxPool2d" and all(np.all(np.equal(*pair)) for pair in settings) and not any(flags)
