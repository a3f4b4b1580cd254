"""Packs a cell's work onto its own machines, batch by batch. The package's docstring gives the order."""

import random
from collections.abc import Callable, Iterator, Mapping

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.job_state import JobState
from packhorse.model.change import Counters, Snapshot
from packhorse.model.namespace import Namespace
from packhorse.model.settings import Settings
from packhorse.scheduler.policy import Policy
from packhorse.sim.experiments.consolidation.amounts import ResourceVectors
from packhorse.sim.experiments.consolidation.batches import Affinities, JobBatch, affinities_of, batched
from packhorse.sim.experiments.consolidation.opening import Opener
from packhorse.sim.experiments.consolidation.outcome import Consolidated, outcome_of
from packhorse.sim.experiments.consolidation.packing_cell import PackingCell
from packhorse.sim.experiments.footprint import is_in_service, work_of


def consolidated(
    source: Cell, settings: Settings, policies: Mapping[str, Policy], seed: int, progress: Callable[[int, int], None]
) -> Consolidated:
    return pack(PackingCell(emptied(source, seed), settings, policies), progress)


def emptied(source: Cell, seed: int) -> Snapshot:
    """Return the cell's machines in service and its jobs, each in a seeded random order, with nothing placed."""
    rng, jobs = random.Random(f"consolidation {seed}"), work_of(source)
    machines = [each for each in source.machines.values() if is_in_service(each)]
    rng.shuffle(machines)
    rng.shuffle(jobs)
    return Snapshot(
        counters=Counters(salt=seed),
        namespaces=[Namespace(spec=structs.replace(each.spec, reserved=())) for each in source.tenants.values()],
        machines=[structs.replace(each, number=row) for row, each in enumerate(machines)],
        jobs=jobs,
    )


def pack(packing_cell: PackingCell, progress: Callable[[int, int], None]) -> Consolidated:
    cell, amounts = packing_cell.cell, ResourceVectors(packing_cell.cell)
    work = [job for job in cell.jobs.values() if not job.spec.kind.one_per_machine]
    done, total, apart = 0, sum(job.spec.replicas for job in work), 0
    for job in packing_cell.system_jobs:
        progress(done, total)
        packing_cell.settle(job)
    opener, affinities = Opener(packing_cell, amounts), affinities_of(cell, work)
    batches = batched(cell, work, amounts, affinities)
    packing_cell.set_open(range(len(cell.columns)), False)
    for job, rows in _in_turn(work, batches, affinities, opener):
        progress(done, total)
        packing_cell.want(job)
        if len(rows):
            opener.place(job, rows)
            apart += _place_apart(cell, job, rows, opener)
        done += job.spec.replicas
    return outcome_of(packing_cell, apart)


def _in_turn(
    work: list[JobState], batches: list[JobBatch], affinities: Affinities, opener: Opener
) -> Iterator[tuple[JobState, Rows]]:
    """Yield each job once, with its suitable machines. Open the machines that a batch needs when the batch begins."""
    followers, leaders = affinities
    left = {job.key: batch.rows for batch in batches for job in batch.jobs}

    def with_followers(job: JobState) -> Iterator[tuple[JobState, Rows]]:
        """Yield a job and then the jobs that must be near it, while there is still room beside it."""
        queue = [job]
        for leader in queue:
            yield leader, left.pop(leader.key)
            for follower in followers[leader.key]:
                if follower.key in left and left.keys().isdisjoint(leaders[follower.key]):
                    queue.append(follower)

    for batch in batches:
        opener.open_for_demand([job for job in batch.jobs if job.key in left], batch.rows)
        for job in batch.jobs:
            if job.key in left and not leaders[job.key]:
                yield from with_followers(job)
    for job in work:  # any jobs that are left have affinities that form a cycle
        if job.key in left:
            yield from with_followers(job)


def _place_apart(cell: Cell, job: JobState, rows: Rows, opener: Opener) -> int:
    """Drop the job's affinity to place the tasks that found no room with it, and return how many were placed."""
    if not (job.scheduling.waiting and any(rule.weight is None for rule in job.spec.affinity)):
        return 0
    waiting = len(job.scheduling.waiting)
    cell.apply(structs.replace(job.job, spec=structs.replace(job.spec, affinity=())))
    opener.place(job, rows)
    return waiting - len(job.scheduling.waiting)
