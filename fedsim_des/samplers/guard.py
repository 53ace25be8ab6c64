"""What keeps adaptive sampling from being slower than sampling that ignores time."""

import numpy as np

from fedsim_des.samplers import optimal
from fedsim_des.samplers.draws import Floats

C_RANGE = (0.3, 1.0)
"""Limits on an estimated c, in units of the least variance, `(sum p_i G_i)^2`."""
MOST_VARIANCE = 3.0
"""The limit on S(q), in the same units."""


def usable_c(estimate: float, importance: Floats, guard: bool) -> float:
    """The c to solve with. The estimate is NaN if there was no pilot, or the pilots tied."""
    if not guard:
        return float(np.fmax(estimate, 0))
    low, high = np.multiply(C_RANGE, importance.sum() ** 2)
    return float(np.clip(estimate, low, high) if np.isfinite(estimate) else np.sqrt(low * high))


def guarded(q: Floats, times: Floats, importance: Floats, c: float, draws: int) -> Floats:
    """`q`, or else the best safe blend of it with the statistical distribution.

    The surrogate rewards piling onto one very fast client, though the round still waits for the other draws, whose
    weights explode. So q must beat the statistical distribution on the exact round time, with a bounded variance.
    """
    neutral = optimal.closed_form(importance)

    def cost(q: Floats) -> float:
        tame = optimal.variance(q, importance) <= MOST_VARIANCE * importance.sum() ** 2
        return optimal.bound(q, times, importance, c, draws) if tame else np.inf

    if cost(q) <= cost(neutral):
        return q
    return min((q + share * (neutral - q) for share in np.linspace(0.1, 1, 10)), key=cost)
