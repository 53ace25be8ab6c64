"""What keeps adaptive sampling from being slower than sampling that ignores time.

The constants are in units of the least variance that any q has, `(sum p_i G_i)^2`.
"""

import numpy as np

from fedsim_des.samplers import optimal
from fedsim_des.samplers.draws import Floats

C_RANGE = (2.0, 32.0)
"""An estimate of c is held within this. With no estimate, c is its geometric middle."""
MOST_VARIANCE = 4.0
"""The limit on S(q)."""


def pooled(estimates: Floats, guard: bool) -> float:
    """One c from those of several loss levels, or NaN. The paper's mean is at the mercy of one near tie."""
    valid = estimates[estimates >= (0 if guard else -np.inf)]
    return float((np.median if guard else np.mean)(valid)) if len(valid) else np.nan


def usable_c(estimate: float, importance: Floats, guard: bool) -> float:
    """The c to solve with."""
    if not guard:
        return float(np.fmax(estimate, 0))
    low, high = np.multiply(C_RANGE, importance.sum() ** 2)
    return float(np.clip(estimate, low, high) if estimate >= 0 else np.sqrt(low * high))


def most_variance(importance: Floats) -> float:
    return MOST_VARIANCE * importance.sum() ** 2


def is_safe(q: Floats, times: Floats, importance: Floats, c: float, draws: int) -> bool:
    """Whether q has a bounded variance, and beats the statistical distribution on the exact round time.

    The surrogate rewards piling onto one very fast client, though the round still waits for the other draws, whose
    weights explode.
    """
    own, neutral = (optimal.bound(each, times, importance, c, draws) for each in (q, optimal.closed_form(importance)))
    return own <= neutral * (1 + 1e-9) and optimal.variance(q, importance) <= most_variance(importance)
