"""Keyed random streams. No key holds a method's name, so all methods on one seed meet the same draws."""

from zlib import crc32

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """The generator for one purpose, further keyed by a round, or by a client and its job number."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(crc32(purpose.encode()), *keys)))
