"""The capacities of shared links, as one seed draws them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.world.curves import NEVER, Curve
from fedsim_des.world.draws import Site
from fedsim_des.world.profiles import Profile
from fedsim_des.world.values import Value, draw


class Limit(NamedTuple):
    """One link's capacity in time."""

    name: str
    base: float
    curve: Curve | None


def narrowest(limits: Sequence[Limit], time: int) -> tuple[float, int, str | None]:
    """The least of some capacities at `time`, a tick until which that holds, and the name of its link."""
    least, until, name = math.inf, NEVER, None
    for limit in limits:
        value, end = limit.curve.segment(time) if limit.curve and limit.base else (1, NEVER)
        value *= limit.base
        if not value and end >= NEVER:  # What the others do no longer matters.
            return 0, NEVER, limit.name
        until = min(until, end)
        if value < least:
            least, name = value, limit.name
    return least, until, name


def for_each(value: Value, site: Site, divides: bool) -> np.ndarray:
    """A value for each of a site's cells."""
    if isinstance(value, tuple) and len(value) != site.count:
        raise InputError(f"the list has {len(value)} entries, but needs one for each of {site.count} cells")
    return draw(value, site, divides).typical


class Capacities:
    """One key's capacity for each of a site's cells, or for the server."""

    def __init__(self, name: str, value: Value | Profile, site: Site) -> None:
        self._name = name
        self._profile = value if isinstance(value, Profile) else None
        base = value.base if isinstance(value, Profile) else value
        self._bases = np.ones(site.count) if base is None else for_each(base, site, divides=True)
        shape = Site(f"{site.purpose} profile", site.first, site.count, site.instance_seed, site.run_seed)
        self._site, self._curves = shape, self._profile and self._profile.curves(shape)

    def limit(self, index: int) -> Limit:
        return Limit(self._name, self._bases.item(index), self._curves(index) if self._curves else None)

    def means(self) -> np.ndarray:
        return self._bases * self._profile.means(self._site) if self._profile else self._bases


def server_limits(value: Value | Profile | None, key: str, instance_seed: int, run_seed: int) -> list[Limit]:
    """The limit that one of the server's keys sets, if any."""
    site = Site(f"server {key}", 0, 1, instance_seed, run_seed)
    return [] if value is None else [Capacities("server", value, site).limit(0)]
