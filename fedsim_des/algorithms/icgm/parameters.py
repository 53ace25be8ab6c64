"""I-CGM's parameters: by hand, or from the problem's constants, which are given or measured."""

import math
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.algorithms.icgm.constants import Constants, measure
from fedsim_des.algorithms.icgm.solvers import GeometricSolver, LocalSolver
from fedsim_des.algorithms.shared.polls import Poll
from fedsim_des.core.options import Probability
from fedsim_des.core.work import Vector
from fedsim_des.federation.records import Selection

NAMES = ("smoothness", "delegate_dissimilarity", "dissimilarity")
MOST_STEPS = 100
"""The longest mean solve that the practical rule suggests."""
GROWTH = 4
"""The factor between the rounds of scheduled measurements."""


class Parameters(NamedTuple):
    prox: float
    smoothness: float
    beta: float
    mean_steps: float
    """What the rule suggests for a local solve."""


class ParameterRule(Algorithm):
    """Whatever is not given follows from a rule, with `s = delta sqrt(n (n - m) / (n - 1)) / m`."""

    prox: float | None = Field(None, ge=0)
    """lambda, the weight of the proximal term."""
    beta: Probability | None = None
    """The weight of the unbiased estimate in a recursive estimator."""
    local_steps: LocalSolver = "geometric"  # type: ignore[assignment]
    """A number, or `{kind: geometric, mean: 20}`."""
    parameters: Literal["practical", "theorem"] = "practical"
    """The rule for those three. `practical`: `prox = Delta_1 + s`, `beta = m / n`, and `1 + 2 L_1 / prox` steps on
    average, at most 100. `theorem`: `prox = 3 Delta_1 + 113 s`, `beta = m / (112 n)`, and
    `8 (L_1 + prox) / (prox - Delta_1)` steps."""
    smoothness: float | None = Field(None, gt=0)
    """L_1, the Lipschitz constant of the delegate's gradient. A constant that is needed and not given is measured."""
    delegate_dissimilarity: float | None = Field(None, ge=0)
    """Delta_1, the Lipschitz constant of the gradient of `f - f_1`."""
    dissimilarity: float | None = Field(None, ge=0)
    """delta, its root mean square over all clients."""

    def reads_numbers(self) -> bool:
        return self.smoothness is None or self._lacks_similarity

    @property
    def _lacks_similarity(self) -> bool:
        if self.prox is None:
            return self.delegate_dissimilarity is None or self.dissimilarity is None
        open_ended = isinstance(self.local_steps, GeometricSolver) and self.local_steps.mean is None
        return self.parameters == "theorem" and open_ended and self.delegate_dissimilarity is None

    async def keep_measured(self, known: Constants, x: Vector, g: Vector, solvers: Selection, poll: Poll) -> bool:
        """Measure on each new solver, when g has doubled, and ever more rarely besides. False if nobody replied."""
        if not self.reads_numbers():
            return True
        fed, slope = poll.fed, float(np.linalg.norm(g))
        scheduled = fed.round >= known.next_round
        if not scheduled and slope <= 2 * known.slope and known.probed >= set(solvers.distinct()):
            return True
        if (found := await measure(x, g, solvers, poll, self._lacks_similarity)) is None:
            return False
        # A measurement can miss the worst direction, so constants fall slowly, and only while g does.
        falls = scheduled and slope < known.slope
        for name in NAMES:
            setattr(known, name, max(getattr(known, name) / (2 if falls else 1), getattr(found, name)))
        known.probed, known.slope = found.probed if falls else known.probed | found.probed, slope
        if scheduled:
            known.next_round = max(2, GROWTH * fed.round)
        prox, _, beta, steps = self.settle(known, poll)
        constants = dict(zip(NAMES, self._constants(known), strict=True))
        fed.record("parameters", **constants, prox=prox, beta=beta, mean_steps=steps)
        return True

    def settle(self, known: Constants, poll: Poll) -> Parameters:
        """The values to use: those given, and the rule's for the rest."""
        smoothness, gap, delta = self._constants(known)
        n, m = poll.members, min(poll.cohort, poll.members)
        s = delta * math.sqrt(n * (n - m) / max(1, n - 1)) / m
        theorem = self.parameters == "theorem"
        prox = (3 * gap + 113 * s if theorem else gap + s) if self.prox is None else self.prox
        beta = m / n / (112 if theorem else 1) if self.beta is None else self.beta
        if theorem and prox > gap:
            steps = 8 * (smoothness + prox) / (prox - gap)
        else:
            steps = min(MOST_STEPS, 1 + 2 * smoothness / prox) if prox else MOST_STEPS
        # Where the probes met no curvature at all, any rate is as good as another.
        return Parameters(prox, smoothness or 1.0, beta, steps)

    def _constants(self, known: Constants) -> list[float]:
        return [getattr(known if getattr(self, name) is None else self, name) for name in NAMES]
