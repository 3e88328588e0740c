"""Random streams named by a seed, a purpose and counters.

A stream depends on nothing that happened before it. So a checkpoint needs no generator state,
runs with neighbouring seeds share nothing, and one option cannot shift another's numbers.
"""

import zlib

import numpy as np


def rng_for(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed for other people's code; 31 bits, as many simulators take a C int."""
    return int(rng_for(seed, purpose, *counters).integers(2**31))
