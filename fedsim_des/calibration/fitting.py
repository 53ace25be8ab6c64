"""Small numerical tools for fits that run over all clients at once."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls


def varies(values: np.ndarray) -> bool:
    """Whether values differ enough to show a slope."""
    return bool(values.max() > 1.15 * values.min())


def filled(values: np.ndarray) -> np.ndarray:
    """With the median of its row in place of each NaN, or else 0."""
    rows = np.atleast_2d(values)
    medians = [[np.median(row[~np.isnan(row)]) if (~np.isnan(row)).any() else 0] for row in rows]
    return np.where(np.isnan(rows), medians, rows).reshape(values.shape)


def line(columns: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """An intercept and a slope for each column, none negative, for errors that grow with the time."""
    table = np.c_[np.ones(len(seconds)), columns]
    scales, expected = np.maximum(table.max(axis=0), 1e-12), np.ones(len(seconds))
    for _ in range(3):
        found = nnls(table / scales / expected[:, None], seconds / expected)[0] / scales
        expected = table @ found + 0.01 * seconds.mean() + 1e-9
    return found


def minimum(
    errors: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Many searches at once, each between its bounds: the best place, its error, and the largest error met."""
    shares, columns = np.linspace(0, 1, 6), np.arange(len(low))
    tried = np.array([errors(low + share * (high - low)) for share in shares])
    best, least, step = shares[tried.argmin(axis=0)], tried.min(axis=0), shares[1]
    for _ in range(4):
        step /= 2
        near = np.clip([best, best - step, best + step], 0, 1)
        found = np.array([least, *(errors(low + share * (high - low)) for share in near[1:])])
        best, least = near[found.argmin(axis=0), columns], found.min(axis=0)
    return low + best * (high - low), least, tried[:-1].max(axis=0)
