"""The epsilon of the worst-off client, kept up to date at a cost that does not depend on the rounds so far."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_ndtr

ORDERS = np.array([*np.arange(2, 7, 0.5), *np.arange(7, 10, 0.25), *range(10, 21), 24, 28, 32, 40, 48, 64, 128, 256])
"""The orders of Renyi divergence that are tracked."""
KNOTS = 16
"""The library is asked at this many rates in each decade, as an answer takes longer than a small round."""
STEEP = 0.02
"""The highest rate at which it is asked for fractional orders. Above, its series are long and gain a few percent."""
OUTDONE = 25
"""An order cannot be the best if one round costs this much over a lower one's, in the units of `log(1 / delta)`."""
_PADDED = np.array([1.1, *ORDERS, 1024])
"""The library warns if the best order is its first or last, so those two are given no bound."""


@dataclass
class Turns:
    """Who takes part is known, so each sum that a client is in is a Gaussian mechanism on its data."""

    squares: Counter[int] = field(default_factory=Counter)
    """For each client, the sum over sums of the square of its replies in one."""
    most: int = 0

    def charge(self, clients: list[int]) -> None:
        for client, replies in Counter(clients).items():
            self.squares[client] += replies**2
            self.most = max(self.most, self.squares[client])

    def epsilon(self, noise: float, delta: float) -> float:
        return _gaussian_epsilon(math.sqrt(self.most) / noise, delta) if self.most else 0.0


@dataclass
class Draws:
    """A secret Poisson sample. Every client that could have been drawn pays, at that round's rate."""

    spent: NDArray[np.float64]
    """A row of divergences for each client, or one for all."""
    most: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(ORDERS)))

    def charge(self, rows: NDArray[np.intp], rate: float, noise: float) -> None:
        self.spent[rows] = charged = self.spent[rows] + _divergences(rate, noise)
        self.most = np.maximum(self.most, charged.max(0))

    def epsilon(self, delta: float) -> float:
        return _renyi_epsilon(self.most, delta)


@dataclass
class Exposure:
    """The draws of a whole run, from which its epsilon at any noise follows."""

    rounds: dict[float, NDArray[np.int32]] = field(default_factory=dict)
    """For each rate, in how many rounds each row of `Draws` was charged."""

    def note(self, rows: NDArray[np.intp], rate: float, size: int) -> None:
        self.rounds.setdefault(rate, np.zeros(size, np.int32))[rows] += 1

    def epsilon(self, noise: float, delta: float) -> float:
        # In batches: a large fleet has thousands of rates, and one array of them all takes hundreds of megabytes.
        spent = sum(
            np.array([self.rounds[rate] for rate in rates]).T @ [_divergences(rate, noise) for rate in rates]
            for rates in ([*self.rounds][first : first + 128] for first in range(0, len(self.rounds), 128))
        )
        return _renyi_epsilon(np.max(spent, axis=0), delta)


def least_noise(epsilon_at: Callable[[float], float], epsilon: float) -> float | None:
    """The noise, to two parts in a thousand and rounded up, that keeps to `epsilon`. None if no noise does."""

    def excess(log_noise: float) -> float:
        return math.log(max(epsilon_at(math.exp(log_noise)), 1e-12) / epsilon)

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1
        if high > 14:
            return None
    while excess(low) < 0:
        low, high = low - 1, low
    return math.exp(brentq(excess, low, high, xtol=5e-4) + 1e-3)


@lru_cache(4096)
def _gaussian_epsilon(mu: float, delta: float) -> float:
    """Exact, for a sensitivity of `mu` deviations (Balle and Wang 2018). Opacus's form gives up above 500."""

    def excess(epsilon: float) -> float:
        first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
        return math.exp(first) - math.exp(min(second, first)) - delta

    return brentq(excess, 0, mu * (mu / 2 + 40)) if excess(0) > 0 else 0.0


def _renyi_epsilon(divergences: NDArray[np.float64], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    padded = np.concatenate([[np.inf], divergences, [np.inf]])
    return max(0.0, float(get_privacy_spent(orders=_PADDED, rdp=padded, delta=delta)[0]))


@lru_cache(4096)
def _divergences(rate: float, noise: float) -> NDArray[np.float64]:
    """Those of one round. Their moments are convex in the rate, so the chord between two knots bounds them."""
    knot = math.floor(math.log10(rate) * KNOTS + 1e-9)
    low, high = 10 ** (knot / KNOTS), 10 ** ((knot + 1) / KNOTS)
    moments = _log_moments(low, noise)
    if (share := (rate - low) / (high - low)) > 1e-12:
        moments = np.logaddexp(math.log1p(-share) + moments, math.log(share) + _log_moments(high, noise))
    return moments / (ORDERS - 1)


@lru_cache(4096)
def _log_moments(rate: float, noise: float) -> NDArray[np.float64]:
    """Bounds for all orders. They are convex in the order too, and never above those of a rate of 1."""
    from opacus.accountants.analysis.rdp import compute_rdp

    asked: dict[float, float] = {}
    beyond = math.inf
    for order in (ORDERS if rate <= STEEP else ORDERS[ORDERS % 1 == 0]).tolist():
        asked[order] = divergence = compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=order)
        if divergence > beyond:
            break
        beyond = min(beyond, divergence + OUTDONE / (order - 1))
    chords = np.interp(ORDERS, [*asked], [each * (order - 1) for order, each in asked.items()], right=math.inf)
    return np.minimum(chords, ORDERS * (ORDERS - 1) / (2 * noise**2))
