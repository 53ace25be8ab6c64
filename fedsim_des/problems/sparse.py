"""Wide data that is mostly zeros, held by its non-zeros."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_VALUES, LEAST_FEATURES, MOST_DENSITY = 2**24, 2000, 0.05
"""Data that is smaller, narrower or fuller than this is quicker as a dense array."""


def is_sparse(x: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices, without importing them."""
    return hasattr(x, "tocsr")


def stays_sparse(x: Any) -> bool:
    values = math.prod(x.shape)
    return is_sparse(x) and values > LEAST_VALUES and x.shape[1] >= LEAST_FEATURES and x.nnz < MOST_DENSITY * values


def as_csr(x: Any) -> Any:
    """A checked copy, in which each row names a column at most once."""
    from scipy.sparse import csr_array

    if x.ndim != 2:
        raise ValueError(f"a sparse array must have rows and features, and this has shape {x.shape}")
    if hasattr(x, "check_format"):  # SciPy's compiled code checks no bounds.
        x.check_format(full_check=True)
    matrix = csr_array(x, copy=True)
    matrix.sum_duplicates()
    return matrix


class SparseRows:
    """Stands in for an array of samples. Indexing it by rows makes just those rows dense."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype
        self.nbytes = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | NDArray) -> NDArray:
        if isinstance(rows, slice):
            return self.matrix[rows].toarray()
        return self.matrix[np.ravel(rows)].toarray().reshape(*np.shape(rows), self.shape[1])
