"""Tracks a reader's position in one task's output."""

from collections.abc import Callable, Iterator

from packhorse.wire.api import LogPage


class LogCursor:
    """A position in one task's output, as returned by `Client.log_cursor`.

    The cursor follows the task across restarts and across moves to another machine. `ended` is true when the task has
    ended and all of its output has been read.
    """

    def __init__(self, fetch: Callable[[int | None, int], LogPage], offset: int) -> None:
        self._fetch = fetch
        self._offset = offset
        self._assignment: int | None = None
        self.ended = False

    def read(self) -> Iterator[bytes]:
        """Yield the output that has been written since the last call, without waiting for more."""
        page = self._fetch(self._assignment, self._offset)
        while True:
            self._assignment = page.assignment
            self._offset = page.offset + len(page.data)
            if page.data:
                yield page.data
                page = self._fetch(self._assignment, self._offset)
                continue
            if page.ended and (latest := self._fetch(None, 0)).assignment != page.assignment:
                page = latest  # the task was placed again, and has a new log
                continue
            self.ended = page.ended
            return
