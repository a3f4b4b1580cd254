"""Marks on the fields of a job, which say how Packhorse must treat each.

A field is marked in its annotation, as in `priority: Annotated[int, Mark.WHOLE_JOB]`. A field with no mark is shown to
whoever may see the job, and a change to it restarts the job's tasks.
"""

from enum import Enum, auto
from typing import get_args

from msgspec import Struct


class Mark(Enum):
    """How a field must be treated. The first three all mean that a change to the field restarts no task."""

    IN_PLACE = auto()
    WHOLE_JOB = auto()  # the newest value holds even for a task that is started from an earlier version
    TASK_SETTING = auto()  # agents apply the new value to running tasks, so `Template` has a field of the same name
    SECRET = auto()  # it may hold a password, so it is hidden from snapshots and from outside schedulers


def marked(kind: type[Struct], *marks: Mark) -> tuple[str, ...]:
    """Return the names of the fields that have any of these marks."""
    return tuple(name for name, hint in kind.__annotations__.items() if any(mark in get_args(hint) for mark in marks))
