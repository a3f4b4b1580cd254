"""Packs a cell's work onto its own machines, batch by batch."""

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
    """Its machines in service and its jobs, each in a random order, with nothing placed."""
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
    """Each job once, with its machines. Those that a batch calls for are opened as it begins."""
    followers, leaders = affinities
    left = {job.key: batch.rows for batch in batches for job in batch.jobs}

    def with_followers(job: JobState) -> Iterator[tuple[JobState, Rows]]:
        """A job that must be near others goes straight after them, while there is room beside them."""
        queue = [job]
        for each in queue:
            yield each, left.pop(each.key)
            for follower in followers[each.key]:
                if follower.key in left and left.keys().isdisjoint(leaders[follower.key]):
                    queue.append(follower)

    for batch in batches:
        opener.open_for_demand([job for job in batch.jobs if job.key in left], batch.rows)
        for job in batch.jobs:
            if job.key in left and not leaders[job.key]:
                yield from with_followers(job)
    for job in work:  # those that wait for each other
        if job.key in left:
            yield from with_followers(job)


def _place_apart(cell: Cell, job: JobState, rows: Rows, opener: Opener) -> int:
    """Places without their affinity the tasks that found no room with it, and returns how many."""
    if not (job.scheduling.waiting and any(rule.weight is None for rule in job.spec.affinity)):
        return 0
    waiting = len(job.scheduling.waiting)
    cell.apply(structs.replace(job.job, spec=structs.replace(job.spec, affinity=())))
    opener.place(job, rows)
    return waiting - len(job.scheduling.waiting)
