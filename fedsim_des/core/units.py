"""Quantities with units, as scenario values."""

import math
import re
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, PlainValidator, WithJsonSchema

if TYPE_CHECKING:
    import pint

NS = 1_000_000_000
"""Clock ticks to a second: simulated time is integer nanoseconds inside, and seconds at the edges."""

# A registry of our own: pint's default one reads "mb" as millibarns and "m" as metres.
_DEFINITIONS = """
kilo- = 1e3 = k- = K-
mega- = 1e6 = M-
giga- = 1e9 = G-
tera- = 1e12 = T-
peta- = 1e15 = P-
kibi- = 2**10 = Ki-
mebi- = 2**20 = Mi-
gibi- = 2**30 = Gi-
second = [time] = s = sec
millisecond = 1e-3 * second = ms = msec
microsecond = 1e-6 * second = us = µs = μs
nanosecond = 1e-9 * second = ns
minute = 60 * second = min
hour = 60 * minute = h = hr
day = 24 * hour = d
week = 7 * day
byte = [data] = B
bit = byte / 8 = b
FLOP = [arithmetic]
joule = [energy] = J
millijoule = 1e-3 * joule = mJ
watt = joule / second = W
milliwatt = 1e-3 * watt = mW
watt_hour = watt * hour = Wh
step = [step]
sample = [sample]
round = [round]
cost = [cost]
"""
_EXAMPLES = {
    "": "a plain number",
    "s": "a duration such as 2s",
    "s/step": "a time per step such as 20ms/step",
    "s/sample": "a time per sample such as 3ms/sample",
    "B": "a size such as 4MB",
    "B/s": "a rate such as 20Mbit/s",
    "FLOP/s": "a rate of arithmetic such as 20GFLOP/s",
    "J": "an energy such as 5kJ",
    "W": "a power such as 2W",
    "1/B": "a price such as 0.09/GB",
    "1/s": "a price such as 0.5/h",
    "round": "a number of rounds",
    "cost": "a cost such as '50 cost'",
}
_NUMBER_AND_UNIT = re.compile(
    r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]*(?:(?:\s*/\s*|\s+per\s+)[^\W\d]+)?)\s*"
)
_TYPED = re.compile(
    r"(?:(?P<prefix>[kmgtp])(?:ilo|ega|iga|era|eta)?(?P<binary>i)?)?(?P<what>bit|byte|b|flop)"
    r"(?P<rate>ps|s?/(?:s|secs?|seconds?)|(?<=flop)s)?(?:(?<=bit)s|(?<=byte)s)?",
    re.IGNORECASE,
)
"""Amounts and rates of data and of arithmetic, in any case. No prefix below kilo makes sense for them."""


class Quantity(float):
    """A float in the base unit `unit` that remembers how the user wrote it."""

    unit: str
    written: str | float


def parse_quantity(value: Any, *units: str, bare: str | None = None) -> Quantity:
    """Read a finite, non-negative quantity in the first of the base `units` that fits.

    A number without a unit is taken to be in `bare`, and is refused if there is none.
    """
    expected = "expected " + " or ".join(_EXAMPLES[unit] for unit in units)
    value = value.written if isinstance(value, Quantity) else value
    if isinstance(value, Real) and not isinstance(value, bool):
        value = number = value if isinstance(value, int) else float(value)
        symbol = ""
    elif isinstance(value, str) and (match := _NUMBER_AND_UNIT.fullmatch(value)):
        value, number, symbol = str(value), float(match[1]), match[2]
    else:
        comma = isinstance(value, str) and re.search(r"\d,\d", value)
        raise ValueError(expected + ("; write numbers with a decimal point and no commas" if comma else ""))
    if not 0 <= number < 1e300:
        raise ValueError(f"{expected}, finite and not negative")
    fits = [(unit, _factor(symbol, unit)) for unit in units] if symbol else [(bare, 1.0)]
    for unit, factor in fits:
        if unit is not None and not math.isnan(factor):
            quantity = Quantity(number * factor)
            quantity.unit, quantity.written = unit, value
            return quantity
    raise ValueError(f"{expected}; " + (f"the unit '{symbol}' does not fit" if symbol else "the unit is missing"))


def quantity(*units: str, bare: str | None = None) -> PlainValidator:
    """The validator for a field that holds a quantity; the arguments are those of `parse_quantity`."""
    return PlainValidator(lambda value: parse_quantity(value, *units, bare=bare), json_schema_input_type=str | float)


def ticks(seconds: float) -> int:
    """Seconds as clock ticks."""
    return round(seconds * NS)


@cache
def _registry() -> "pint.UnitRegistry":
    import pint

    registry: pint.UnitRegistry = pint.UnitRegistry(None)
    registry.load_definitions(_DEFINITIONS.splitlines())
    return registry


def _standard(symbol: str, unit: str) -> str:
    """The usual spelling of a symbol as people type it: `mbps` is `Mbit/s`, and so is `100Mbit` for a link."""
    symbol = re.sub(r"\s*/\s*|\s+per\s+", "/", symbol)
    if not (typed := _TYPED.fullmatch(symbol)):
        return symbol
    prefix, what, rate = typed["prefix"] or "", typed["what"], typed["rate"]
    if what == "b" and prefix in ("m", "g", "t") and rate != "ps" and unit in ("B", "B/s"):
        bits, octets = (f"{prefix.upper()}{name}{'/s' * bool(rate)}" for name in ("bit", "B"))
        raise ValueError(f"'{symbol}' could mean bits or bytes: write {bits} or {octets}")
    name = {"flop": "FLOP", "bit": "bit", "byte": "B"}.get(what.lower()) or ("bit" if rate == "PS" else what)
    per_second = rate or (what.lower() == "bit" and unit == "B/s")
    return prefix.upper() + "i" * bool(typed["binary"]) + name + "/s" * bool(per_second)


@cache
def _factor(symbol: str, unit: str) -> float:
    symbol = _standard(symbol, unit)
    if symbol == unit:
        return 1.0
    import pint

    try:
        return float(_registry().Quantity(1, "1" + symbol if symbol[0] == "/" else symbol).m_as(unit))
    except (pint.PintError, ValueError):
        return math.nan


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError("must be greater than zero")
    return value


Positive = AfterValidator(_positive)
_JSON = WithJsonSchema({"type": ["string", "number"]})
Duration = Annotated[float, quantity("s", bare="s"), _JSON]
PositiveDuration = Annotated[Duration, Positive]
Size = Annotated[float, quantity("B", bare="B"), _JSON]
Rate = Annotated[float, quantity("B/s"), _JSON]
Energy = Annotated[float, quantity("J", bare="J"), _JSON]
