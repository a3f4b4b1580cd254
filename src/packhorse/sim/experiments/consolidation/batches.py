"""Orders the jobs for packing, and orders the machines that each batch of jobs should open."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.fit import Machines, room_for
from packhorse.cell.job_state import JobState
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.rules import HOST, Mode
from packhorse.scheduler.policy import Floats
from packhorse.scheduler.static_filters import admitted, static_key
from packhorse.sim.experiments.consolidation.amounts import GPUS, ResourceVectors


class JobBatch(NamedTuple):
    """Jobs that suit the same machines, in packing order."""

    jobs: list[JobState]
    rows: Rows  # the machines that suit them, the most useful first


class Affinities(NamedTuple):
    """The hard affinities between jobs, in both directions."""

    followers: defaultdict[JobKey, list[JobState]]  # for each job, the jobs that must be near it
    leaders: defaultdict[JobKey, set[JobKey]]  # for each job, the jobs that it must be near


def affinities_of(cell: Cell, work: list[JobState]) -> Affinities:
    followers, leaders = defaultdict[JobKey, list[JobState]](list), defaultdict[JobKey, set[JobKey]](set)
    hard = [(job, rule) for job in work for rule in job.spec.affinity if rule.weight is None]
    for job, rule in hard:
        for other in cell.labelled.may_match(job.key.namespace, rule.labels):
            is_leader = not other.spec.kind.one_per_machine and rule.selects(other.spec.labels)
            if is_leader and other.key not in leaders[job.key]:
                followers[other.key].append(job)
                leaders[job.key].add(other.key)
    return Affinities(followers, leaders)


def batched(cell: Cell, work: list[JobState], amounts: ResourceVectors, affinities: Affinities) -> list[JobBatch]:
    """Group the jobs into batches. The batches with the fewest suitable machines come first."""
    leading = {key for keys in affinities.leaders.values() for key in keys}
    offers, batches = amounts.free(np.arange(len(cell.columns))), []
    for jobs, rows in _by_machines(cell, work):
        theirs = offers[rows]
        useful_first = rows[_by_usefulness(theirs, amounts.demand(jobs))]
        batches.append(JobBatch(_hardest_first(jobs, theirs, amounts, leading), useful_first))
    return sorted(batches, key=lambda each: len(each.rows))


def _by_machines(cell: Cell, work: list[JobState]) -> list[tuple[list[JobState], Rows]]:
    """Group the jobs that suit exactly the same machines, and return each group with its machines."""
    suited: dict[Hashable, list[JobState]] = {}
    by_mask: dict[bytes, list[JobState]] = {}
    for job in work:
        if (key := (static_key(cell, job.spec), job.need)) not in suited:
            has_room = room_for(cell.columns, Machines.all(cell.columns, job.need), job.need) > 0
            suited[key] = by_mask.setdefault((admitted(cell, job.spec) & has_room).tobytes(), [])
        suited[key].append(job)
    return [(jobs, np.frombuffer(mask, np.bool_).nonzero()[0]) for mask, jobs in by_mask.items()]


def _by_usefulness(offers: Floats, demand: Floats) -> Rows:
    """Order machines by the fewest GPUs that they would leave idle, and then by how much of the demand they hold."""
    asked = demand > 0
    holds = (offers[:, asked] / demand[asked]).min(axis=1, initial=np.inf)
    idle_gpus = offers[:, GPUS] * (not demand[GPUS])
    return np.lexsort((-holds, idle_gpus))


def _hardest_first(
    jobs: list[JobState], offers: Floats, amounts: ResourceVectors, leading: set[JobKey]
) -> list[JobState]:
    """Put first the jobs that others must be near, then jobs that need many machines, then jobs with large tasks."""
    per_unit = 1 / offers.sum(axis=0).clip(1)
    return sorted(
        jobs, key=lambda job: (job.key not in leading, -_hosts(job.spec), -max(amounts.per_task(job) * per_unit))
    )


def _hosts(spec: JobSpec) -> int:
    """Estimate how many machines the job's rules require, however small its tasks are."""
    repels_itself = any(rule.weight is None and rule.selects(spec.labels) for rule in spec.anti_affinity)
    is_apart = repels_itself or spec.ports or spec.max_per_machine or HOST in spec.spread.max_skew
    return spec.replicas if spec.replicas > 1 and (is_apart or spec.spread.host is Mode.REQUIRE or spec.gang) else 0
