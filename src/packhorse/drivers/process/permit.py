"""Lets the agent take back a request to start a process, even from a keeper that is frozen."""

import contextlib
import os
from pathlib import Path


class Permit:
    """An empty file, listed last among the cgroup files that a new process must write itself into.

    So under a keeper of any release, a process that has started has written to the file, and none can start
    once the file has gone.
    """

    def __init__(self, directory: Path, attempt: int) -> None:
        self.path = directory / f"permit.{attempt}"

    def grant(self) -> None:
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))

    def was_used(self) -> bool | None:
        """None if there is no such permit."""
        try:
            return self.path.stat().st_size > 0
        except OSError:
            return None

    def withdraw(self) -> bool:
        """Returns whether that was in time. A file that cannot be opened or deleted cannot be written either."""
        if self.was_used():
            return False
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            self.path.unlink()
            return not file.read(1)
        return True

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
