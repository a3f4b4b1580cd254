"""Lets the agent cancel a request to start a process, even if the keeper that has the request is frozen."""

import contextlib
import os
from pathlib import Path


class Permit:
    """An empty file that is listed last among the cgroup files which a new process must write itself into.

    Under a keeper of any release, a process that has started has therefore written to the file, and no process can
    start once the file has been deleted.
    """

    def __init__(self, directory: Path, attempt: int) -> None:
        self.path = directory / f"permit.{attempt}"

    def grant(self) -> None:
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))

    def was_used(self) -> bool | None:
        """Return whether a process has written to the permit, or None if the permit does not exist."""
        try:
            return self.path.stat().st_size > 0
        except OSError:
            return None

    def withdraw(self) -> bool:
        """Delete the permit, and return whether that was in time to prevent the start.

        A file that cannot be opened or deleted cannot be written either, so that counts as in time.
        """
        if self.was_used():
            return False
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            self.path.unlink()
            return not file.read(1)
        return True

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
