"""How long a synchronous round waits."""

from typing import Any

import numpy as np
from pydantic import Field

from fedsim_des.core.options import Component, Count, is_name
from fedsim_des.core.units import PositiveDuration
from fedsim_des.federation.records import Reply

History = list[tuple[float, bool]]
"""For recent jobs: how long the server waited, and whether the reply had come by then."""


class Deadline(Component, family="deadline"):
    """The time from a contact's start to its close. A bare duration is fixed, and a list is a schedule."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return {"kind": "schedule", "values": value}
        duration = isinstance(value, str | int | float) and not is_name(value)
        return {"kind": "fixed", "value": value} if duration else value

    def seconds(self, round: int, history: History) -> float | None:
        """The deadline after `round` rounds, or None to wait for everyone."""
        raise NotImplementedError(f"{type(self).__name__} needs a `seconds` method")

    def remember(self, history: History, jobs: list[Reply]) -> None:
        """Add a round's jobs to the history."""


class FixedDeadline(Deadline, kind="fixed"):
    """The same in every round."""

    value: PositiveDuration
    """The deadline."""

    def seconds(self, round: int, history: History) -> float:
        return self.value


class ScheduledDeadline(Deadline, kind="schedule"):
    """One for each round; the last one holds."""

    values: tuple[PositiveDuration, ...] = Field(min_length=1)
    """The deadlines of the first rounds."""

    def seconds(self, round: int, history: History) -> float:
        return self.values[min(round, len(self.values) - 1)]


class QuantileDeadline(Deadline, kind="quantile"):
    """A quantile of recent job times. A late job counts as longer than its deadline (Kaplan-Meier)."""

    quantile: float = Field(0.8, gt=0, le=1)
    """The share of jobs that should make it."""
    window: Count = 200
    """How many recent jobs are remembered."""
    initial: PositiveDuration | None = None
    """The deadline of the first round; by default it waits for everyone."""

    def seconds(self, round: int, history: History) -> float | None:
        if not history:
            return self.initial
        waited, arrived = np.array(sorted(history, key=lambda job: (job[0], not job[1]))).T
        still_running = np.cumprod(1 - arrived / np.arange(len(waited), 0, -1))
        enough = still_running <= 1 - self.quantile + 1e-12
        # If the quantile lies beyond all that was seen, only a longer wait can find it.
        return float(waited[enough.argmax()] if enough.any() else 1.25 * waited[-1])

    def remember(self, history: History, jobs: list[Reply]) -> None:
        history += [(job.duration, job.arrived) for job in jobs]
        del history[: -self.window]
