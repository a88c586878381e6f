"""Random streams that depend on what they are for, never on what was drawn before."""

from zlib import crc32

import numpy as np


def stream(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Return the generator for a seed, a purpose and an index.

    It is the same in every process, so a resumed run draws what an unbroken one would.
    """
    return np.random.default_rng([seed, crc32(purpose.encode()), index])
