"""Filters: which machines may take a task, how many each, and what removed the others.

A filter yields bounds. To add one, write the function, list it below, and word its refusal in `reasons`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import Bound, Machines, bounds, emptied
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Refusal
from packhorse.model.job import Kind
from packhorse.model.machine import Driver

Filter = Callable[[Cell, JobState, Machines], Iterable[Bound]]

_UNBOUNDED = 2**31


def ready(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    yield Bound("ready", cell.columns.ready.take(machines.rows))


def driver(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    wanted = Driver.CONTAINER if job.spec.image else Driver.PROCESS
    has_it = cell.columns.derived(
        wanted,
        lambda: np.array([wanted in machine.spec.drivers for machine in cell.columns.machines], np.bool_),
    )
    yield Bound("driver", has_it.take(machines.rows), wanted.value)


def gpu_model(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    if models := job.spec.resources.gpu_models:
        wanted = {model.casefold() for model in models}
        has_one = cell.columns.derived(
            ("gpu_model", models),
            lambda: cell.columns.attribute("gpu_model").where(lambda model: (model or "").casefold() in wanted),
        )
        yield Bound("gpu_model", has_one.take(machines.rows), " or ".join(models))


def resources(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    return bounds(cell.columns, machines, job.need)


# These look only at a machine's spec, so their verdict stands whatever runs there.
STANDING: tuple[Filter, ...] = (driver, gpu_model)
FILTERS: tuple[Filter, ...] = (ready, *STANDING, resources)


def equivalence_class(job: JobState) -> Hashable:
    """Jobs with equal keys pass and fail every filter alike."""
    spec = job.spec
    return (
        job.need,
        spec.image is None,
        spec.resources.gpu_models,
        job.key if spec.kind is Kind.SYSTEM else None,
    )


def narrow(
    cell: Cell, job: JobState, machines: Machines, filters: Iterable[Filter] = FILTERS
) -> tuple[Ints, tuple[Refusal, ...]]:
    """How many of the job's tasks each machine has room for, and what refused those with none."""
    room, left = np.full(len(machines), _UNBOUNDED), len(machines)
    refusals: list[Refusal] = []
    for each in filters:
        for bound in each(cell, job, machines):
            before = room
            room = room * bound.room if bound.room.dtype == np.bool_ else np.minimum(room, bound.room.clip(0))
            if removed := left - int(np.count_nonzero(room)):
                left -= removed
                refusals.append(_refusal(cell, machines, bound, removed, before, room))
    return room, tuple(refusals)


def _refusal(cell: Cell, machines: Machines, bound: Bound, removed: int, before: Ints, after: Ints) -> Refusal:
    if bound.offered is None:
        return Refusal(bound.name, removed, bound.detail, bound.needs)
    refused = np.flatnonzero((before > 0) & (after == 0))
    closest = refused[bound.offered.take(refused).argmax()]
    on = cell.columns.machines[machines.rows[closest]].name
    return Refusal(bound.name, removed, bound.detail, bound.needs, max(0, int(bound.offered[closest])), on)


def all_rows(cell: Cell) -> Rows:
    return np.arange(len(cell.columns))


def suitable(cell: Cell, job: JobState) -> Mask:
    """The machines that pass the job's standing rules and would hold its task when empty."""

    def compute() -> Mask:
        machines = emptied(Machines.of(cell.columns, all_rows(cell), job.need))
        return narrow(cell, job, machines, (*STANDING, _resources_when_empty))[0] > 0

    return cell.columns.derived(("suitable", equivalence_class(job)), compute)


def _resources_when_empty(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    return (bound for bound in resources(cell, job, machines) if bound.name != "host_port")


def eligible(cell: Cell, job: JobState) -> Mask:
    """The suitable machines that are taking tasks."""
    return suitable(cell, job) & cell.columns.ready[: len(cell.columns)]
