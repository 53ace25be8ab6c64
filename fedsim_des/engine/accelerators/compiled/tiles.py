"""The matrix products of a dense layer on one minibatch, for compiled code.

BLAS would first copy such small matrices into its own layout, and would leave the update to a further pass. Here each
tile of a result stays in registers until it is final. Matrices are padded with zeros to whole tiles: rows to a multiple
of `TILE`, and columns to one of `LANES`.
"""

from typing import Any, NamedTuple

import numba
from numpy.typing import NDArray

from fedsim_des.engine.accelerators.compiled.simd import (
    GROUP,
    LANES,
    STRIP,
    load,
    load_group,
    register_sums,
    store,
    total,
    where_below,
    zeros,
)

TILE = 4
OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
"""Compiled code here allocates nothing, so it need not count references, which would take a third of a small step."""
inner = numba.njit(**OPTIONS | {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True})
"""For functions that only compiled code calls."""


class Rule(NamedTuple):
    """`y -= lr * (gradient + (l2 + prox) * y + shift)`."""

    lr: Any
    l2: Any
    prox: Any
    shifted: bool
    wants_norm: bool


@inner
def copy_row(target: NDArray, row: int, source: NDArray, source_row: int, length: int) -> None:
    if length < LANES:
        for column in range(length):
            target[row, column] = source[source_row, column]
        return
    register, last = zeros(LANES), length - LANES
    store(target, row, last, load(source, source_row, last, register))
    for column in range(0, last, LANES):
        store(target, row, column, load(source, source_row, column, register))


@inner
def dots(out: NDArray, left: NDArray, right: NDArray, rows: int, columns: int) -> None:
    """`out[:rows, :columns] = left @ right.T`."""
    register = zeros(LANES)
    for j in range(0, columns, GROUP):
        for i in range(0, rows, TILE):
            a = b = c = d = zeros(STRIP)
            for k in range(0, left.shape[1], LANES):
                group = load_group(right, j, k)
                a += load(left, i, k, register) * group
                b += load(left, i + 1, k, register) * group
                c += load(left, i + 2, k, register) * group
                d += load(left, i + 3, k, register) * group
            sums = register_sums((a, b, c, d))
            for row in range(TILE):
                store(out, i + row, j, sums[row])


@inner
def _tile(left: NDArray, right: NDArray, i: int, j: int, depth: int, zero: Any) -> Any:
    """`left[i : i + TILE, :depth] @ right[:depth, j:]`, as wide as `zero`."""
    a = b = c = d = zero
    single = zeros(1)
    for k in range(depth):
        row = load(right, k, j, zero)
        a += load(left, i, k, single) * row
        b += load(left, i + 1, k, single) * row
        c += load(left, i + 2, k, single) * row
        d += load(left, i + 3, k, single) * row
    return a, b, c, d


@inner
def backward(out: NDArray, delta: NDArray, weight: NDArray, inputs: NDArray, rows: int) -> None:
    """`out = delta @ weight` where the `inputs`, which came from a ReLU, are positive, and zero elsewhere."""
    whole = weight.shape[1] // STRIP * STRIP
    for j in range(0, whole, STRIP):
        _backward(out, delta, weight, inputs, rows, j, zeros(STRIP))
    for j in range(whole, weight.shape[1], LANES):
        _backward(out, delta, weight, inputs, rows, j, zeros(LANES))


@inner
def _backward(out: NDArray, delta: NDArray, weight: NDArray, inputs: NDArray, rows: int, j: int, zero: Any) -> None:
    for i in range(0, rows, TILE):
        tile = _tile(delta, weight, i, j, len(weight), zero)
        for row in range(TILE):
            store(out, i + row, j, where_below(zero, load(inputs, i + row, j, zero), tile[row], zero))


@inner
def update(weight: NDArray, shift: NDArray, delta: NDArray, inputs: NDArray, rows: int, rule: Rule) -> float:
    """A step with the gradient `delta @ inputs`. If wanted, the squared norm of that plus `l2 * weight`."""
    norm, whole = 0.0, weight.shape[1] // STRIP * STRIP
    for i in range(0, len(weight), TILE):
        for j in range(0, whole, STRIP):
            norm += _step(weight, shift, _tile(delta, inputs, i, j, rows, zeros(STRIP)), i, j, rule)
        for j in range(whole, weight.shape[1], LANES):
            norm += _step(weight, shift, _tile(delta, inputs, i, j, rows, zeros(LANES)), i, j, rule)
    return norm


@inner
def _step(weight: NDArray, shift: NDArray, tile: Any, i: int, j: int, rule: Rule) -> float:
    norm, like = 0.0, tile[0]
    if rule.wants_norm:
        a = tile[0] + rule.l2 * load(weight, i, j, like)
        b = tile[1] + rule.l2 * load(weight, i + 1, j, like)
        c = tile[2] + rule.l2 * load(weight, i + 2, j, like)
        d = tile[3] + rule.l2 * load(weight, i + 3, j, like)
        norm = total(a * a + b * b + c * c + d * d)
    for row in range(TILE):
        y = load(weight, i + row, j, like)
        bracket = tile[row] + (rule.l2 + rule.prox) * y
        if rule.shifted:
            bracket += load(shift, i + row, j, like)
        store(weight, i + row, j, y - rule.lr * bracket)
    return norm
