"""Discounts on replies that were trained on an old model."""

from pydantic import Field

from fedsim_des.core.options import Component


class Staleness(Component, family="staleness discount"):
    """The factor on a reply that was trained on a model s updates old."""

    def factor(self, staleness: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} needs a `factor` method")


class NoDiscount(Staleness, kind="constant"):
    """1."""

    def factor(self, staleness: int) -> float:
        return 1.0


class Polynomial(Staleness, kind="polynomial"):
    """`(1 + s) ** -exponent`."""

    exponent: float = Field(0.5, ge=0)
    """How fast it falls."""

    def factor(self, staleness: int) -> float:
        return (1 + staleness) ** -self.exponent


class Hinge(Staleness, kind="hinge"):
    """1 up to `after`, then `1 / (slope (s - after) + 1)`."""

    slope: float = Field(10, ge=0)
    """How fast it falls."""
    after: int = Field(4, ge=0, le=10**9)
    """The staleness that goes unpunished."""

    def factor(self, staleness: int) -> float:
        return 1 / (self.slope * max(staleness - self.after, 0) + 1)
