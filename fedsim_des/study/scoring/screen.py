"""Showing from a sample of rows that a model misses the target, which spares most rounds a whole evaluation.

A row's error is its loss, or one less its accuracy. The errors of the last model that was scored on every row are
known. A new model is scored on rows drawn at random, more often where those errors were large, and each draw gives an
unbiased estimate of its mean error that cannot fall below a known floor. Betting on each draw that the mean is above
the target's makes a fortune whose expectation is at most 1 if it is not. So by Ville's inequality a model that meets
the target is passed over with a chance of at most 1 / ODDS, however the errors are distributed.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.streams import stream
from fedsim_des.core.target import Target
from fedsim_des.engine.task import BY_ROW
from fedsim_des.federation.records import Model
from fedsim_des.federation.requests import Score
from fedsim_des.problems.instance import Instance, Split

ODDS = 1e6
STAKES = np.array([0.02, 0.06, 0.2, 0.5, 0.9])[:, None]
"""The shares of its fortune that each of five bettors stakes on every draw."""
FEWEST, MOST = 32, 2**14
"""The sizes of a sample. It doubles between them, and is at most half of the split."""
_WON = math.log(ODDS * len(STAKES))


@dataclass
class Subsample:
    """Rows in the order drawn, and what a reference model scored."""

    rows: NDArray[np.int64]
    errors: NDArray[np.float64]
    mean: float
    """The reference's error on the whole split."""
    size: int
    """How many of the rows the next model is tried on first."""


class Screen:
    def __init__(self, target: Target, instance: Instance, seed: int) -> None:
        self.instance, self.seed = instance, seed
        name, _, score = target.metric.partition("_")
        self.split: Split = getattr(instance, name)
        self.of_accuracy = score == "accuracy"
        self.allowed = max(0, 1 - target.threshold if self.of_accuracy else target.threshold)
        self.asked, self.asked_of_sample = target.metric + BY_ROW, f"test_{score}{BY_ROW}"
        self.most = min(MOST, len(self.split.rows) // 2)
        self._drawn: tuple[Subsample | None, dict[int, Instance]] = None, {}

    @classmethod
    def of(cls, target: Target, instance: Instance, seed: int) -> "Screen | None":
        """None unless the target is to lower a mean of errors, over enough rows."""
        name, _, score = target.metric.partition("_")
        if score != ("accuracy" if target.rises else "loss") or instance.task == "quadratic":
            return None
        return cls(target, instance, seed) if len(getattr(instance, name).rows) >= 8 * FEWEST else None

    def draw(self, scored: tuple[NDArray, NDArray] | None, round: int) -> Subsample | None:
        """A sample to try the next models on, given one model's score and weight for each row; None if none helps."""
        if scored is None:
            return None
        errors, weights = self._errors(scored[0]), scored[1]
        mean = float(weights @ errors)
        if not (errors.min() >= 0 and self.allowed < mean < math.inf):
            return None
        # What it takes if nothing has changed.
        size = _sample_size(math.log1p(STAKES.max() * (mean - self.allowed) / (mean + self.allowed)))
        if size > self.most:
            return None
        chances = np.cumsum(weights * (errors + mean))
        drawn = np.searchsorted(chances, stream(self.seed, "screen", round).random(self.most) * chances[-1])
        return Subsample(self.split.rows[drawn], errors[drawn], mean, size)

    async def rules_out(self, model: Model, sample: Subsample) -> bool:
        """True if the model surely misses the target. False means only that the sample cannot tell."""
        size = sample.size
        while size <= self.most:
            (scores,) = await Score([(self._part(sample, size), model.x, model.buffers)], (self.asked_of_sample,))
            errors, mean = self._errors(scores[self.asked_of_sample][0]), sample.mean
            if not errors.min() >= 0:
                return False
            # The estimate of the mean error is this less `mean`.
            draws = 2 * mean * (errors + mean) / (sample.errors[:size] + mean)
            fortune = float(np.log1p(STAKES * (draws / (self.allowed + mean) - 1)).sum(1).max())
            needed = _sample_size(fortune / size)
            if fortune >= _WON:
                sample.size = min(size, needed)
                return True
            size = min(max(2 * size, needed), 4 * size)  # A small sample says little of what is needed.
        return False

    def _errors(self, scores: NDArray) -> NDArray[np.float64]:
        return 1 - scores if self.of_accuracy else scores

    def _part(self, sample: Subsample, size: int) -> Instance:
        """The first rows of a sample, as the test split of an instance that is kept, so the engine prepares it once."""
        if self._drawn[0] is not sample:
            self._drawn = sample, {}
        parts = self._drawn[1]
        if size not in parts:
            parts[size] = replace(self.instance, test=replace(self.split, rows=sample.rows[:size]))
        return parts[size]


def _sample_size(gain: float) -> int:
    """The draws that win the bet with some to spare, if each adds `gain` to the logarithm of the fortune."""
    needed = 1.2 * _WON / gain if gain > _WON / MOST else 2 * MOST
    return 2 ** math.ceil(math.log2(max(FEWEST, needed)))
