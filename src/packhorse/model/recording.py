"""What is recorded beside a cell's changes, so that its decisions can be made again."""

from enum import StrEnum

from msgspec import Struct, field

from packhorse.model.job import JobKey
from packhorse.model.move import Move
from packhorse.model.settings import Settings


class Term(Struct, frozen=True, kw_only=True):
    """A master has begun to lead. Its settings and code stay as they are until the next term."""

    epoch: int
    at: float
    release: str
    settings: Settings
    policies: dict[str, str]  # their versions


class LastAssignments(Struct, frozen=True):
    """By machine's row, its latest assignment. That may be long gone, so the records do not say."""

    by_row: list[int] = field(name="last_assignments")


class CallPurpose(StrEnum):
    PLACE = "place"  # or say why they must wait
    SWAP = "swap"
    MOVE = "move"
    RETRY = "retry"
    STAY = "stay"  # place them only where they are leaving


class SchedulerCall(Struct, gc=False, array_like=True):
    """One question to the built-in scheduler. It stands among the changes, after all that the answer could see."""

    purpose: CallPurpose
    job: JobKey
    tasks: list[int]
    waiting: int  # how many of the job's tasks were
    now_s: float
    assignment: int  # the counter, which seeds its choices
    decisions: tuple[int, int] = (0, 0)  # the first and the last that came of it
    replaces: int | None = None
    move: Move | None = None
    on_fallback: bool = False  # the tasks were to get the last good version
