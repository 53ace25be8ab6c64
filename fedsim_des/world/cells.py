"""A group's cells, as one seed draws them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim_des.world.capacities import Capacities, for_each
from fedsim_des.world.draws import Site
from fedsim_des.world.groups import Cell
from fedsim_des.world.stages import DOWNLOAD, UPLOAD

KEYS = {DOWNLOAD: (("egress",), ("backhaul", "download")), UPLOAD: (("ingress",), ("backhaul", "upload"))}
"""The capacities that each transfer meets: the cell's and the backhaul's."""
LATENCY = "backhaul", "latency"


@dataclass(frozen=True)
class Cells:
    """The cells take the group's clients in order, and are numbered through the fleet from `first`."""

    spec: Cell
    first: int
    clients: int
    seed: int

    @cached_property
    def size(self) -> int:
        return min(self.spec.clients or self.clients, self.clients)

    @cached_property
    def count(self) -> int:
        return -(-self.clients // self.size)

    @cached_property
    def latency(self) -> np.ndarray:
        """That of each backhaul."""
        return for_each(self.spec.backhaul.latency, self._site(LATENCY, self.seed), divides=False)

    def capacities(self, key: tuple[str, ...], run_seed: int) -> Capacities | None:
        value = self.spec.values()[key]
        name = "backhaul" if key[0] == "backhaul" else "cell"
        return None if value is None else Capacities(name, value, self._site(key, run_seed))

    @cached_property
    def typical(self) -> dict[int, np.ndarray]:
        """For each transfer, the least mean capacity between each cell's clients and the server's link."""
        least = {stage: np.full(self.count, math.inf) for stage in KEYS}
        for stage, keys in KEYS.items():
            for capacities in filter(None, (self.capacities(key, self.seed) for key in keys)):
                least[stage] = np.minimum(least[stage], capacities.means())
        return least

    def by_client(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.size)[: self.clients]

    def _site(self, key: tuple[str, ...], run_seed: int) -> Site:
        return Site(" ".join(("cell", *key)), self.first, self.count, self.seed, run_seed)
