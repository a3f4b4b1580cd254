"""Keeps a restore from running an `at_most_once` batch task a second time."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.model.attempt import End, Exit
from packhorse.model.job import Kind
from packhorse.model.order import Report
from packhorse.store.store import RESTORE_GAP

_DETAIL = "result unknown, as the cell was restored from a backup that is older than its end"


def forgotten_results(cell: Cell, machine: str, reports: list[Report]) -> list[Report]:
    """Reports of failure for such tasks that the backup has on this machine, and that its agent no longer knows.

    An agent forgets a task once its end is on record, and the restore has undone that record. Told to run the task, the
    agent would take it for a new one.
    """
    known, found = {each.id for each in reports}, []
    for each in cell.residents.get(machine, {}).values():
        if cell.counters.assignment - each.id >= RESTORE_GAP and each.active and each.id not in known:
            spec, progress = cell.jobs[each.job].spec, each.progress
            if spec.at_most_once and spec.kind is Kind.BATCH and not each.withheld:
                last_exit = Exit(progress.attempt, End.FAILED, detail=_DETAIL)
                ended = structs.replace(progress.ended(End.FAILED), failures=progress.failures + 1, last_exit=last_exit)
                found.append(Report(each.id, ended))
    return found
