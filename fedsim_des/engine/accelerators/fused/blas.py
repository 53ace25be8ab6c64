"""Matrix products on the host, cut to the sizes at which OpenBLAS is quickest.

With AVX-512 it multiplies small matrices where they lie. Larger ones it first copies into its own layout, which
takes as long as the arithmetic when one side is only a minibatch wide. So such products are cut into small tiles.
"""

from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

_SMALL = 100**3
"""OpenBLAS's limit on the multiplications of a small product."""
_SMALL_DOTS = 1200
"""Its limit on the size of the result, when both factors are read along the summed axis."""
_NARROW = 64


@cache
def has_small_kernels() -> bool:
    kernels = {library["architecture"] for library in ThreadpoolController().select(internal_api="openblas").info()}
    return bool(kernels) and kernels <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


@lru_cache(maxsize=1024)
def _tile(rows: int, inner: int, columns: int, dots: bool) -> int:
    """How many rows of the result to compute at a time."""
    if min(inner, columns) <= 1 or not has_small_kernels():
        return rows
    most = min(_SMALL // (inner * columns), _SMALL_DOTS // columns if dots else rows)
    if not 8 <= most < rows:
        return rows
    return next((size for size in range(most, most // 2, -1) if rows % size == 0), most)


def product(a: NDArray, b: NDArray, out: NDArray) -> NDArray:
    """`out[:] = a @ b`, for stacks of matrices."""
    rows, columns, inner = out.shape[-2], out.shape[-1], a.shape[-1]
    if columns > _NARROW:
        return product(b.mT, a.mT, out.mT).mT if rows <= _NARROW else np.matmul(a, b, out)
    tile = _tile(rows, inner, columns, a.strides[-1] == b.strides[-2])
    if tile == rows:
        return np.matmul(a, b, out)
    whole = rows - rows % tile
    tiles = a[..., :whole, :].reshape(*a.shape[:-2], -1, tile, inner)
    np.matmul(tiles, b[..., None, :, :], out[..., :whole, :].reshape(*out.shape[:-2], -1, tile, columns))
    if whole < rows:
        np.matmul(a[..., whole:, :], b, out[..., whole:, :])
    return out
