"""Shows the effect of a policy by placing all of the cell's work afresh, since a change of policy moves no task."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.control.whatif.fork import Fork, ForkContext
from packhorse.model.capture import Capture
from packhorse.model.event import UsageReported
from packhorse.model.job import JobKey
from packhorse.model.move import Round
from packhorse.model.settings import Settings
from packhorse.model.usage import Loans


def repacked(capture: Capture, settings: Settings, context: ForkContext) -> Fork:
    """Return a fork in which every live task has been placed again under these settings.

    Finished tasks stay finished, and a task that has a volume stays with it. Once a task is placed, it lends as much
    as it does in the real cell, since the rest of the work may need that room.
    """
    records = capture.records
    emptied = structs.replace(
        records,
        jobs=[structs.replace(job, booking=None, rollout=None) for job in records.jobs],
        assignments=[each for each in records.assignments if not each.live],
        pending_causes={},
        loans=[],
        round=Round(),
    )
    tasks = len(records.assignments) - len(emptied.assignments)
    context = context._replace(stage=f"placing afresh by {settings.policy_name}", tasks=tasks)
    fork = Fork(structs.replace(capture, records=emptied, settings=settings), context)
    kept = {key: size for loans in records.loans for key, size in loans.reservations.items()}
    reservations = {(each.job, each.task): kept[each.id] for each in records.assignments if each.id in kept}
    placed = -1
    while reservations and fork.complete and placed < len(fork.placed):
        placed = len(fork.placed)
        fork.play(_loans(fork.cell, reservations))
    return fork


def _loans(cell: Cell, reservations: dict[tuple[JobKey, int], tuple[int, int]]) -> list[UsageReported]:
    """Return the reports in which the tasks keep only these reservations, which are by job and task."""
    reports = []
    for name, residents in cell.residents.items():
        kept = {key: size for key, each in residents.items() if (size := reservations.get((each.job, each.task)))}
        if kept and (loans := Loans(name, kept)) != cell.loans.get(name):
            reports.append(UsageReported(name, [], loans))
    return reports
