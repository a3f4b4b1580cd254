"""Tracks why this machine cannot start tasks, and decides whether the machine or the job caused a failed start."""

import errno
import logging
import os
from collections.abc import Callable

from packhorse.drivers.keeper import CANNOT_SET_UP, CANNOT_SPAWN
from packhorse.drivers.sandbox import CannotStartError
from packhorse.logbook import event

log = logging.getLogger(__name__)


class Faults:
    """The machine's current faults. Each has a kind, and a message that stays the same until the fault is cleared."""

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._clauses: dict[str, str] = {}

    def __contains__(self, kind: str) -> bool:
        return kind in self._clauses

    @property
    def clauses(self) -> tuple[str, ...]:
        return tuple(self._clauses.values())

    def add(self, kind: str, clause: str) -> None:
        if kind not in self._clauses:
            self._clauses[kind] = clause
            log.warning("this machine takes no new tasks: %s", clause, extra=event("fault.began", kind=kind))
            self.on_change()

    def clear(self, kind: str) -> None:
        if clause := self._clauses.pop(kind, None):
            log.info("this fault is over: %s", clause, extra=event("fault.ended", kind=kind))
            self.on_change()


DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE)
_SHORTAGES = (*DISK_ERRORS, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_JOBS_ERRORS = (errno.ENAMETOOLONG, errno.E2BIG)  # a path or an argument that no machine would take


def is_machines_error(error: Exception) -> bool:
    """Return whether an error in setting a task up is the machine's fault.

    The agent sets tasks up in its own directories, so nearly every error from the operating system is.
    """
    if isinstance(error, CannotStartError):
        return error.displaced
    if isinstance(error, OSError):
        return error.errno not in _JOBS_ERRORS
    return isinstance(error, MemoryError) or "can't start new thread" in str(error)


def came_before_the_program(keepers_error: str) -> bool:
    """Return whether a keeper failed before it looked for the task's program.

    Every release's keeper uses these words.
    """
    return keepers_error.startswith((CANNOT_SPAWN, CANNOT_SET_UP))


def is_machines_keeper_error(keepers_error: str) -> bool:
    return came_before_the_program(keepers_error) or keepers_error.endswith(tuple(map(os.strerror, _SHORTAGES)))
