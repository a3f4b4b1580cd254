"""Keeps the latest commits in memory for watches. All watches share one copy, and each keeps only its position."""

from collections import deque

from packhorse.model.attempt import Assignment
from packhorse.model.change import Batch, JobRemoved
from packhorse.model.job import Job
from packhorse.model.machine import Machine

MOST_CHANGES = 200_000

Watched = Job | JobRemoved | Assignment | Machine
_WATCHED = frozenset((Job, JobRemoved, Assignment, Machine))


class RecentCommits:
    """The watched changes of the latest commits, limited to about `MOST_CHANGES` changes."""

    def __init__(self, revision: int) -> None:
        self.revision = revision
        self._size = 0
        self._commits = deque[list[Watched]]()

    @property
    def oldest(self) -> int:
        """The earliest revision that a watch can resume from."""
        return self.revision - len(self._commits)

    def add(self, batch: Batch) -> None:
        changes: list[Watched] = [each for each in batch.changes if type(each) in _WATCHED]  # type: ignore[misc]
        self._commits.append(changes)
        self.revision = batch.counters.revision
        self._size = self._size + len(changes) + 4
        while self._size > MOST_CHANGES and len(self._commits) > 1:
            self._size -= len(self._commits.popleft()) + 4

    def at(self, revision: int) -> list[Watched]:
        """Return the watched changes of the commit that made this revision."""
        return self._commits[revision - self.oldest - 1]
