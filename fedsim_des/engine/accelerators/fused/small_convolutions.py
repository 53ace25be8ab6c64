"""Convolutions with few channels, as small matrix products on the host.

A few channels fill only part of a vector register, so here the samples run along it instead. Between layers, images
are (lanes, channels, height, breadth, width), and lie in memory column by column. Each column is unrolled along its
height only. Consecutive unrolled columns are then, where they lie, the matrix that gives one column of output.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim_des.engine.accelerators.fused import blas
from fedsim_des.engine.accelerators.fused.dense import Fused
from fedsim_des.engine.accelerators.fused.layers import FusedLayer, Parts, ReLU, is_halving
from fedsim_des.engine.arrays import Arrays
from fedsim_des.engine.backend import UnsuitedError
from fedsim_des.problems import models


class SmallConvolutions(Fused):
    """Plain convolutions, ReLU and 2x2 max pooling."""

    for_images = True

    def image_layers(self, chain: list[models.Layer], image: tuple[int, ...]) -> tuple[list[FusedLayer], int]:
        if self.xp is not np or not blas.has_small_kernels():
            raise UnsuitedError
        built: list[FusedLayer] = []
        for (name, *arguments), following in zip(chain, [*chain[1:], ("",)], strict=True):
            if name == "Conv2d":
                pooled = is_halving(*following)
                built.append(layer := Convolution(self.arrays, image, 1 + pooled, *arguments[1:]))
                image = layer.result
            elif name == "ReLU":
                built.append(ReLU(self.arrays))
            elif not (is_halving(name, *arguments) and pooled):
                raise UnsuitedError
            else:
                pooled = False
        return [*built, Flatten(self.arrays)], int(np.prod(image))


class Convolution(FusedLayer):
    """`nn.Conv2d` and, if `pool` is 2, the max pooling after it."""

    def __init__(
        self,
        arrays: Arrays,
        image: tuple[int, ...],
        pool: int,
        filters: int,
        kernel: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(arrays)
        channels, height, breadth = self.image = image
        if isinstance(padding, str) or np.max([np.max(stride), np.max(dilation)]) > 1 or channels >= 16:
            raise UnsuitedError
        (tall, self.broad), (self.top, self.side) = (np.broadcast_to(pair, 2).tolist() for pair in (kernel, padding))
        rows, columns = (height + 2 * self.top - tall + 1) // pool, (breadth + 2 * self.side - self.broad + 1) // pool
        self.result, self.pool, self.bias = (filters, rows, columns), pool, bias
        self.shapes = [(filters, channels, tall, self.broad), (1, filters, 1)][: 1 + bias]
        self.unroll = np.add.outer(np.arange(tall), np.arange(rows * pool).reshape(-1, pool).T.ravel()).ravel()
        """The padded rows that each row of the kernel meets: those of even outputs, then those of odd ones."""
        self.fold = arrays.floats(self.unroll == self.top + np.arange(height)[:, None])
        self.values = filters * rows * columns * pool**2 + channels * breadth * self.unroll.size
        self.products = filters * rows * columns * pool**2 * channels * tall * self.broad

    def _windows(self, columns: NDArray, first: int, count: int, phases: int) -> NDArray:
        """From (lanes, columns, m, n), each run of `broad` columns as one matrix: (phases, lanes, count, ..., n)."""
        lane, column, *inner = columns.strides
        shape = (phases, len(columns), count, self.broad * columns.shape[2], columns.shape[3])
        return np.ndarray(shape, columns.dtype, columns, first * column, (column, lane, phases * column, *inner))

    def forward(self, parts: Parts, x: NDArray, learn: bool) -> tuple[NDArray, Any]:
        (channels, height, breadth), (filters, rows, columns), new = self.image, self.result, self.arrays.aligned
        weight, width, top, side, pool = parts[self.slot], x.shape[-1], self.top, self.side, self.pool
        lanes, length = len(weight), pool * rows * width
        padded = np.zeros((len(x), breadth + 2 * side, channels, height + 2 * top, width), x.dtype)
        padded[:, side : side + breadth, :, top : top + height] = np.moveaxis(x.reshape(-1, *self.image, width), 3, 1)
        unrolled = padded.take(self.unroll, 3, new(*padded.shape[:3], len(self.unroll), width), "clip")
        windows = self._windows(unrolled.reshape(*padded.shape[:2], -1, length), 0, columns, pool)
        matrix = weight.transpose(0, 1, 4, 2, 3).reshape(lanes, 1, filters, -1)
        out, firsts = blas.product(matrix, windows, new(pool, lanes, columns, filters, length)), []
        for pairs in self._pairings(width):
            first, second = out.reshape(pairs).swapaxes(0, 1)
            firsts.append(first >= second if learn else None)
            out = np.maximum(first, second)
        out = out.reshape(lanes, columns, filters, -1)
        if self.bias:
            out += parts[self.slot + 1]
        return out.reshape(lanes, columns, filters, rows, width).transpose(0, 2, 3, 1, 4), [windows, firsts]

    def _pairings(self, width: int) -> list[tuple[int, ...]]:
        """Shapes whose middle axis holds the two values that pooling compares: columns first, as ties go in torch."""
        return [(1, 2, -1), (-1, 2, self.result[1] * width)] if self.pool > 1 else []

    def gradient(self, kept: Any, delta: NDArray, out: Parts) -> None:
        (windows, firsts), (filters, _, columns), arrays = kept, self.result, self.arrays
        lanes, width = len(delta), delta.shape[-1]
        delta = delta.transpose(0, 3, 1, 2, 4).reshape(lanes, columns, filters, -1)
        if self.bias:
            np.add.reduce(delta @ arrays.ones(delta.shape[3]), 1, out=out[self.slot + 1], keepdims=True)
        for pairs, first in zip(self._pairings(width)[::-1], firsts[::-1], strict=True):
            pooled, delta = delta.reshape(first.shape), arrays.aligned(2 * delta.size).reshape(pairs)
            np.subtract(pooled, np.multiply(pooled, first, delta[:, 0]), delta[:, 1])
        kept[1] = delta = delta.reshape(self.pool, lanes, columns, filters, -1)
        by_column = arrays.empty(lanes, self.pool, columns, filters, windows.shape[3])
        blas.product(delta, windows.mT, by_column.swapaxes(0, 1))
        weight, count = out[self.slot].transpose(0, 1, 4, 2, 3), self.pool * columns
        weight[:] = (arrays.ones(count).T @ by_column.reshape(lanes, count, -1)).reshape(weight.shape)

    def backward(self, parts: Parts, kept: Any, delta: NDArray) -> NDArray:
        """The same products, with the filters mirrored. It reads the unpooled delta that `gradient` left."""
        (channels, _, breadth), width, delta, margin = self.image, delta.shape[-1], kept[1], self.broad - 1
        pool, lanes, columns, filters, length = delta.shape
        padded = self.arrays.aligned(lanes, breadth + 2 * self.side + margin, filters, length)
        padded[:, :margin] = padded[:, margin + pool * columns :] = 0
        for phase in range(pool):
            padded[:, margin + phase : margin + pool * columns : pool] = delta[phase]
        matrix = parts[self.slot][..., ::-1].transpose(0, 2, 3, 4, 1).reshape(lanes, 1, -1, self.broad * filters)
        unrolled = self.arrays.aligned(lanes, breadth, matrix.shape[2], length)
        blas.product(matrix, self._windows(padded, self.side, breadth, 1)[0], unrolled)
        return (self.fold @ unrolled.reshape(lanes, breadth, channels, -1, width)).transpose(0, 2, 3, 1, 4)


class Flatten(FusedLayer):
    def forward(self, parts: Parts, x: NDArray, learn: bool) -> tuple[NDArray, Any]:
        return x.reshape(len(x), -1, x.shape[-1]), x

    def backward(self, parts: Parts, kept: Any, delta: NDArray) -> NDArray:
        in_columns = np.empty_like(kept)
        in_columns[:] = delta.reshape(kept.shape)
        return in_columns
