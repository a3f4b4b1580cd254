"""Sums up a replay: how many machines were in use over time, beside the fewest that could have held the load."""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from packhorse.formats.trace import TimedTask
from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler.policy import Floats
from packhorse.sim.experiments.churn import Stay


class ReplaySummary(Struct, frozen=True, kw_only=True):
    """What one policy made of a trace."""

    policy: str
    tasks: int
    dropped: int
    moves: int
    hours: float  # from the first arrival to the last event
    machine_hours: float
    mean_machines: float
    peak_machines: int
    bound_machine_hours: float  # if the placed tasks could be cut up to fill the largest machines exactly
    dropped_by_job: dict[str, int]  # the job with the most comes first


class MachinesOverTime(NamedTuple):
    """Step functions: each count holds from its time until the next."""

    times_s: Floats
    in_use: Floats
    bound: Floats

    def hours(self, counts: Floats) -> float:
        return float(counts[:-1] @ np.diff(self.times_s) / 3600)

    def means(self, counts: Floats, steps: int) -> list[float]:
        """Return the mean of one of the counts in each of this many equal spans."""
        totals = np.append(0, (counts[:-1] * np.diff(self.times_s)).cumsum())
        edges = np.linspace(self.times_s[0], self.times_s[-1], steps + 1)
        found: list[float] = (np.diff(np.interp(edges, self.times_s, totals)) / np.diff(edges).clip(1e-9)).tolist()
        return found


def machines_over_time(
    machines: Sequence[MachineSpec], trace: Sequence[TimedTask], stays: list[Stay]
) -> MachinesOverTime:
    moments = np.array([(each.arrives_s, each.leaves_s) for each in trace], float)
    times_s = np.unique(np.append(moments[np.isfinite(moments)], [each.from_s for each in stays]))
    sizes = np.array([(each.cpu_milli, each.memory_bytes, each.gpus * WHOLE_GPU_MILLI) for each in machines])
    # Each row is the change at one time: in the machines in use, and in the load of each resource.
    changes, tasks_on = np.zeros((len(times_s), 4), np.int64), Counter[str]()
    starts, ends = (times_s.searchsorted([each[at] for each in stays]).tolist() for at in (2, 3))
    for at, sign, stay in sorted([*zip(starts, repeat(1), stays), *zip(ends, repeat(-1), stays)]):
        asked, was_in_use = trace[stay.task].task.resources, tasks_on[stay.machine] > 0
        tasks_on[stay.machine] += sign
        opened = (tasks_on[stay.machine] > 0) - was_in_use
        changes[at] += opened, sign * asked.cpu_milli, sign * asked.memory_bytes, sign * asked.gpu_milli
    in_use, *loads = changes.cumsum(axis=0).T
    held_by_largest = np.vstack(([0, 0, 0], -np.sort(-sizes, axis=0).cumsum(axis=0))).T
    bound = np.max([held.searchsorted(load) for held, load in zip(held_by_largest, loads, strict=True)], axis=0)
    return MachinesOverTime(times_s, in_use.astype(float), bound.astype(float))


def summarise(policy: str, trace: Sequence[TimedTask], stays: list[Stay], counts: MachinesOverTime) -> ReplaySummary:
    placed = {each.task for each in stays}
    hours, machine_hours = float(np.ptp(counts.times_s)) / 3600, counts.hours(counts.in_use)
    dropped = Counter(each.job for number, each in enumerate(trace) if number not in placed and each.job)
    return ReplaySummary(
        policy=policy,
        tasks=len(trace),
        dropped=len(trace) - len(placed),
        moves=len(stays) - len(placed),
        hours=round(hours, 6),
        machine_hours=round(machine_hours, 2),
        mean_machines=round(machine_hours / hours, 2) if hours else 0.0,
        peak_machines=int(counts.in_use.max()),
        bound_machine_hours=round(counts.hours(counts.bound), 2),
        dropped_by_job=dict(dropped.most_common()),
    )
