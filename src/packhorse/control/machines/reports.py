"""Takes in what a machine says about its assignments."""

from packhorse.control.storage.image_pins import take_pins
from packhorse.control.storage.volumes import take_inventory
from packhorse.control.transaction.transaction import Transaction
from packhorse.model.attempt import End, Phase
from packhorse.model.inventory import Inventory
from packhorse.model.order import Report


def take_reports(txn: Transaction, machine: str, reports: list[Report]) -> None:
    """A machine speaks only for what is on it. Anything else it runs, it is told to stop by omission."""
    residents = txn.cell.residents[machine]
    for report in reports:
        assignment = residents.get(report.id)
        if assignment and not assignment.lease and report.progress.follows(assignment.progress):
            never_arrived = report.progress.attempt < assignment.progress.attempt
            progress = assignment.progress.ended(End.STOPPED) if never_arrived else report.progress
            txn.assignments.advance(assignment, progress)
            if (preparation := report.progress.preparation) and preparation.resolved:
                take_pins(txn, assignment, preparation.resolved)
            if (last_exit := progress.last_exit) and last_exit != assignment.progress.last_exit:
                txn.wakeups.note_exit(assignment, progress)
        if report.progress.phase is Phase.ENDED:
            txn.dispatch.forget(machine, report.id)
            if not assignment:
                txn.assignments.confirm_gone(machine, [report.id])


def take_all_reports(txn: Transaction, machine: str, reports: list[Report]) -> None:
    """On connecting, a machine reports all that it has."""
    take_reports(txn, machine, reports)
    if orphans := txn.cell.orphans.get(machine):
        txn.assignments.confirm_gone(machine, orphans - {each.id for each in reports})


class ReportInbox:
    """Takes in what machines say. An agent says each thing once, so what a rule fails on is kept for another try."""

    def __init__(self, txn: Transaction) -> None:
        self._txn = txn
        self._reports: dict[tuple[str, int], Report] = {}
        self._inventory: dict[str, Inventory] = {}

    def take_reports(self, machine: str, reports: list[Report]) -> None:
        with self._txn.guard.around("taking in a machine's reports"):
            take_reports(self._txn, machine, reports)
            return
        self._reports |= {(machine, each.id): each for each in reports}

    def take_inventory(self, inventory: Inventory) -> None:
        self._inventory[inventory.machine] = inventory
        with self._txn.guard.around("taking in what a machine holds"):
            take_inventory(self._txn, inventory)
            del self._inventory[inventory.machine]

    def try_again(self) -> None:
        """One report at a time, so that a bad one holds up no other."""
        reports, self._reports = self._reports, {}
        for (machine, _), report in reports.items():
            self.take_reports(machine, [report])
        for inventory in list(self._inventory.values()):
            self.take_inventory(inventory)
