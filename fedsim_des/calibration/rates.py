"""Fit the cost of each kind of operation to measured steps."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares

from fedsim_des.core.operations import Counts

_NOISE = 0.15
"""How far a step's time is expected to lie from the fit, as a logarithm."""


def fit_costs(counts: ArrayLike, seconds: ArrayLike, like: ArrayLike, doubt: ArrayLike = 1.0) -> np.ndarray:
    """The seconds for one operation of each kind. `counts` has a row for each measured step, in the order of `Counts`.

    What the steps leave open keeps the proportions of the costs `like`. `doubt` is how far each kind may stray
    from them, as the logarithm of a factor.
    """
    table, prior = np.asarray(counts, float), np.log(like)

    def errors(unknowns: np.ndarray) -> np.ndarray:
        shift, strays = unknowns[0], unknowns[1:]
        return np.r_[np.log(table @ np.exp(prior + shift + strays) / seconds) / _NOISE, strays / np.asarray(doubt)]

    found = least_squares(errors, np.zeros(1 + len(prior))).x
    return np.exp(prior + found[0] + found[1:])


def device_keys(costs: np.ndarray) -> dict[str, str]:
    """Costs as the keys of a `device`."""
    *kinds, call = costs
    rates = {kind: f"{digits(1e-9 / cost)}GFLOP/s" for kind, cost in zip(Counts._fields, kinds, strict=False)}
    return rates | {"call": f"{digits(call * 1e6)}us"}


def digits(value: float) -> str:
    """Four significant digits, without an exponent."""
    return np.format_float_positional(value, 4, unique=False, fractional=False, trim="-")
