"""Measuring a problem's smoothness and similarity through ordinary, charged contacts."""

import math
from dataclasses import dataclass, field

import numpy as np

from fedsim_des.algorithms.shared.polls import Poll, ask_random
from fedsim_des.core.work import Gradient, Vector
from fedsim_des.federation.records import Reply, Selection

POWER_STEPS = 4
"""Contacts with the delegate. A local step is stable up to twice the smoothness found, so a few are enough."""
WITNESSES = 8
"""The fewest clients that the similarity is measured on."""
SHORTEST = 0.01
"""The shortest probe, over the model's norm. Below it, rounding and kinks would pass for curvature."""


@dataclass
class Constants:
    """Each is a ratio of a gradient's change to the model's, in the directions tried, so it is a lower bound."""

    smoothness: float = 0.0
    """L_1: of the delegate's gradient."""
    delegate_dissimilarity: float = 0.0
    """Delta_1: of its difference from the objective's."""
    dissimilarity: float = 0.0
    """delta: the root mean square of that over all clients."""
    probed: set[int] = field(default_factory=set)
    """The delegates and stand-ins that these hold for."""
    next_round: int = 0
    """When they are measured again, at the latest."""
    slope: float = math.inf
    """The norm of g when they were last measured."""


async def measure(x: Vector, g: Vector, solvers: Selection, poll: Poll, similarity: bool) -> Constants | None:
    """Power iteration on the solvers, from -g; then random contacts along -g and the direction found.

    None if the solvers do not answer the first probe. Later probes that are lost are made again, a few times.
    """
    floor = SHORTEST * max(1.0, _norm(x))
    descent = _unit(-g if g.any() else np.ones_like(g))
    direction, reach, answered = descent, 10 * floor, 0
    for _ in range(3 * POWER_STEPS):
        probe = Gradient((x, x + reach * direction, x + reach * descent), lossless=True)
        if replies := await poll.fed.ask(solvers, probe):
            own, length, answered = replies, reach, answered + 1
            sharpest = max((reply.gradients[1] - reply.gradients[0] for reply in own), key=_norm)
            if 0 < (smoothness := _norm(sharpest) / length) < math.inf:
                # Probe as far as a gradient step would go.
                direction, reach = _unit(sharpest), min(max(floor, _norm(g) / smoothness), 100 * reach)
        if answered in (0, POWER_STEPS):
            break
    if not answered:
        return None
    gap, delta = await _similarity(own, length, poll) if similarity else (0.0, 0.0)
    return Constants(smoothness, gap, delta, set(solvers.distinct()))


async def _similarity(own: list[Reply], length: float, poll: Poll) -> tuple[float, float]:
    """Delta_1 and delta, from random clients' answers to the probe that the solvers gave `own` for."""
    fed, witnesses = poll.fed, []
    for _ in range(math.ceil(min(WITNESSES, poll.members) / poll.cohort)):
        witnesses += await ask_random(fed, poll.cohort, own[0].work)
    shares, gaps, variances = fed.shares[[reply.client for reply in witnesses]], [0.0], [0.0]
    for point in (1, 2):
        changes = _changes(witnesses, point) / length
        mean = shares @ changes / shares.sum()
        gaps += map(_norm, _changes(own, point) / length - mean)
        # The estimators see n p_i f_i. The server knows every p_i, so their spread needs no sampling.
        squares = poll.members * (fed.shares @ fed.shares) * np.average((changes**2).sum(1), weights=shares)
        variances.append(squares - mean @ mean)
    return max(gaps), math.sqrt(max(variances))


def _changes(replies: list[Reply], point: int) -> Vector:
    return np.array([reply.gradients[point] - reply.gradients[0] for reply in replies], float)


def _norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector.astype(float)))


def _unit(vector: Vector) -> Vector:
    return vector / _norm(vector)
