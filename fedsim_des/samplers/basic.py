"""Samplers that learn nothing."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedsim_des.core.errors import InputError
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Selection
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


class Poisson(Sampler, kind="poisson"):
    """Takes each available client with probability `cohort` over their number, so a round may be empty.

    It is charged as a random contact, and is the only sampler that lowers the epsilon of `privacy`.
    """

    needs = ()
    default_aggregation = "unbiased"

    def rate(self, fed: Federation, count: int) -> float:
        return min(1.0, count / len(_candidates(fed)))

    def select(self, memory: None, fed: Federation, count: int) -> Selection:
        rng, rate, candidates = fed.rng("sampling"), self.rate(fed, count), _candidates(fed)
        # A binomial number of distinct clients is the same draw, at a cost that follows the cohort.
        clients = rng.choice(candidates, rng.binomial(len(candidates), rate), replace=False)
        return Selection(clients, np.full(len(clients), rate), "random")

    def check_rounds(self, cohort: int | None) -> None:
        if cohort is None:
            raise InputError("poisson draws whole rounds, so it cannot fill places one by one: use `uniform`")

    async def choose_or_wait(self, memory: None, fed: Federation, count: int) -> Selection:
        """An empty draw stands: drawing again would raise every client's chance."""
        while not fed.any_available():
            fed.wait()
        return self.select(memory, fed, count)


def _candidates(fed: Federation) -> Ids:
    return fed.everyone().clients if fed.all_available else fed.available()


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
        return ClientDistribution.of(
            fed, np.array(self.probabilities[fed.first_client : fed.first_client + fed.clients])
        )
