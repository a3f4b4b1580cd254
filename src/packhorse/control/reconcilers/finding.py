"""What the examination of one task finds: what the task needs, and what it uses of its job's disruption allowance."""

from enum import Enum, auto
from typing import NamedTuple

from packhorse.model.attempt import StopCause


class Candidate(Enum):
    """The condition of an old task that a trial may update now."""

    SERVING = auto()
    UNHEALTHY = auto()
    STARTING = auto()


class Finding(NamedTuple):
    """A task *serves* if it is healthy and its machine is within reach."""

    missing: bool = False  # it needs a place
    exiting: bool = False  # it needs a place, and its old attempt is still exiting
    outdated: StopCause | None = None  # why it must be replaced, if it still serves and has no replacement yet
    old: int = 0  # the position of the assignment to replace, among the task's assignments
    unavailable: bool = False  # nothing serves for it
    withheld: bool = False  # its next attempt waits for an earlier one to end
    surging: int = 0  # how many of its assignments run beside another
    in_transition: bool = False  # it is being replaced or is due to be, so any report may let the job go on
    # The remaining fields are set only while a version is on trial.
    candidate: Candidate | None = None
    updated: bool = False  # it has an assignment of the new version that may stay
    new_serves: bool = False  # that assignment serves
    unproven: bool = False  # that assignment has never been healthy
    updating_surge: bool = False  # that assignment uses the surge
    unready_surge: bool = False  # that assignment runs beside an old one, and does not serve yet
    stays_new: bool = False  # it needs a place, and must get the new version there


SETTLED = Finding()
