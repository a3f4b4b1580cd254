"""Takes in what a machine says about its assignments."""

from packhorse.control.journal import Journal
from packhorse.control.pins import take_pins
from packhorse.control.trouble import note_failure
from packhorse.model.attempt import End, Phase
from packhorse.model.order import Report


def take_reports(journal: Journal, machine: str, reports: list[Report]) -> None:
    """A machine speaks only for what is on it. Anything else it runs, it is told to stop by omission."""
    residents = journal.cell.residents[machine]
    for report in reports:
        assignment = residents.get(report.id)
        if assignment and not assignment.lease and report.progress.follows(assignment.progress):
            never_arrived = report.progress.attempt < assignment.progress.attempt
            journal.advance(assignment, assignment.progress.ended(End.STOPPED) if never_arrived else report.progress)
            if (preparation := report.progress.preparation) and preparation.resolved:
                take_pins(journal, assignment, preparation.resolved)
            if last_exit := report.progress.last_exit:
                if last_exit.end is End.OOM and last_exit != assignment.progress.last_exit:
                    journal.out_of_memory.append(assignment)
                note_failure(journal, assignment, report.progress)
        if report.progress.phase is Phase.ENDED:
            journal.dispatch.forget(machine, report.id)
            if not assignment:
                journal.confirm_gone(machine, [report.id])


def take_all_reports(journal: Journal, machine: str, reports: list[Report]) -> None:
    """On connecting, a machine reports all that it has."""
    take_reports(journal, machine, reports)
    if strays := journal.cell.strays.get(machine):
        journal.confirm_gone(machine, strays - {each.id for each in reports})
