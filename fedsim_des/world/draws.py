"""Counter-based random draws: any client's draw for any job or moment, without drawing the ones before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from fedsim_des.core.streams import stream

_MASK = 2**64 - 1
normal_quantile = NormalDist().inv_cdf


def fold(key: Any, counter: Any) -> Any:
    """A new 64-bit key from a key and a counter, by SplitMix64. Python integers and uint64 arrays give equal bits."""
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31


def uniform(key: Any, counter: Any) -> Any:
    """A draw that lies strictly between 0 and 1."""
    return ((fold(key, counter) >> 12) + 0.5) * 2.0**-52


def root_key(seed: int, purpose: str) -> int:
    """The key that all draws for one purpose descend from."""
    return int(stream(seed, purpose).integers(2**63))


@dataclass(frozen=True)
class Site:
    """Where a random model is used: for which key of which clients, and under which seeds."""

    purpose: str
    first: int
    count: int
    instance_seed: int
    """Keys what a client is: its delays, its trace, its daily habits."""
    run_seed: int
    """Keys what happens to it: the draws of its jobs, and random changes in time."""
    client_names: Sequence[Any] | None = None
    """The data's name for each client of the whole fleet, if it has them."""

    def uniforms(self) -> np.ndarray:
        """One lasting draw for each client."""
        clients = np.arange(self.first, self.first + self.count, dtype=np.uint64)
        return uniform(root_key(self.instance_seed, self.purpose), clients)

    def run_key(self) -> int:
        return root_key(self.run_seed, self.purpose)

    def deal(self, records: int) -> np.ndarray:
        """The record that each client gets: in order if there is one each, and else from a shuffled deck.

        The deck is the same for every key, so that a client's compute and links come from one device.
        """
        if records == self.count:
            return np.arange(records)
        return np.resize(stream(self.instance_seed, "deal", self.first).permutation(records), self.count)
