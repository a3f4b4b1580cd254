"""What only the leader knows. It is not replicated, and rules write it directly instead of recording a change.

Everything else in a cell moves only by changes, so a standby and the database hold the same. A new leader starts with
the state in this module empty, and rebuilds it by reconciling every job and hearing from every machine.
"""

from collections import OrderedDict
from collections.abc import Collection

from msgspec import Struct, field

from packhorse.cell.recent_use import RecentUse
from packhorse.model.machine import MassSilence


class SchedulingState(Struct):
    """Which of one job's tasks wait for a place, and what came of the last try to place them."""

    # The tasks to place, in order, each with the time when it began to wait.
    waiting: OrderedDict[int, float] = field(default_factory=OrderedDict)
    # Each of these four is a part of `waiting`.
    on_fallback: set[int] = set()  # they are to get the last good version
    after_exit: set[int] = set()  # they must not start until their old attempt has ended
    still_assigned: set[int] = set()  # their old assignment is still on a machine that is lost or is stopping it
    provisional: set[int] = set()  # whether or how they wait depends on the job's other tasks, as in a surge
    # The cause in each waiting task's last decision. A new leader reads these from the record, to repeat none.
    causes: dict[int, str] = {}
    # Every waiting task has a cause of this kind on record, apart from some of those in `unexplained`.
    explained_as: str = ""
    unexplained: list[int] = []
    declined: str = ""  # why its outside scheduler last left it waiting
    hopeless: bool = False  # when it was last tried, even the empty cell would not have held it
    in_transition: bool = False  # some task is being replaced, so any report may let the job go on
    error: str = ""  # what a rule raised when it was last applied to this job

    def stop_waiting(self, tasks: Collection[int]) -> None:
        for task in tasks if self.waiting else ():
            self.waiting.pop(task, None)
        for task in tasks if self.causes else ():
            self.causes.pop(task, None)
        for part in filter(None, (self.on_fallback, self.after_exit, self.still_assigned, self.provisional)):
            part.difference_update(tasks)

    def forget_causes(self) -> None:
        self.causes, self.explained_as, self.unexplained = {}, "", []


class Observations(Struct):
    """What this leader has heard from the machines, or has failed to hear."""

    recent_use: RecentUse = field(default_factory=RecentUse)
    unheard: set[str] = set()  # ready machines that have yet to call since it began to lead
    mass_silence: MassSilence | None = None
    outdated_proxy_until_s: float = 0.0  # until when to report that a proxy expects undeclared routes, in cell time
    serving: set[str] = set()  # the machines to poll more often than the others, as they have endpoints of services
