"""The latest commits, for watches. All readers share one copy, and each has only a place in it."""

from collections import deque

from packhorse.model.attempt import Assignment
from packhorse.model.change import Batch, JobRemoved
from packhorse.model.job import Job
from packhorse.model.machine import Machine

MOST_CHANGES = 200_000

Watched = Job | JobRemoved | Assignment | Machine
_WATCHED = frozenset((Job, JobRemoved, Assignment, Machine))


class RecentCommits:
    def __init__(self, revision: int) -> None:
        self.revision, self._size = revision, 0
        self._commits = deque[list[Watched]]()

    @property
    def oldest(self) -> int:
        """The earliest revision that a watch can resume from."""
        return self.revision - len(self._commits)

    def add(self, batch: Batch) -> None:
        changes: list[Watched] = [each for each in batch.changes if type(each) in _WATCHED]  # type: ignore[misc]
        self._commits.append(changes)
        self.revision, self._size = batch.counters.revision, self._size + len(changes) + 4
        while self._size > MOST_CHANGES and len(self._commits) > 1:
            self._size -= len(self._commits.popleft()) + 4

    def at(self, revision: int) -> list[Watched]:
        return self._commits[revision - self.oldest - 1]
