"""When clients are online."""

import math
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Component, Probability
from fedsim_des.core.units import Duration, ticks
from fedsim_des.world.curves import NEVER, to_ticks
from fedsim_des.world.draws import Site, normal_quantile
from fedsim_des.world.levels import Source
from fedsim_des.world.presence import Calendars, Daily, Presence, Scheduled, Switching
from fedsim_des.world.processes import MarkovChain
from fedsim_des.world.profiles import Per, Span


def _open_end(value: Any) -> Any:
    return None if value in (math.inf, "inf") else value


class Availability(Component, Source, family="availability"):
    """When clients are online. Going offline kills the job in hand."""

    lasting: ClassVar[bool] = False
    """Whether its presence keeps no state and ignores the run's seed, so that an instance's runs can share it."""

    def presence(self, site: Site) -> Presence:
        """The comings and goings of a group's clients."""
        raise NotImplementedError


class Windows(Availability, kind="windows"):
    """The whole group is online in given windows."""

    lasting = True

    online: tuple[tuple[Duration, Annotated[Duration | None, BeforeValidator(_open_end)]], ...] = ((0, "12h"),)  # type: ignore[assignment]
    """Pairs of a start and an end. An end of `null` is never."""
    period: Span | None = None
    """The time after which the windows repeat. Without it, the group stays offline after the last."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        for index, (start, end) in enumerate(self.online):
            if end is not None and end <= start:
                raise InputError("a window must end after it starts", ("online", index))
            if self.period is not None and (end is None or end > self.period):
                raise InputError("a window must end within the period; split one that wraps around", ("online", index))
        return self

    def presence(self, site: Site) -> Presence:
        stays = to_ticks([(start, math.inf if end is None else end) for start, end in self.online]).reshape(-1, 2)
        calendars = Calendars([stays], [ticks(self.period) if self.period else NEVER])
        return Scheduled(calendars, np.broadcast_to(0, site.count))


class MarkovAvailability(Availability, kind="markov"):
    """Exponential stays online and offline, in the steady state from time 0."""

    mean_online: Span = "1h"  # type: ignore[assignment]
    """The mean stay online."""
    mean_offline: Span = "1h"  # type: ignore[assignment]
    """The mean stay offline."""
    per: Per = "client"
    """Each `client` comes and goes alone, or the whole `group` together."""

    def presence(self, site: Site) -> Presence:
        chain = MarkovChain([self.mean_online, self.mean_offline])
        return Switching(chain, site, self.per == "client")


class DiurnalAvailability(Availability, kind="diurnal"):
    """Each client is online for one stretch a day, at its own habitual time."""

    lasting = True

    share: Probability = 0.4
    """The share of the day for which a client is online."""
    peak: Duration = 0
    """The time at which most clients are online."""
    spread: Duration | None = None
    """The standard deviation of the middles of the clients' stretches; by default a sixth of the period."""
    period: Span = "24h"  # type: ignore[assignment]
    """The length of a day."""

    def presence(self, site: Site) -> Presence:
        habits = np.fromiter(map(normal_quantile, site.uniforms().tolist()), float, site.count)
        middles = self.peak + (self.period / 6 if self.spread is None else self.spread) * habits
        length = self.share * self.period
        return Daily(to_ticks((middles - length / 2) % self.period), ticks(length), ticks(self.period))
