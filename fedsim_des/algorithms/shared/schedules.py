"""Learning-rate schedules. Below, r counts the rounds already made."""

import math
from typing import Annotated, Any

from pydantic import Field

from fedsim_des.core.options import Component, Count

Rate = Annotated[float, Field(ge=0)]


class Schedule(Component, family="schedule"):
    """A rate for each round. A bare number is a constant."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        number = isinstance(value, int | float) or (isinstance(value, str) and value[:1] in tuple("0123456789.-"))
        return {"kind": "constant", "value": value} if number else value

    def at(self, round: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} needs an `at` method")


class Constant(Schedule, kind="constant"):
    """The same rate in every round."""

    value: Rate
    """The rate."""

    def at(self, round: int) -> float:
        return self.value

    def __plain__(self) -> float:
        return self.value


class _Decaying(Schedule):
    initial: Rate
    """The rate of the first round."""


class Inverse(_Decaying, kind="inverse"):
    """`initial / (1 + decay r) ** power`."""

    decay: Rate = 1
    """How fast it falls."""
    power: Rate = 1
    """0.5 gives the inverse square root."""

    def at(self, round: int) -> float:
        return self.initial / (1 + self.decay * round) ** self.power


class ExponentialDecay(_Decaying, kind="exponential"):
    """`initial * factor ** (r // every)`."""

    factor: float = Field(gt=0, le=1)
    """What each decay multiplies the rate by."""
    every: Count = 1
    """Rounds between decays."""

    def at(self, round: int) -> float:
        return self.initial * self.factor ** (round // self.every)


class Cosine(_Decaying, kind="cosine"):
    """Half a cosine wave from `initial` to `final`, which then holds."""

    rounds: Count
    """The length of the descent."""
    final: Rate = 0
    """The last rate."""

    def at(self, round: int) -> float:
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * min(round / self.rounds, 1))) / 2
