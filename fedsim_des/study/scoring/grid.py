"""Which of a run's models get a row in the metrics table."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fedsim_des.core.units import Quantity
from fedsim_des.federation.budget import ROUNDING, Totals
from fedsim_des.problems.instance import Instance

GROWTHS = (1.05, 1.1, 1.15, 1.25)
"""How far rounds, time and cost may grow between two rows. The first that a run can afford is used."""
LONGEST_GAP = 0.1
"""The most of the budget between two rows."""
CHEAP = 2e9
"""An evaluation of up to this many multiplications takes some tens of milliseconds, and is never rationed."""
READING = 50
"""Fetching an input from memory takes about as long as this many multiplications."""
_TOTAL_OF_UNIT = {"round": "rounds", "s": "time", "cost": "cost"}


class Position(NamedTuple):
    """How far a run had come when it made a model."""

    totals: Totals
    progress: float
    """The spent share of its budget."""
    samples: int
    """The samples that it had trained on."""


@dataclass(frozen=True)
class Regular:
    """The user's grid: the first model at or after each multiple of an interval."""

    every: Quantity

    def due(self, last: Position, now: Position) -> bool:
        return self._multiple(now) > self._multiple(last)

    def _multiple(self, position: Position) -> int:
        return math.floor(getattr(position.totals, _TOTAL_OF_UNIT[self.every.unit]) / self.every * ROUNDING)


@dataclass(frozen=True)
class Geometric:
    """The default grid, which resolves early training as well as late."""

    rationed_rows: int
    """The rows that one evaluation reads, or 0 if that is cheap."""
    spends_budget: bool
    """False if the run may stop at its target, so that its length cannot be foreseen."""

    @classmethod
    def of(cls, instance: Instance | None, parameters: int, spends_budget: bool) -> "Geometric":
        if instance is None:
            return cls(0, spends_budget)
        rows = sum(len(split.rows) for split in (instance.train, instance.test, instance.validation) if split)
        costly = rows * (parameters + READING * math.prod(instance.input_shape)) > CHEAP
        return cls(rows * costly, spends_budget)

    def due(self, last: Position, now: Position) -> bool:
        """Whether `now` is too far from the last row to be represented by it."""
        growth, before, after = self._growth(now), last.totals, now.totals
        return (
            after.rounds > growth * before.rounds
            or after.time > growth * before.time
            or after.cost > growth * before.cost
            or now.progress > last.progress + LONGEST_GAP
        )

    def _growth(self, now: Position) -> float:
        """The finest growth at which the whole run's evaluations take a quarter of its work, or else the coarsest."""
        if not self.rationed_rows:
            return GROWTHS[0]
        whole = 1 / now.progress if self.spends_budget and now.progress else 1
        # Training on a sample is about three times the work of scoring it.
        affordable, rounds = now.samples * whole / self.rationed_rows, now.totals.rounds * whole
        return next((growth for growth in GROWTHS if _rows(rounds, growth) <= affordable), GROWTHS[-1])


def _rows(rounds: float, growth: float) -> float:
    """About how many rows a run gets: one for each round until the growth allows a gap of two."""
    dense = 2 / (growth - 1)
    return rounds if rounds <= dense else dense + math.log(rounds / dense, growth)
