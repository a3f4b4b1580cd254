"""Keeps an outside scheduler's own copy of the cell, and selects the changes that the copy is made from."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.change import KINDS, Batch, Change, Checkpoint, Counters, Pinned, Snapshot
from packhorse.model.external import WaitingTasks
from packhorse.model.recording import SchedulerCall
from packhorse.model.settings import Settings

# By tag, the kinds of change that an outside scheduler is sent: those that steer placement.
SYNCED = {kind.tag: kind.type for kind in KINDS.values() if kind.number is not None and kind.type is not SchedulerCall}


def whole(checkpoint: Checkpoint) -> Iterator[Change]:
    """Yield the changes from which a mirror of this checkpoint can be made."""
    snapshot = checkpoint.records
    yield from filter(_is_synced, snapshot.records())
    yield from (Pinned(job, specs) for job, specs in snapshot.earlier_specs.items())
    yield checkpoint.last_assignments


def synced_changes(batches: Iterable[Batch]) -> Iterator[Change]:
    """Yield the changes in these commits that a mirror must follow."""
    return (change for batch in batches for change in batch.changes if _is_synced(change))


def _is_synced(change: Change) -> bool:
    return KINDS[type(change)].tag in SYNCED


class Mirror:
    """A copy of the cell that follows the leader's commits, and may lag behind them."""

    def __init__(self, counters: Counters, settings: Settings, records: Iterable[Change]) -> None:
        """`records` are the changes that `whole` yields."""
        snapshot, rest = Snapshot(counters=counters), list[Change]()
        for record in records:
            if KINDS[type(record)].snapshot_field:
                snapshot.add([record])
            elif type(record) is Pinned:
                snapshot.earlier_specs[record.job] = record.specs
            else:
                rest.append(record)
        self.cell = Cell(snapshot, settings, -math.inf)
        self.follow(counters, rest)

    def follow(self, counters: Counters, changes: Iterable[Change]) -> None:
        self.cell.follow(Batch(counters, list(changes)))

    def waiting(self, wanted: WaitingTasks) -> JobState | None:
        """Return the job with these tasks marked as waiting, or None if the copy shows that they need no place.

        Which tasks wait is not replicated, so the master says that separately. The copy may be a little ahead of it.
        """
        job = self.cell.jobs.get(wanted.job)
        if job is None or job.job.stopped or not wanted.tasks:
            return None
        if wanted.version not in (job.job.version, job.fallback().job.version):
            return None
        job.scheduling.on_fallback = set() if wanted.version == job.job.version else set(wanted.tasks)
        others = range(len(wanted.tasks) - wanted.waiting, 0)  # stand-ins, since only their number matters
        job.scheduling.waiting = OrderedDict.fromkeys([*wanted.tasks, *others], self.cell.now_s)
        return job
