"""Numbers whose unit depends on where they stand: a distribution's mean may be a duration, a rate or a factor."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import PlainValidator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Options
from fedsim_des.core.units import Quantity, parse_quantity

Key = tuple[str | int, ...]
_UNITS = ("", "s", "s/step", "s/sample", "B/s", "FLOP/s", "W", "1/B", "1/s")


class Source:
    """What distributions, profiles and availability models have in common."""

    @property
    def dimension(self) -> str:
        """The base unit of its values; empty if they are plain numbers."""
        return next((level.unit for _, level in _levels(self) if level.unit), "")

    def notes(self) -> list[str]:
        """What the user should know about the files that it reads."""
        return []


class _Level(Quantity):
    """Marks the quantities that take the unit of their key, unlike a profile's own durations."""


def _parse(value: Any) -> Quantity:
    try:
        parsed = parse_quantity(value, *_UNITS, bare="")
    except ValueError:
        raise ValueError(
            "expected a number that is finite and not negative, with a decimal point and no commas, "
            "and a unit such as those of 2s, 20ms/step, 3ms/sample, 20Mbit/s or 2W"
        ) from None
    level = _Level(parsed)
    level.unit, level.written = parsed.unit, parsed.written
    return level


Level = Annotated[float, PlainValidator(_parse, json_schema_input_type=str | float)]
"""A parameter of a distribution or profile that has the unit of the key it is used for, in seconds, bytes and watts."""


def _levels(value: Any, key: Key = ()) -> Iterator[tuple[Key, Quantity]]:
    if isinstance(value, _Level):
        yield key, value
    elif isinstance(value, Options | tuple | list):
        for name, item in value if isinstance(value, Options) else enumerate(value):
            if name != "base":
                yield from _levels(item, (*key, name))


def check_levels(options: Options, units: tuple[str, ...], bare: str | None) -> None:
    """Refuse levels that are not all in the same one of `units`. A bare zero fits any."""
    found = set()
    needs_unit = any(level.unit in units and level.unit != bare for _, level in _levels(options) if level.unit)
    for key, level in _levels(options):
        if key[0] not in options.model_fields_set and level and not level.unit and needs_unit:
            raise InputError(f"needs '{key[0]}' too, with a unit: its default is the plain number {level:g}")
        try:
            if level or level.unit:
                found.add(parse_quantity(level, *units, bare=bare).unit)
        except ValueError as error:
            raise InputError(str(error), key) from None
        if len(found) > 1:
            raise InputError(
                f"these values must all be of one kind, but some are in {' and '.join(sorted(found))}", key
            )
