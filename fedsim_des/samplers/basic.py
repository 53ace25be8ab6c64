"""Samplers that learn nothing."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedsim_des.core.errors import InputError
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Selection
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers.draws import ClientDistribution
from fedsim_des.samplers.sampler import Sampler


class Full(Sampler, kind="full"):
    """Every available client, in as many arbitrary contacts as `capacity` requires."""

    needs = ()
    default_aggregation = "unbiased"

    def select(self, memory: None, fed: Federation, count: int) -> Selection:
        clients = fed.available()
        return Selection(clients, np.ones(len(clients)))


class Uniform(Sampler, kind="uniform"):
    """A uniform draw from the available clients, charged as a random contact."""

    needs = ()

    replacement: bool = False
    """Draw independently. A client drawn k times trains once and counts k times."""

    def select(self, memory: None, fed: Federation, count: int) -> Selection:
        return fed.random(count, self.replacement)


class Weighted(Sampler, kind="weighted"):
    """Draws clients in proportion to their share of the objective."""

    needs = ()
    default_aggregation = "unbiased"

    replacement: bool = True
    """Draw independently. Otherwise, systematic sampling gives distinct clients with known inclusion probabilities."""

    def init(self, fed: Federation) -> ClientDistribution:
        return ClientDistribution.of(fed, fed.shares)

    def select(self, memory: ClientDistribution, fed: Federation, count: int) -> Selection:
        return memory.draw(fed, count, self.replacement)


class Fixed(Weighted, kind="fixed"):
    """Draws clients with the probabilities given."""

    probabilities: tuple[Annotated[float, Field(ge=0)], ...]
    """One for each client. They are scaled to sum to 1."""

    def check(self, setting: Setting) -> None:
        if len(self.probabilities) != setting.clients:
            message = f"needs one entry for each of the {setting.clients} clients, not {len(self.probabilities)}"
            raise InputError(message, ("probabilities",))
        if not any(self.probabilities):
            raise InputError("at least one must be above zero", ("probabilities",))

    def init(self, fed: Federation) -> ClientDistribution:
        return ClientDistribution.of(fed, np.array(self.probabilities))
