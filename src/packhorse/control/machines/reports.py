"""Applies what an agent reports about the assignments on its machine.

A report gives an assignment's whole progress, and not a difference. Progress only advances, so a report that comes late
or twice changes nothing. A report counts only if the cell has that assignment on that machine. An agent stops anything
else that it runs when it finds that missing from its whole set of assignments.

When an assignment has ended, the agent is told to forget it. That order is sent only after the commit, so an end that a
failover loses is reported again.
"""

from packhorse.control.storage.image_pins import take_pins
from packhorse.control.storage.volumes import take_inventory
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import End, Phase
from packhorse.model.inventory import Inventory
from packhorse.model.order import Report


def take_reports(ctx: RuleContext, machine: str, reports: list[Report]) -> None:
    """Advance the machine's assignments by its reports, and pass on resolved image tags and the ends of attempts."""
    residents = ctx.cell.residents[machine]
    for report in reports:
        assignment = residents.get(report.id)
        if assignment and not assignment.lease and report.progress.follows(assignment.progress):
            # Only an end can follow with a lower attempt number. The agent then never had the current attempt.
            never_arrived = report.progress.attempt < assignment.progress.attempt
            progress = assignment.progress.ended(End.STOPPED) if never_arrived else report.progress
            ctx.assignments.advance(assignment, progress)
            if (preparation := report.progress.preparation) and preparation.resolved:
                take_pins(ctx, assignment, preparation.resolved)
            if (last_exit := progress.last_exit) and last_exit != assignment.progress.last_exit:
                ctx.wakeups.note_exit(assignment, progress)
        if report.progress.phase is Phase.ENDED:
            ctx.dispatch.forget(machine, report.id)
            if not assignment:
                ctx.assignments.confirm_gone(machine, [report.id])


def take_all_reports(ctx: RuleContext, machine: str, reports: list[Report]) -> None:
    """Apply the full set of reports that an agent sends on connecting. An orphan that it omits has gone."""
    take_reports(ctx, machine, reports)
    if orphans := ctx.cell.orphans.get(machine):
        ctx.assignments.confirm_gone(machine, orphans - {each.id for each in reports})


class ReportInbox:
    """Applies reports and inventories under the guard.

    An agent sends each of them once on a link. So if a rule raises an exception, the message is kept for another try.
    """

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._reports: dict[tuple[str, int], Report] = {}
        self._inventory: dict[str, Inventory] = {}

    def take_reports(self, machine: str, reports: list[Report]) -> None:
        with self._ctx.guard.around("taking in a machine's reports"):
            take_reports(self._ctx, machine, reports)
            return
        self._reports |= {(machine, each.id): each for each in reports}

    def take_inventory(self, inventory: Inventory) -> None:
        self._inventory[inventory.machine] = inventory
        with self._ctx.guard.around("taking in what a machine holds"):
            take_inventory(self._ctx, inventory)
            del self._inventory[inventory.machine]

    def try_again(self) -> None:
        """Apply the kept messages again, one report at a time, so that a bad report holds up no other."""
        reports, self._reports = self._reports, {}
        for (machine, _), report in reports.items():
            self.take_reports(machine, [report])
        for inventory in list(self._inventory.values()):
            self.take_inventory(inventory)
