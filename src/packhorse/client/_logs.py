"""A reader's place in one task's output."""

from collections.abc import Callable, Iterator

from packhorse.wire.api import LogPage


class LogCursor:
    """Goes on across restarts, and across moves to another machine."""

    def __init__(self, fetch: Callable[[int | None, int], LogPage], offset: int) -> None:
        self._fetch, self._offset = fetch, offset
        self._assignment: int | None = None
        self.ended = False  # the task has ended, and all of its output has been read

    def read(self) -> Iterator[bytes]:
        """What has been written since the last call."""
        page = self._fetch(self._assignment, self._offset)
        while True:
            self._assignment, self._offset = page.assignment, page.offset + len(page.data)
            if page.data:
                yield page.data
                page = self._fetch(self._assignment, self._offset)
                continue
            if page.ended and (latest := self._fetch(None, 0)).assignment != page.assignment:
                page = latest
                continue
            self.ended = page.ended
            return
