"""Link rates, speeds and prices that change in time."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component
from fedsim_des.core.streams import stream
from fedsim_des.core.units import Duration, PositiveDuration, ticks
from fedsim_des.world.curves import NEVER, Curve, Shifted, StepCurve, to_ticks
from fedsim_des.world.draws import Site, fold
from fedsim_des.world.levels import Level, Source, check_levels
from fedsim_des.world.processes import MOST_STATES, ChainCurve, DriftCurve, MarkovChain
from fedsim_des.world.values import FACTOR, Units, Value

Curves = Callable[[int], Curve]
"""From a client's index in its group to its curve."""
Per = Literal["group", "client"]
MOST_POINTS = 1_000_000


def _on_the_clock(seconds: float) -> float:
    if not 1_000 <= ticks(min(seconds, 1e12)) < NEVER // 4:
        raise ValueError("must be between a microsecond and 30 years")
    return seconds


Span = Annotated[PositiveDuration, AfterValidator(_on_the_clock)]
"""The length of a period, a step or a stay."""


class Profile(Component, Source, family="profile"):
    """A piecewise constant function of time. A subclass defines `shape`, and a field `period` if that repeats."""

    level_fields: ClassVar[tuple[str, ...]] = ()
    """A link may use the defaults of these fields, which are factors, without naming a `base`."""
    one_mean: ClassVar[bool] = False
    """Whether all clients' curves have the same mean."""

    base: Annotated[Value, Units(("", "s", "B/s", "FLOP/s"), "").validator()] | None = None
    """What the profile multiplies: a constant, a list or a distribution. Left out, its values stand as they are."""
    per: Per = "group"
    """One shape for the whole `group`, or one for each `client`."""

    def shape(self, rng: np.random.Generator) -> Iterable[tuple[float, float]]:
        """Pairs of a time in seconds, rising from 0, and the value that holds from then on."""
        raise NotImplementedError

    def curves(self, site: Site) -> Curves:
        """The curve of each client of a group."""

        @lru_cache(4096)
        def curve(index: int) -> Curve:
            return self._table(self.shape(stream(site.instance_seed, site.purpose, site.first + index)))

        return curve if self.per == "client" else lambda index: curve(0)

    def means(self, site: Site) -> np.ndarray | float:
        """The typical value of each client's curve."""
        curves = self.curves(site)
        if self.per == "group" or self.one_mean:
            return curves(0).mean
        return np.array([curves(index).mean for index in range(site.count)])

    def with_base_in(self, units: Units) -> Self:
        """Itself, with any `base` read in the units that its key calls for."""
        try:
            return self if self.base is None else self.model_copy(update={"base": units.parse(self.base)})
        except ValueError as error:
            raise InputError(str(error), ("base",)) from None

    def _table(self, shape: Iterable[tuple[float, float]]) -> StepCurve:
        try:
            times, values = np.array(list(islice(shape, MOST_POINTS + 1)), float).reshape(-1, 2).T
        except (TypeError, ValueError) as error:
            raise InputError(f"`shape` must give pairs of plain numbers, seconds and a value: {error}") from error
        period = getattr(self, "period", None)
        if not 0 < len(times) <= MOST_POINTS:
            raise InputError(f"a profile needs between 1 and {MOST_POINTS:,} points; give an endless one a period")
        if times[0] != 0 or not (np.diff(times) > 0).all():
            raise InputError("a profile's times must begin at 0 and rise")
        if not (np.isfinite(values) & (values >= 0)).all():
            raise InputError("a profile's values must be finite and not negative")
        if period is not None and times[-1] >= period:
            raise InputError("a profile's points must all lie before the end of its period")
        return StepCurve(to_ticks(times), values, None if period is None else ticks(period))


class _Repeating(Profile):
    """One shape, which each client may enter at a moment of its own."""

    one_mean = True

    def curves(self, site: Site) -> Curves:
        table = self._table(self.shape(stream(site.instance_seed, site.purpose, site.first)))
        if self.per == "group" or not table.period:
            return lambda index: table
        offsets = (site.uniforms() * table.period).astype(np.int64)
        return lambda index: Shifted(table, offsets.item(index))


class Steps(_Repeating, kind="steps"):
    """Values that change at given times. With `per: client`, each client starts at a random point of the period."""

    level_fields = ("points",)

    points: tuple[tuple[Duration, Level], ...] = Field(((0, 1), (600, 0.5)), min_length=1)
    """Pairs of a time, rising from 0, and the value that holds from then on."""
    period: Span | None = None
    """The time after which the points repeat. Without it, the last value holds."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.per == "client" and self.period is None:
            raise InputError("needs a 'period', within which each client gets an offset", ("per",))
        try:
            self._table(self.points)
        except InputError as error:
            raise InputError(str(error), ("points",)) from None
        return self

    def shape(self, rng: np.random.Generator) -> Iterable[tuple[float, float]]:
        return self.points


class Diurnal(_Repeating, kind="diurnal"):
    """A daily cosine wave, in steps. With `per: client`, each client has its peak at a random time."""

    level_fields = ("low", "high")

    low: Level = 0.5
    """The value half a period from the peak."""
    high: Level = 1
    """The value at the peak."""
    peak: Duration = 0
    """The time of the peak."""
    period: Span = "24h"  # type: ignore[assignment]
    """The length of a day."""
    steps: int = Field(96, ge=2, le=1000)
    """The number of steps in a period. Each takes the wave's value at its middle."""

    def shape(self, rng: np.random.Generator) -> Iterable[tuple[float, float]]:
        for step in range(self.steps):
            wave = math.cos(math.tau * ((step + 0.5) / self.steps - self.peak / self.period))
            yield step * self.period / self.steps, self.low + (self.high - self.low) * (1 + wave) / 2


class _Random(Profile):
    """A stationary random process."""

    one_mean = True

    per: Per = "client"
    """One path for the whole `group`, or an independent one for each `client`."""

    def _paths(self, site: Site, path: Callable[[int], Curve]) -> Curves:
        key = site.run_key()
        if self.per == "client":
            return lambda index: path(fold(key, site.first + index))
        shared = path(fold(key, site.first))
        return lambda index: shared


class Markov(_Random, kind="markov"):
    """Jumps between values after exponential stays. The next value is chosen in proportion to its `dwell`."""

    level_fields = ("values",)

    values: tuple[Level, ...] = Field((1, 0.25), min_length=2, max_length=MOST_STATES)
    """The values of the states."""
    dwell: tuple[Span, ...] = ("1min",)  # type: ignore[assignment]
    """The mean stay: one for all states, or one for each."""

    @model_validator(mode="before")
    @classmethod
    def _one_dwell(cls, options: Any) -> Any:
        alone = isinstance(options, dict) and isinstance(options.get("dwell"), str | int | float)
        return {**options, "dwell": [options["dwell"]]} if alone else options

    @model_validator(mode="after")
    def _matched(self) -> Self:
        if len(self.dwell) not in (1, len(self.values)):
            raise InputError(f"needs one duration, or one for each of the {len(self.values)} values", ("dwell",))
        return self

    def curves(self, site: Site) -> Curves:
        if len(set(self.values)) == 1:
            table = self._table([(0, self.values[0])])
            return lambda index: table
        chain = MarkovChain(self.dwell * (len(self.values) // len(self.dwell)))
        mean = float(chain.shares @ self.values)
        return self._paths(site, lambda key: ChainCurve(chain, self.values, key, mean))


class Drift(_Random, kind="drift"):
    """Wanders about a median: its logarithm is an Ornstein-Uhlenbeck process."""

    level_fields = ("median",)

    median: Level = 1
    """The value that it wanders about."""
    sigma: float = Field(0.5, ge=0, le=5)
    """The standard deviation of the natural logarithm."""
    timescale: Span = "10min"  # type: ignore[assignment]
    """The time over which the logarithm's correlation falls to 1/e."""
    step: Span | None = None
    """How long each value holds; by default a tenth of `timescale`."""

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if not self.median:
            raise InputError("must be greater than zero", ("median",))
        return self

    def curves(self, site: Site) -> Curves:
        step, mean = self.step or self.timescale / 10, self.median * math.exp(self.sigma**2 / 2)
        return self._paths(
            site, lambda key: DriftCurve(self.median, self.sigma, ticks(step), step / self.timescale, key, mean)
        )


def check_factor(profile: Profile) -> Profile:
    """Refuse a profile that is not made of plain numbers."""
    check_levels(profile, ("",), "")
    if profile.dimension:
        raise ValueError("this key takes plain factors, but the profile's values are rates")
    return profile.with_base_in(FACTOR)


def _check_timeline(profile: Profile) -> Profile:
    if not isinstance(profile.base, float | None):
        raise InputError("must be one number here, as there are no clients to draw it for", ("base",))
    return check_factor(profile)


FactorProfile = Annotated[Profile, AfterValidator(_check_timeline)]
"""The type of an option that is one plain factor over time, such as a price's. `Timeline` reads it."""


class Timeline:
    """The one path of a `FactorProfile` under a seed. It keeps no state."""

    def __init__(self, profile: Profile, seed: int, purpose: str = "price") -> None:
        self._curve = profile.curves(Site(purpose, 0, 1, seed, seed))(0)
        self._base = float(profile.base) if isinstance(profile.base, float) else 1.0

    def at(self, time: int) -> float:
        """The factor at a tick."""
        return self._base * self._curve.segment(time)[0]
