"""Random values of a fleet's keys."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import Component
from fedsim_des.core.units import Positive
from fedsim_des.world.draws import Site, fold, normal_quantile, uniform
from fedsim_des.world.levels import Level, Source

_GRID = (np.arange(8192) + 0.5) / 8192


@dataclass(frozen=True)
class Drawn:
    """A key's value for each client of a group."""

    typical: np.ndarray
    """The value itself; or, if each job draws its own, the one that gives the mean duration."""
    per_job: Callable[[int, int], float] | None = None
    """The value for a client's index in its group and a job's number."""


class Distribution(Component, Source, family="distribution"):
    """A random value. A subclass defines `quantile`, and annotates the parameters that carry a unit as `Level`."""

    per: Literal["client", "job"] = "client"
    """Draw once for each `client`, or afresh for each `job`."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The kind `gamma` is short for `scipy` with that name, and `trace` with `format: fedscale` for `fedscale`."""
        options = dict(value) if isinstance(value, Mapping) else {"kind": value}
        name = options.pop("kind", None)
        if name == "trace" and str(options.get("format")).lower() in ("fedscale", "job_times"):
            return {"kind": options.pop("format"), **options}
        if not isinstance(name, str) or name.lower() in (*cls.kinds, "trace"):
            return value
        name = name.lower().removeprefix("scipy.stats").lstrip(":.")
        if name in ("normal", "gaussian"):
            message = "write a normal distribution as SciPy does, with `loc` for its mean and `scale` for its deviation"
            raise InputError(f"{message}: {{kind: norm, loc: 2s, scale: 0.5s}}", ("kind",))
        if ":" in name or _scipy_family(name) is None:
            return value
        shared = {key: options.pop(key) for key in ("loc", "scale", "per") if key in options}
        return {"kind": "scipy", "name": name, "shapes": options, **shared}

    def fitted(self, units: tuple[str, ...]) -> Self:
        """Itself, with any option filled in that follows from the units that its key takes."""
        return self

    @staticmethod
    def typical(values: np.ndarray, divides: bool) -> float:
        """The one value that gives the same mean duration as these."""
        with np.errstate(divide="ignore"):
            return float(1 / np.mean(1 / values) if divides else values.mean())

    def quantile(self, u: float) -> float:
        """The value below which lies the share `u` of all draws."""
        raise NotImplementedError

    def quantiles(self, u: np.ndarray) -> np.ndarray:
        return np.fromiter(map(self.quantile, u.tolist()), float, len(u))

    def draw(self, site: Site, divides: bool) -> Drawn:
        """The values of a group's clients. `divides` says that durations fall as the value rises."""
        if self.per == "client":
            return Drawn(self._checked(site.uniforms()))
        return Drawn(np.broadcast_to(self._typicals[divides], site.count), self._per_job(site.run_key(), site.first))

    @cached_property
    def _typicals(self) -> tuple[float, float]:
        """Found once, as every run asks and the grid is long."""
        values = self._checked(_GRID)
        return self.typical(values, False), self.typical(values, True)

    def _checked(self, u: np.ndarray) -> np.ndarray:
        if not ((values := self.quantiles(u)) >= 0).all():
            raise InputError("this distribution drew a value that is negative or not a number")
        return values

    def _per_job(self, key: int, first: int) -> Callable[[int, int], float]:
        quantile = self.quantile
        return lambda index, number: quantile(uniform(fold(key, first + index), number))


class Exponential(Distribution, kind="exponential"):
    """The exponential distribution."""

    mean: Level
    """Its mean."""

    def quantile(self, u: float) -> float:
        return -self.mean * math.log1p(-u)


class Uniform(Distribution, kind="uniform"):
    """Every value between two bounds is as likely."""

    low: Level
    """The least value."""
    high: Level
    """The greatest value."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high < self.low:
            raise InputError("must not be less than 'low'", ("high",))
        return self

    def quantile(self, u: float) -> float:
        return self.low + (self.high - self.low) * u


class Lognormal(Distribution, kind="lognormal"):
    """A value whose logarithm is normal."""

    median: Level
    """Half of all draws lie below it."""
    sigma: float = Field(1, ge=0, le=20)
    """The standard deviation of the natural logarithm."""

    def quantile(self, u: float) -> float:
        return self.median * math.exp(self.sigma * normal_quantile(u))


class Pareto(Distribution, kind="pareto"):
    """A heavy tail: the chance of exceeding x is `(scale / x) ** shape`."""

    scale: Level
    """The least value."""
    shape: float = Field(2, ge=0.1)
    """The tail's exponent. At 1 or below, the mean is infinite."""

    def quantile(self, u: float) -> float:
        return self.scale * (1 - u) ** (-1 / self.shape)


class Empirical(Distribution, kind="empirical"):
    """One of a list of values, each as likely."""

    values: tuple[Level, ...] = Field(min_length=1)
    """The values. Repeat one to make it more likely."""

    def quantile(self, u: float) -> float:
        return self.values[int(u * len(self.values))]


class SciPy(Distribution, kind="scipy"):
    """Any distribution of `scipy.stats`, given that it is not negative. In short: `{kind: gamma, a: 2, scale: 1s}`."""

    name: str
    """Its name in `scipy.stats`."""
    shapes: dict[str, float] = Field(default_factory=dict)
    """Its shape parameters, under SciPy's names."""
    loc: Level = 0
    """Added to each draw, after `scale`."""
    scale: Annotated[Level, Positive] = 1
    """Multiplies each draw, and gives it its unit."""

    @field_validator("shapes", mode="before")
    @classmethod
    def _named_as_in_scipy(cls, given: Any, info: ValidationInfo) -> Any:
        """Names are checked before values, so that `mean: 1s` is refused for its name and not for its unit."""
        if isinstance(given, Mapping) and (family := _scipy_family(info.data.get("name", ""))):
            shapes = (family.shapes or "").replace(",", " ").split()
            if strange := [name for name in given if name not in shapes]:
                valid = [*shapes, "loc", "scale", "per"]
                raise InputError(unknown(f"option of {family.name}:", strange[0], valid), (strange[0],))
            if missing := [name for name in shapes if name not in given]:
                raise ValueError(f"{family.name} needs {', '.join(missing)}")
        return given

    @model_validator(mode="after")
    def _exists(self) -> Self:
        if _scipy_family(self.name) is None:
            raise InputError(f"scipy.stats has no distribution '{self.name}'", ("name",))
        negative = self._frozen()[1]
        if math.isnan(negative):
            raise ValueError(f"scipy.stats.{self.name} is not defined for these parameters")
        if negative > 0.5:
            raise ValueError("most of this distribution is negative")
        return self

    def _frozen(self) -> tuple[Any, float]:
        return _freeze(self.name, tuple(self.shapes.items()), -self.loc / self.scale)

    def _per_job(self, key: int, first: int) -> Callable[[int, int], float]:
        @lru_cache(4096)  # A call to SciPy costs about as much for a block of jobs as for one.
        def block(index: int, start: int) -> np.ndarray:
            return self.quantiles(uniform(fold(key, first + index), np.arange(start, start + 16, dtype=np.uint64)))

        return lambda index, number: block(index, number - number % 16).item(number % 16)

    def quantiles(self, u: np.ndarray) -> np.ndarray:
        frozen, negative = self._frozen()
        return np.maximum(self.loc + self.scale * frozen.ppf(negative + u * (1 - negative)), 0)


def _scipy_family(name: str) -> Any:
    from scipy import stats

    family = getattr(stats, name, None)
    return family if isinstance(family, stats.rv_continuous | stats.rv_discrete) else None


@cache
def _freeze(name: str, shapes: tuple[tuple[str, float], ...], zero: float) -> tuple[Any, float]:
    """The standard form of a distribution, and its mass below `zero`."""
    frozen = _scipy_family(name)(**dict(shapes))
    return frozen, float(frozen.cdf(zero - 1e-12))
