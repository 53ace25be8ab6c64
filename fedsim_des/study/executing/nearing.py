"""A larger budget carries on from a checkpoint that the old one had not touched. This gets one near the end."""

import time
from collections.abc import Sequence

from fedsim_des.study.executing.run import Run

NEAR = 0.95
"""The share of the budget before which a group pauses."""
LEAST_SECONDS = 0.5
"""Less work than this is done again, which costs no more than saving it in every study."""
LEAST_SETUPS = 30
"""Nor is a pause worth it for less work than this many times what it takes to get going again."""


def untouched(runs: Sequence[Run]) -> bool:
    """Whether all runs would be just where they are under any larger budget. Seeds share batches, so one spoils all."""
    return all(run.row[2] == "target reached" if run.row else run.progress < 1 for run in runs)


class Approach:
    """Watches the leading run of a time slice come up to its budget."""

    def __init__(self, runs: Sequence[Run], setup_seconds: float) -> None:
        self.runs, self.spent = runs, self._leading(runs)
        self.earliest = time.perf_counter() + max(LEAST_SECONDS, LEAST_SETUPS * setup_seconds)

    def pauses(self, now: float) -> bool:
        """Asked after each round: whether another like it would pass `NEAR`."""
        before, self.spent = self.spent, self._leading(self.runs)
        return before < NEAR <= 2 * self.spent - before and now >= self.earliest and untouched(self.runs)

    @staticmethod
    def _leading(runs: Sequence[Run]) -> float:
        return max([run.progress for run in runs if not run.row], default=0.0)
