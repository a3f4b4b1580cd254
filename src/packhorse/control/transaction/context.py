"""What every rule is given to work with."""

from packhorse.cell.cell import Cell
from packhorse.control.transaction.assignments import Assignments
from packhorse.control.transaction.change_log import ChangeLog
from packhorse.control.transaction.clock import Clock
from packhorse.control.transaction.decisions import DecisionRecorder
from packhorse.control.transaction.dispatch import Dispatch
from packhorse.control.transaction.guard import Guard
from packhorse.control.transaction.slices import Slice
from packhorse.control.transaction.updates import Updates
from packhorse.control.transaction.wakeups import Wakeups
from packhorse.model.event import Now


class RuleContext:
    """The cell, and the parts that collect what the next commit will hold and cause. It lasts as long as its leader.

    There is no rollback. A rule checks a request in full before it records the first change.
    """

    def __init__(self, cell: Cell, now: Now) -> None:
        self.cell = cell
        self.log = ChangeLog(cell)
        self.clock = Clock(cell, self.log, now)
        self.guard = Guard(cell)
        self.reconciling, self.placing = Slice(), Slice()
        self.wakeups = Wakeups(cell)
        self.dispatch = Dispatch(cell, self.guard)
        self.decisions = DecisionRecorder(cell, self.log, self.clock, self.wakeups)
        self.updates = Updates(cell, self.log, self.wakeups, self.dispatch)
        self.assignments = Assignments(cell, self.log, self.clock, self.wakeups, self.decisions, self.dispatch)
