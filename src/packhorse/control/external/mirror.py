"""An outside scheduler's own copy of the cell, and the records that it is made from."""

import math
from collections.abc import Iterable, Iterator

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.change import STEERING, TAGS, Batch, Change, Checkpoint, Counters, Pinned, Snapshot
from packhorse.model.external import Wanted
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import Job
from packhorse.model.machine import Machine
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.offer import Offer
from packhorse.model.recording import SchedulerCall
from packhorse.model.settings import Settings
from packhorse.model.usage import Loans

KINDS: dict[str, type] = {TAGS[kind]: kind for kind in STEERING if kind is not SchedulerCall}
_LISTS = {
    Namespace: "namespaces",
    Machine: "machines",
    Inventory: "inventory",
    Job: "jobs",
    Volume: "volumes",
    Eviction: "evictions",
    Loans: "loans",
    Offer: "offers",
    Assignment: "assignments",
}


def whole(checkpoint: Checkpoint) -> Iterator[Change]:
    """A snapshot, told as changes are."""
    records = checkpoint.records
    for name in _LISTS.values():
        yield from getattr(records, name)
    yield from (Pinned(job, specs) for job, specs in records.earlier_specs.items())
    yield from (records.mix, checkpoint.turns)


def news(batches: Iterable[Batch]) -> Iterator[Change]:
    return (change for batch in batches for change in batch.changes if TAGS[type(change)] in KINDS)


class Mirror:
    def __init__(self, counters: Counters, settings: Settings, records: Iterable[Change]) -> None:
        """Of what `whole` gave."""
        snapshot, rest = Snapshot(counters=counters), list[Change]()
        for record in records:
            if type(record) in _LISTS:
                getattr(snapshot, _LISTS[type(record)]).append(record)
            elif type(record) is Pinned:
                snapshot.earlier_specs[record.job] = record.specs
            else:
                rest.append(record)
        self.cell = Cell(snapshot, settings, -math.inf)
        self.follow(counters, rest)

    def follow(self, counters: Counters, changes: Iterable[Change]) -> None:
        self.cell.follow(Batch(counters, list(changes)))

    def waiting(self, wanted: Wanted) -> JobState | None:
        """Who waits is in no record, so the master says. The copy may be a little ahead of what it said."""
        job = self.cell.jobs.get(wanted.job)
        if job is None or job.job.stopped or not wanted.tasks:
            return None
        if wanted.version not in (job.job.version, job.fallback().job.version):
            return None
        job.scheduling.on_fallback = set() if wanted.version == job.job.version else set(wanted.tasks)
        others = range(len(wanted.tasks) - wanted.waiting, 0)  # of which it matters only how many they are
        job.scheduling.waiting = dict.fromkeys([*wanted.tasks, *others], self.cell.now_s)
        return job
