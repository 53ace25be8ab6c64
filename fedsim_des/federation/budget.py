"""What contacts cost, and when a run has spent enough."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Discriminator, Field, Tag

from fedsim_des.core.options import Count, Options, is_name
from fedsim_des.core.units import Energy, Positive, PositiveDuration, Size
from fedsim_des.federation.records import Strategy
from fedsim_des.world.profiles import FactorProfile, Profile, Timeline

ROUNDING = 1 + 1e-9
"""Slack on a budget, so that thirty contacts at 0.1 fit in 3."""


def _form(price: Any) -> str:
    return "profile" if is_name(price) or isinstance(price, Mapping | Profile | type) else "number"


Price = Annotated[
    Annotated[float, Field(ge=0), Tag("number")] | Annotated[FactorProfile, Tag("profile")], Discriminator(_form)
]


class Costs(Options):
    """The price of one contact, whatever it carries, by how its clients were chosen.

    A price is a number, or a profile such as `{kind: diurnal, base: 4}`, which is read when the contact starts.
    """

    arbitrary: Price = 1
    """A set that the server picks (A-CSS): a non-uniform draw, a retry, or part of a full synchronisation."""
    random: Price = 1
    """A uniformly random set (R-CSS)."""
    delegate: Price = 1
    """The delegate alone (D-CSS)."""
    capacity: Count | Literal["unlimited"] | None = None
    """The most clients in one contact. Reaching more takes several contacts, one after another."""

    @property
    def limit(self) -> int | None:
        return self.capacity if isinstance(self.capacity, int) else None

    def base(self, strategy: str) -> float:
        """A strategy's price before any change over time."""
        price = getattr(self, strategy)
        base = price.base if isinstance(price, Profile) else price
        return float(base) if isinstance(base, int | float) else 1.0


class Tariff:
    """The prices that one seed meets. Strategies with the same random profile follow the same path."""

    def __init__(self, costs: Costs, seed: int) -> None:
        self._bases = {strategy: costs.base(strategy) for strategy in get_args(Strategy)}
        self._factors = {
            strategy: Timeline(price.model_copy(update={"base": None}), seed)
            for strategy, price in costs
            if isinstance(price, Profile)
        }

    def price(self, strategy: Strategy, now: int) -> tuple[float, float]:
        """A contact's price at the tick `now`, and the factor in it that is due to the time."""
        factor = self._factors[strategy].at(now) if strategy in self._factors else 1.0
        return self._bases[strategy] * factor, factor


class Totals(NamedTuple):
    """What a run has spent so far, in the order of the tables' columns."""

    rounds: int
    time: float
    cost: float
    local_cost: float
    energy: float | None
    money: float | None
    bytes: float
    epsilon: float | None


class Stop(Options):
    """When a run ends: at the first of these that is met."""

    rounds: Count | None = None
    """Updates of the server's model."""
    time: Annotated[PositiveDuration, Field(le=9e9)] | None = None
    """Simulated time. A round that is still open then is cut short, and its jobs are `unfinished`."""
    cost: float | None = Field(None, gt=0)
    """The price of all contacts. A contact that would exceed it is not made."""
    energy: Annotated[Energy, Positive] | None = None
    """The energy of the clients and the server, waste and idling included. No contact is made once it is spent."""
    money: float | None = Field(None, gt=0)
    """Money under the fleet's `price`. No contact is made once it is spent."""
    bytes: Annotated[Size, Positive] | None = None
    """Bytes moved, down and up. No contact is made once they are spent."""
    epsilon: float | None = Field(None, gt=0)
    """The epsilon of methods with `privacy`. An update that would exceed it is not made."""
    at_target: bool = False
    """Stop when the target is reached."""

    def budgets(self) -> dict[str, float]:
        """Each limit that is set, under the name of its total."""
        return {name: limit for name, limit in self if limit is not None and name != "at_target"}
