"""Keeps a restore from running an `at_most_once` batch task a second time."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.model.attempt import End, Exit
from packhorse.model.order import Report
from packhorse.store.store import RESTORE_GAP

_DETAIL = "result unknown, as the cell was restored from a backup that is older than its end"


def forgotten_results(cell: Cell, machine: str, reports: list[Report]) -> list[Report]:
    """Return failure reports for the `at_most_once` batch tasks whose results a restore may have lost.

    These are tasks that the backup placed on this machine, and that the machine's agent does not report. An agent
    forgets a task once the master has recorded its end, and the restore has undone that record. If the master ordered
    the task again, the agent would run it as a new task.
    """
    known = {report.id for report in reports}
    found = []
    for assignment in cell.residents.get(machine, {}).values():
        if cell.counters.assignment - assignment.id >= RESTORE_GAP and assignment.active and assignment.id not in known:
            spec = cell.jobs[assignment.job].spec
            progress = assignment.progress
            if spec.at_most_once and spec.kind.runs_to_completion and not assignment.withheld:
                last_exit = Exit(progress.attempt, End.FAILED, detail=_DETAIL)
                ended = structs.replace(progress.ended(End.FAILED), failures=progress.failures + 1, last_exit=last_exit)
                found.append(Report(assignment.id, ended))
    return found
