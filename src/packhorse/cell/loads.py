"""Computes the expected peak of production's use on a machine, from the sum of its tasks' profiles.

Here a `Profile` is one array: 24 hourly means, the 32 terms of its swing, and 24 hourly peaks. `model/sizing.py`
explains how those are measured. The profile of a machine is the element-wise sum of its tasks' profiles, and

    expected peak = the highest hourly mean + headroom * the Euclidean length of the swing

A lack of memory kills, and rare bursts are what the swing describes worst. So for memory, the expected peak is also at
least the highest of the hourly peaks.

`headroom` is 1 until `control/usage/headroom.py` corrects it by the compliance that the cell achieves.

Summing before taking the peak is what saves room. Tasks that are busy in different hours do not add their busiest hours
together, and swings at right angles add up only as the root of the sum of their squares.

For example, take tasks that each use 1 core on average and have a swing of length 0.5. Four unrelated ones are expected
to peak at 4 + sqrt(4 * 0.5²) = 5 cores. Four replicas of one job have the same swing, and so peak at 4 + 4 * 0.5 = 6
cores.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from packhorse.cell.compiled import compiled
from packhorse.cell.need import Dimension, Need
from packhorse.model.sizing import HOURS, SWING_TERMS, Profile

Ints = NDArray[np.int64]

FIRST_PEAK = HOURS + SWING_TERMS  # where the hourly peaks begin
WIDTH = FIRST_PEAK + HOURS
_MEMORY = int(Dimension.MEMORY)


@lru_cache(4096)
def _as_array(profiles: tuple[Profile, Profile]) -> Ints:
    return np.array([each.hourly + each.swing + each.hourly_peaks for each in profiles], np.int64)


def profile_of(need: Need) -> Ints:
    """Return a task's profiles of CPU and memory as an array of shape (2, WIDTH). Callers must not modify it.

    A task that has no profile is assumed to use its whole charge all day.
    """
    if need.profiles:
        return _as_array(need.profiles)
    flat = np.zeros((2, WIDTH), np.int64)
    flat[:, :HOURS] = flat[:, FIRST_PEAK:] = np.array(need.charge)[:, None]
    return flat


def peaks(profiles: Ints, headroom: tuple[float, float]) -> NDArray[np.float64]:
    """Return the expected peaks of CPU and memory, for an array of profiles whose last two axes are (2, WIDTH)."""
    swings = np.linalg.norm(profiles[..., HOURS:FIRST_PEAK], axis=-1)
    found: NDArray[np.float64] = profiles[..., :HOURS].max(axis=-1) + swings * headroom
    found[..., _MEMORY] = np.maximum(found[..., _MEMORY], profiles[..., _MEMORY, FIRST_PEAK:].max(axis=-1))
    return found


@compiled
def _highest(there: Ints, one: Ints, n: float) -> float:
    """Return the highest hourly mean of `there + n * one`."""
    highest = 0.0
    for h in range(HOURS):
        highest = max(highest, there[h] + n * one[h])
    return highest


@compiled
def count_within(
    profiles: Ints, rows: NDArray[np.intp], left: Ints, added: Ints, headroom: tuple[float, float], room: Ints
) -> None:
    """Limit how many more tasks each machine may take, so that its expected peaks stay within bounds.

    `added` is the profile of one task. `room[m]` is lowered to the largest n for which the peak of
    `profiles[rows[m]] + n * added` is at most `left[m]`, in both CPU and memory.
    """
    for m in range(len(rows)):
        for h in range(FIRST_PEAK, WIDTH):
            spare_bytes = left[m, _MEMORY] - profiles[rows[m], _MEMORY, h]
            room[m] = min(room[m], max(spare_bytes // max(added[_MEMORY, h], 1), 0))
    for r in range(2):
        one, square = added[r], 0.0
        for k in range(HOURS, FIRST_PEAK):
            square += float(one[k]) * one[k]
        peak_of_one = max(_highest(one, one, 0.0) + headroom[r] * square**0.5, 1.0)
        for m in range(len(rows)):
            # With n more tasks, the squared length of the swing is own + 2 * n * cross + n * n * square.
            there, own, cross = profiles[rows[m], r], 0.0, 0.0
            for k in range(HOURS, FIRST_PEAK):
                own, cross = own + float(there[k]) * there[k], cross + float(there[k]) * one[k]
            # `low` tasks fit even if all peaks coincide, which is usually enough. Above that, search by bisection.
            spare = left[m, r] - _highest(there, one, 0.0) - headroom[r] * own**0.5
            low = min(int(spare // peak_of_one), room[m]) if spare >= 0 else 0
            n = low + 1
            while low < room[m]:
                highest = _highest(there, one, float(n))
                if highest + headroom[r] * max(own + 2 * n * cross + float(n) * n * square, 0.0) ** 0.5 <= left[m, r]:
                    low = n
                else:
                    room[m] = n - 1
                n = min(2 * low, (low + room[m] + 1) // 2)
