"""A whole descent of a dense network as one loop, compiled by Numba.

A step of a small model is less arithmetic than one array operation costs to call. So this is the one place where the
descent rule is written a second time, for plain SGD in float32.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64, types
from numpy import float32 as f32
from numpy.typing import NDArray

from fedsim_des.engine.accelerators.compiled import simd, tiles
from fedsim_des.engine.accelerators.compiled.caching import cached_jit
from fedsim_des.engine.accelerators.compiled.simd import LANES, bits_to_exponent, load, store, view, where_below, zeros
from fedsim_des.engine.accelerators.compiled.tiles import OPTIONS, TILE, Rule, backward, copy_row, dots, inner, update

WEIGHT, SHIFT, INPUTS, DELTA = range(4)
"""A layer's matrices. Its bias is one more column of the weight, which meets an input of 1. Delta is (units, rows)."""
_ROUND = 1.5 * 2**23 + 127
"""Adding this rounds to a whole number n, and leaves the exponent of 2**n in the last bits."""


@numba.njit(inline="always")
def _matrix(memory: NDArray, places: NDArray, layer: int, kind: int) -> NDArray:
    start, rows, columns = places[layer, kind, 0], places[layer, kind, 1], places[layer, kind, 2]
    return view(memory, start, rows, columns)


@inner
def _exchange(memory: NDArray, places: NDArray, layers: NDArray, kind: int, vector: NDArray, inward: bool) -> None:
    """Copy a model-sized vector into its padded matrices, or out of them."""
    start = 0
    for layer in range(len(layers)):
        inputs, units, bias = layers[layer, 0], layers[layer, 1], layers[layer, 2]
        padded, weight = _matrix(memory, places, layer, kind), view(vector, start, units, inputs)
        biases = view(vector, start + units * inputs, units, 1)
        target, source = (padded, weight) if inward else (weight, padded)
        for unit in range(units):
            copy_row(target, unit, source, unit, inputs)
            if bias and inward:
                padded[unit, inputs] = biases[unit, 0]
            elif bias:
                biases[unit, 0] = padded[unit, inputs]
        start += units * (inputs + bias)


@inner
def _exp(value: Any) -> Any:
    """`exp` of values up to 0, to float32's last place or so. The floor keeps slow, denormal numbers away."""
    value = where_below(value, -70, -70, value)
    twos = value * 1.442695041 + _ROUND
    rest = value - (twos - _ROUND) * 0.6931471806
    series = 1 / 24 + rest * (1 / 120 + rest * (1 / 720 + rest * (1 / 5040)))
    return (1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * series)))) * bits_to_exponent(twos)


@inner
def _cross_entropy(z: NDArray, units: int, labels: NDArray, count: int, losses: NDArray, tally: bool) -> None:
    """Turn the outputs (units, rows) into the gradient of the mean loss, and give each row's loss if `tally` is set.

    A single output is the log-odds of class 1. The padding below it, which is zero, then stands for class 0.
    """
    binary, classes, share, register = int(units == 1), max(units, 2), f32(1 / max(count, 1)), zeros(LANES)
    for row in range(count if tally else 0):
        losses[0, row] = z[labels[row] ^ binary, row]
    for first in range(0, count, LANES):
        top, odds = load(z, 0, first, register), register
        for unit in range(1, classes):
            value = load(z, unit, first, register)
            top = where_below(top, value, value, top)
        for unit in range(classes):
            value = _exp(load(z, unit, first, register) - top)
            store(z, unit, first, value)
            odds += value
        scale = share / odds
        for unit in range(classes):
            store(z, unit, first, load(z, unit, first, register) * scale)
        if tally:
            store(losses, 0, first, top - load(losses, 0, first, register))
            store(losses, 1, first, odds)
    for row in range(count):
        z[np.uint64(labels[row] ^ binary), row] -= share
    for first in range(0, count * binary, LANES):
        store(z, 1, first, register)
    for row in range(count if tally else 0):
        losses[0, row] += np.log(losses[1, row])


@inner
def _squared_error(z: NDArray, targets: NDArray, sources: NDArray, count: int, losses: NDArray) -> None:
    units = targets.shape[1]
    for row in range(count):
        losses[0, row] = 0
        for unit in range(units):
            error = z[unit, row] - targets[sources[row], unit]
            losses[0, row] += error * error / units
            z[unit, row] = error * f32(2 / (units * count))


@inner
def _forward(memory: NDArray, places: NDArray, layers: NDArray, count: int, own: NDArray, dual: bool) -> None:
    """Each layer's outputs become the next one's inputs, and the last one's lie in its delta."""
    register = zeros(LANES)
    for layer in range(len(layers)):
        weight, inputs = _matrix(memory, places, layer, WEIGHT), _matrix(memory, places, layer, INPUTS)
        units, last = layers[layer, 1], layer == len(layers) - 1
        out = _matrix(memory, places, layer if last else layer + 1, DELTA if last else INPUTS)
        if dual and not layer:
            _look_up(out.T if last else out, weight, own, count, layers[0, 0])
        else:
            left, right = (weight, inputs) if last else (inputs, weight)
            dots(out, left, right, units if last else count, count if last else units)
        for row in range(0 if last else count):
            for first in range(0, units, LANES):
                value = load(out, row, first, register)
                store(out, row, first, where_below(value, 0, 0, value))
            out[row, units] = layers[layer + 1, 2]


@inner
def _look_up(out: NDArray, outputs: NDArray, own: NDArray, count: int, bias_column: int) -> None:
    for unit in range(len(outputs)):
        bias = outputs[unit, bias_column]
        for row in range(count):
            out[row, unit] = outputs[unit, np.uint64(own[row])] + bias


@inner
def _backward(memory: NDArray, places: NDArray, layers: NDArray, count: int, rule: Rule) -> float:
    """Update every layer. If the rule wants it, the gradient's squared norm."""
    norm = 0.0
    for layer in range(len(layers) - 1, -1, -1):
        weight, inputs = _matrix(memory, places, layer, WEIGHT), _matrix(memory, places, layer, INPUTS)
        delta = _delta(memory, places, layer)
        if layer:
            below = _matrix(memory, places, layer - 1, DELTA)
            backward(below, delta.T, weight, inputs, count)
            for row in range(count):
                below[row, layers[layer, 0]] = 0  # The bias's input is no unit.
        norm += update(weight, _matrix(memory, places, layer, SHIFT), delta, inputs, count, rule)
    return norm


@numba.njit(inline="always")
def _delta(memory: NDArray, places: NDArray, layer: int) -> NDArray:
    delta = _matrix(memory, places, layer, DELTA)
    return delta if layer == len(places) - 1 else delta.T


@inner
def _note_moves(moves: NDArray, own: NDArray, delta: NDArray, count: int, factor: Any) -> None:
    for row in range(count):
        for unit in range(moves.shape[1]):
            moves[np.uint64(own[row]), unit] += factor * delta[unit, row]


def _descend(
    layers: NDArray,
    places: NDArray,
    memory: NDArray,
    numbers: NDArray,
    y: NDArray,
    shift: NDArray,
    x: NDArray,
    moves: NDArray,
    classes: NDArray,
    targets: NDArray,
    rows: NDArray,
    positions: NDArray,
    counts: NDArray,
    steps: int,
    lr: float,
    l2: float,
    prox: float,
    tally: bool,
) -> tuple[float, float, float]:
    """Move `y` in place. If `tally` is set, give the mean loss, the mean squared loss and the root mean squared norm.

    The first four arguments are `Offsets.workspace()`. The labels are `classes`, or `targets` if there are none.
    Given `moves` (rows, units), the first layer is in its dual form: `x` is the Gram matrix, and each row's deltas
    are added to `moves`, as they stand after the decay of later steps.
    """
    memory = memory[(64 - np.int64(memory.ctypes.data) % 64) // 4 :]  # On a cache line, so that no load straddles two.
    last, dual, sources, labels = len(layers) - 1, len(moves) > 0, numbers[0], numbers[1]
    batch, z = _matrix(memory, places, 0, INPUTS), _matrix(memory, places, last, DELTA)
    losses = view(memory, len(memory) - 2 * z.shape[1], 2, z.shape[1])
    rule = Rule(f32(lr), f32(l2), f32(prox), len(shift) > 0, tally and not dual)
    _exchange(memory, places, layers, WEIGHT, y, True)
    if rule.shifted:
        _exchange(memory, places, layers, SHIFT, shift, True)
    for row in range(len(batch)):
        batch[row, layers[0, 0]] = layers[0, 2]
    samples, loss, squared, norms = 0, 0.0, 0.0, 0.0
    for step in range(steps):
        count, own = counts[step % len(counts)], positions[min(step, len(positions) - 1)]
        for row in range(count if step < len(positions) else 0):  # Otherwise every step reads the same rows.
            source = sources[row] = rows[np.uint64(own[row])]  # An unsigned index is not checked for its sign.
            labels[row] = classes[np.uint64(source)] if len(classes) else 0
            copy_row(batch, row, x, own[row] if dual else source, x.shape[1])
        _forward(memory, places, layers, count, own, dual)
        if len(classes):
            _cross_entropy(z, layers[last, 1], labels, count, losses, tally)
        else:
            _squared_error(z, targets, sources, count, losses)
        for row in range(count if tally else 0):
            loss, squared = loss + losses[0, row], squared + losses[0, row] ** 2
        samples, norms = samples + count, norms + _backward(memory, places, layers, count, rule)
        if dual:
            decay = (1 - lr * (l2 + prox)) ** (steps - 1 - step)
            _note_moves(moves, own, _delta(memory, places, 0), count, f32(-lr * decay))
    _exchange(memory, places, layers, WEIGHT, y, False)
    return loss / max(samples, 1), squared / max(samples, 1), np.sqrt(norms / max(steps, 1))


class Offsets:
    """Where each layer's matrices lie, for layers of (inputs, units, bias) and batches of up to `width` rows."""

    def __init__(self, layers: Sequence[tuple[int, int, bool]], width: int) -> None:
        rows, shapes = _padded(width, TILE), []
        for inputs, units, _ in layers:
            weight = _padded(units, TILE), _padded(inputs + 1, LANES)
            shapes.append([weight, weight, (rows, weight[1]), (rows, _padded(units + 1, LANES))])
        shapes[-1][DELTA] = weight[0], _padded(width, LANES)
        sizes = np.prod(shapes, 2, keepdims=True)
        self.places = np.concatenate([sizes.cumsum().reshape(sizes.shape) - sizes, shapes], 2)
        self.layers, self.width = np.array(layers, np.int64), width
        self.size = int(sizes.sum()) + 16 + 2 * _padded(width, LANES)
        """With room to align the start, and for two rows of losses at the end."""

    def workspace(self) -> tuple[NDArray, ...]:
        return self.layers, self.places, np.zeros(self.size, f32), np.empty((2, self.width), np.int64)


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _read(kind: Any, dimensions: int) -> Any:
    return types.Array(kind, dimensions, "C", readonly=True)


descend = cached_jit(_descend, (simd, tiles), nogil=True, **OPTIONS)
# One signature, so that read-only data is no reason to compile again.
descend.compile(
    (
        *(_read(int64, 2), _read(int64, 3), float32[::1], int64[:, ::1]),
        *(float32[::1], _read(float32, 1), _read(float32, 2), float32[:, ::1]),
        *(_read(int64, 1), _read(float32, 2), _read(int64, 1), _read(int64, 2), _read(int64, 1)),
        *(int64, float64, float64, float64, types.boolean),
    )
)
descend.disable_compile()
