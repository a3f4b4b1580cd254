"""Randomness without a generator: a hash of recorded numbers, so the same cell always gives the same plan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def scramble(numbers: NDArray[Any], seed: int) -> NDArray[np.float64]:
    """A value in [0, 1) for each number, by SplitMix64's finaliser."""
    mixed = (numbers.astype(np.uint64) + np.uint64(seed * 0x2545F4914F6CDD1D % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53
