"""The jobs that are due to be reconciled, in the order of their turns."""

from collections import Counter, OrderedDict

from packhorse.cell.cell import Cell
from packhorse.model.job import JobKey

_STOPPED = -1  # in place of a priority


class DueJobs:
    """Two queues. A job that a user has just changed goes before the others, of which a drain can make thousands.

    A job that needs another turn goes to the back, so a large job delays the others by one turn at a time.
    """

    def __init__(self, cell: Cell) -> None:
        """A new leader begins with every job due."""
        self._jobs = cell.jobs
        # Each has the jobs' priorities as of when they joined it.
        self._requested, self._others = OrderedDict[JobKey, int](), OrderedDict[JobKey, int]()
        self._priorities = Counter[int]()
        for job in sorted(cell.jobs.values(), key=lambda job: job.job.arrival):
            self.add(job.key)

    def __bool__(self) -> bool:
        return bool(self._requested or self._others)

    def __contains__(self, key: JobKey) -> bool:
        return key in self._others or key in self._requested

    def add(self, key: JobKey) -> None:
        if key not in self._others and key not in self._requested:
            self._join(self._others, key)

    def add_requested(self, key: JobKey) -> None:
        self.discard(key)
        self._join(self._requested, key)

    def discard(self, key: JobKey) -> None:
        if (priority := self._requested.pop(key, self._others.pop(key, None))) is not None:
            self._priorities[priority] -= 1

    def take(self) -> JobKey:
        key, priority = (self._requested or self._others).popitem(last=False)
        self._priorities[priority] -= 1
        return key

    def any_above(self, priority: int) -> bool:
        """Return whether a job of a higher priority is due. It may turn out to need the room that is free."""
        return bool(self) and any(jobs and each > priority for each, jobs in self._priorities.items())

    @property
    def any_stopped(self) -> bool:
        """Whether a job that has been stopped is due. Its tasks may have yet to give up their room."""
        return self._priorities[_STOPPED] > 0

    def _join(self, queue: OrderedDict[JobKey, int], key: JobKey) -> None:
        job = self._jobs.get(key)
        queue[key] = priority = _STOPPED if job is None or job.job.stopped else job.spec.priority
        self._priorities[priority] += 1
