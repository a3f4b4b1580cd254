"""Pseudo-random numbers from a hash of recorded values, so that the same cell always gives the same plan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def scramble(numbers: NDArray[Any], seed: int) -> NDArray[np.float64]:
    """Map each number to a value in [0, 1), using SplitMix64's finaliser."""
    mixed = (numbers.astype(np.uint64) + np.uint64(seed * 0x2545F4914F6CDD1D % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53
