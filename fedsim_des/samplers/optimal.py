"""The mathematics of Luo, Xiao, Wang, Huang and Tassiulas, "Tackling System and Statistical Heterogeneity for
Federated Learning with Adaptive Client Sampling" (INFOCOM 2022).

Each argument but `c` has an entry per client: `q` the sampling probabilities, `times` the job times t_i, and
`importance` the products p_i G_i of data share and gradient norm. The rounds to a target are bounded by a multiple of
`S(q) + c`, so the best q minimises a round's time times that.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fedsim_des.samplers.draws import Floats

Solver = Callable[[Floats, Floats, float, float], Floats]
"""A function with the arguments of `solve`."""


def round_time(q: ArrayLike, times: ArrayLike, draws: int = 1) -> float:
    """The expected time of the slowest of `draws` independent draws. One draw gives the surrogate `sum q_i t_i`."""
    order = np.argsort(times)
    return float(np.diff(np.cumsum(np.asarray(q)[order]) ** draws, prepend=0) @ np.asarray(times)[order])


def variance(q: ArrayLike, importance: ArrayLike) -> float:
    """`S(q) = sum (p_i G_i)^2 / q_i`."""
    return float(np.sum(np.square(importance) / q))


def bound(q: ArrayLike, times: ArrayLike, importance: ArrayLike, c: float, draws: int = 1) -> float:
    """The bound on the time to a target, but for a constant factor. With one draw it is the objective of P3."""
    return round_time(q, times, draws) * (variance(q, importance) + c)


def closed_form(importance: ArrayLike, times: ArrayLike = 1.0) -> Floats:
    """q in proportion to `p_i G_i / sqrt(t_i)`: the optimum for c = 0, and with equal times for any c."""
    q = np.divide(importance, np.sqrt(times))
    return q / q.sum()


def solve(times: ArrayLike, importance: ArrayLike, c: float, most_variance: float = np.inf) -> Floats:
    """The exact solution of P3: q in proportion to `p_i G_i / sqrt(t_i - v)`.

    With Z(v) the sum of those terms, v is the one root of `v Z(v)^2 = c` in [0, min t). If S(q) would then exceed
    `most_variance`, v is lowered until it does not, which solves P3 under that limit.
    """
    from scipy.optimize import brentq

    times, importance = checked(times, importance, c)
    least, leader = times.min(), importance[times.argmin()] ** 2
    lag = times / least - 1

    # The unknown is log(1 - v / min t), as v itself can come within rounding of min t.
    def excess(log_gap: float) -> float:
        return -np.expm1(log_gap) * (importance @ (lag + np.exp(log_gap)) ** -0.5) ** 2 - c

    def surplus(log_gap: float) -> float:
        roots = np.sqrt(lag + np.exp(log_gap))
        return (importance @ roots) * (importance @ (1 / roots)) - most_variance

    log_gap = brentq(excess, np.log(leader / (leader + c)) - 1, 0) if c else 0
    if surplus(log_gap) > 0:
        flat = np.log1p(lag.max()) + 20
        log_gap = brentq(surplus, log_gap, flat) if surplus(flat) < 0 else flat
    return closed_form(importance, lag + np.exp(log_gap))


def solve_for_slowest(
    times: ArrayLike, importance: ArrayLike, c: float, draws: int, most_variance: float = np.inf, solver: Solver = solve
) -> Floats:
    """A local minimum of the bound with the exact round time in place of the surrogate.

    That time is concave in q, so its tangent lies above it, and solving P3 for the tangent never raises the bound.
    """
    times, importance = checked(times, importance, c)
    order = np.argsort(times)
    rises, tangent = np.diff(times[order], prepend=0), np.empty_like(times)
    q, best = solver(np.ones_like(times), importance, 0, most_variance), np.inf
    for _ in range(100):
        below = np.cumsum(q[order]) - q[order]
        tangent[order] = np.cumsum(rises * draws * below ** (draws - 1))
        expected = float(rises @ (1 - below**draws))
        if (value := expected * (variance(q, importance) + c)) > best * (1 - 1e-4):
            break
        best = value
        q = solver(np.maximum(tangent + expected - q @ tangent, times), importance, c, most_variance)
    return q


def estimate_c(shares: ArrayLike, norms: ArrayLike, uniform: ArrayLike, weighted: ArrayLike) -> Floats:
    """c at each loss level, from the rounds that the `uniform` and the `weighted` pilot took to reach it.

    It is NaN where they tie, and can be negative.
    """
    importance, uniform, weighted = np.multiply(shares, norms), np.asarray(uniform), np.asarray(weighted)
    a_uniform, a_weighted = variance(1 / len(importance), importance), variance(shares, importance)
    return (weighted * a_uniform - uniform * a_weighted) / np.where(uniform == weighted, np.nan, uniform - weighted)


def checked(times: ArrayLike, importance: ArrayLike, c: float) -> tuple[Floats, Floats]:
    """The arguments of a solver as arrays, or a ValueError."""
    times, importance = np.asarray(times, float), np.asarray(importance, float)
    if times.ndim != 1 or times.shape != importance.shape or not len(times):
        raise ValueError("times and importance need one entry for each client")
    if not (np.isfinite(times) & np.isfinite(importance) & (times > 0) & (importance > 0)).all():
        raise ValueError("times and importance must be finite and above zero: leave out clients that hold no data")
    if not 0 <= c < np.inf:
        raise ValueError(f"c must be finite and not negative, not {c}")
    return times, importance
