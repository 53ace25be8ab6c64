"""The value of a fleet's key: a constant, a list with an entry per client, or a distribution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PlainValidator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component
from fedsim_des.core.units import Quantity, parse_quantity
from fedsim_des.world.distributions import Distribution, Drawn
from fedsim_des.world.draws import Site
from fedsim_des.world.levels import check_levels

Value = Quantity | tuple[Quantity, ...] | Distribution
Written = str | float | list[str | float] | dict[str, Any]
"""The forms that a value has in a scenario."""


def names_component(value: Any) -> bool:
    """Whether a scenario's value is a distribution or a profile, and not numbers."""
    if isinstance(value, str):
        return ":" in value or (value[:1].isalpha() and value.lower() not in ("nan", "inf"))
    return isinstance(value, Mapping | Component)


@dataclass(frozen=True)
class Units:
    """The units that a key takes, and the one that a bare number has."""

    allowed: tuple[str, ...]
    bare: str | None = None

    def validator(self) -> PlainValidator:
        return PlainValidator(self.parse, json_schema_input_type=Written)

    def parse(self, value: Any) -> Value:
        if names_component(value):
            distribution = Distribution.model_validate(value).fitted(self.allowed)
            check_levels(distribution, self.allowed, self.bare)
            if distribution.dimension and distribution.dimension not in self.allowed:
                raise ValueError(f"its values are in {distribution.dimension}, which does not fit this key")
            return distribution
        if isinstance(value, list | tuple | np.ndarray):
            return self._parse_list(value)
        return parse_quantity(value, *self.allowed, bare=self.bare)

    def _parse_list(self, items: Any) -> tuple[Quantity, ...]:
        parsed: list[Quantity] = []
        for index, item in enumerate(items):
            try:
                parsed.append(parse_quantity(item, *self.allowed, bare=self.bare))
            except ValueError as error:
                raise InputError(str(error), (index,)) from None
            if parsed[-1].unit != parsed[0].unit:
                raise InputError(
                    f"a list's entries must be of one kind, and this is not like {parsed[0].written}; "
                    "put such clients in a group of their own",
                    (index,),
                )
        if not parsed:
            raise ValueError("the list is empty; it needs an entry for each client")
        return tuple(parsed)


FACTOR = Units(("",), "")


def unit(value: Value) -> str:
    """A value's base unit. It may be empty for a distribution of bare numbers."""
    if isinstance(value, Distribution):
        return value.dimension
    return value[0].unit if isinstance(value, tuple) else value.unit


def draw(value: Value, site: Site, divides: bool) -> Drawn:
    """What a value comes to for each client of a group."""
    if isinstance(value, Distribution):
        return value.draw(site, divides)
    if isinstance(value, tuple) and len(value) != site.count:
        raise InputError(f"the list has {len(value)} entries, but needs one for each of {site.count} clients")
    return Drawn(np.broadcast_to(np.asarray(value, float), site.count))
