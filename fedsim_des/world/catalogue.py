"""Devices whose step time follows the model: a rate for each kind of operation."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.operations import Counts, Operations
from fedsim_des.core.options import Options, plain
from fedsim_des.core.units import Duration, Positive, quantity

CATALOGUE = Path(__file__).with_name("catalogue.json")
"""Written by analysis/device_catalogue.py."""
RATES = ("matmul", "convolution", "depthwise", "elementwise")

Speed = Annotated[float, quantity("FLOP/s"), Positive]


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Each device's `rates`, `power`, `source` and `error`."""
    return json.loads(CATALOGUE.read_text("utf-8"))


class Device(Options):
    """A name from the catalogue, such as `raspberry-pi-4`, or the rates that `profile` prints."""

    name: str | None = None
    """The entry of the catalogue that supplies the power, and each rate that is not given."""
    matmul: Speed | None = None
    """The rate of linear and recurrent layers and attention, as in `50GFLOP/s`."""
    convolution: Speed | None = None
    """The rate of convolutions, apart from depthwise ones."""
    depthwise: Speed | None = None
    """The rate of depthwise convolutions."""
    elementwise: Speed | None = None
    """The rate of everything else, at one operation a value."""
    call: Duration | None = None
    """The fixed time of each operator that a step calls."""

    @classmethod
    def _from_value(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        bare = not isinstance(value, Mapping | Device)
        if bare and not isinstance(value, str):
            raise ValueError(f"expected a device's rates, or one of: {', '.join(catalogue())}")
        device = super()._from_value({"name": value} if bare else value, handler)
        if device.name is None:
            if missing := [rate for rate in RATES if getattr(device, rate) is None]:
                raise ValueError(f"needs a 'name' from the catalogue, or the rates of {', '.join(missing)}")
        elif device.name.lower() not in catalogue():
            raise InputError(unknown("device", device.name, catalogue()), () if bare else ("name",))
        return device

    def __plain__(self) -> Any:
        given = {key: plain(value) for key, value in self if value is not None}
        return self.name if given.keys() == {"name"} else given

    @property
    def _entry(self) -> dict[str, Any]:
        return catalogue()[self.name.lower()] if self.name else {}

    @property
    def power(self) -> dict[str, float]:
        """Watts by key of a group's `power`, for the phases that were measured. It may be empty."""
        return dict(self._entry.get("power", {}))

    @property
    def error(self) -> str | None:
        """What is known of the error in its step times, if its rates are the catalogue's."""
        return self._entry["error"] if plain(self) == self.name else None

    def seconds(self, operations: Operations, forward: bool = False) -> tuple[float, float]:
        """The seconds for each step, and those for each sample in it."""
        named = Device.model_validate(self._entry["rates"]) if self.name else self
        rates = {key: own if own is not None else getattr(named, key) or 0 for key, own in self}

        def seconds(counts: Counts) -> float:
            return counts.calls * rates["call"] + sum(getattr(counts, kind) / rates[kind] for kind in RATES)

        per_step, per_sample = operations.of(forward)
        return seconds(per_step), seconds(per_sample)
