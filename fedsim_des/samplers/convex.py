"""P4, the paper's way to P3: fix the mean job time M, solve a convex problem, and scan M. It also takes limits on q."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedsim_des.samplers.draws import Floats
from fedsim_des.samplers.optimal import bound, checked, closed_form, variance

POINTS, ZOOMS = 7, 6
"""The scan tries so many values of M, and so often closes in on the best one."""


class InfeasibleError(ValueError):
    """No q meets the limits."""


def scan(
    times: ArrayLike,
    importance: ArrayLike,
    c: float,
    most_variance: float = np.inf,
    *,
    floor: ArrayLike = 0.0,
    cap: ArrayLike = 1.0,
    limits: Sequence[tuple[ArrayLike, float]] = (),
) -> Floats:
    """The solution of P3 with `floor <= q <= cap`, and `q @ amounts <= most` for each pair in `limits`.

    S(q) is kept within `most_variance`, or as low as the other limits allow.
    """
    times, importance = checked(times, importance, c)
    problem, base = _compiled(len(times), len(limits)), closed_form(importance)
    given = problem.param_dict
    given["base"].value = base
    given["floor"].value, given["cap"].value = np.divide(floor, base), np.divide(cap, base)
    for index, (amounts, most) in enumerate(limits):
        given[f"limit {index}"].value = np.multiply(base / most, amounts)

    def at(mean_time: float) -> tuple[float, float, Floats]:
        given["times"].value = base * times / mean_time
        if (tilt := _minimiser(problem)) is None:
            return np.inf, mean_time, base
        q = base * tilt / (base @ tilt)
        tame = mean_time == times.max() or variance(q, importance) <= most_variance
        return bound(q, times, importance, c) if tame else np.inf, mean_time, q

    value, _, q = at(times.max())
    if value == np.inf:
        raise InfeasibleError("no q meets these limits")
    # That q has the least variance, so a longer mean time than its own cannot pay.
    low, high = times.min(), float(q @ times)
    found = [(value, high, q)]
    for _ in range(ZOOMS if high > low * (1 + 1e-6) else 0):
        found += map(at, np.geomspace(low, high, POINTS)[1:-1])
        centre, step = min(found, key=lambda trial: trial[0])[1], (high / low) ** (1 / (POINTS - 1))
        low, high = max(centre / step, low), min(centre * step, high)
    return min(found, key=lambda trial: trial[0])[2]


@lru_cache(4)
def _compiled(clients: int, limits: int) -> Any:
    """P4 over `q / base`, which is near 1 however unequal the clients are. cvxpy compiles it on its first solve."""
    import cvxpy as cp

    tilt, base = cp.Variable(clients), cp.Parameter(clients, "base", nonneg=True)
    rows = [cp.Parameter(clients, name) for name in ("times", *(f"limit {index}" for index in range(limits)))]
    box = [tilt >= cp.Parameter(clients, "floor"), tilt <= cp.Parameter(clients, "cap")]
    return cp.Problem(
        cp.Minimize(base @ cp.inv_pos(tilt)), [base @ tilt == 1, *box, *(row @ tilt <= 1 for row in rows)]
    )


def _minimiser(problem: Any) -> Floats | None:
    import cvxpy as cp

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            # No warm start: an answer must not depend on what the process solved before.
            problem.solve(cp.CLARABEL, warm_start=False, enforce_dpp=True)
        except cp.SolverError:
            return None
    return problem.variables()[0].value if problem.status == cp.OPTIMAL else None
