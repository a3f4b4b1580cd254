"""Caches each machine's score for each class of task, until the machine changes."""

from collections.abc import Hashable

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.scheduler.policy import Policy, Scores, Task

_MOST_SCORES = 2_000_000  # about 100 MiB
_MOST_CLASSES = 4096


class _Entry:
    """The scores of one class of task, indexed by row."""

    def __init__(self, machines: int, parts: int) -> None:
        self.stamp = np.zeros(machines, np.int64)  # each row's change stamp when it was scored
        self.parts = np.zeros((machines, parts))
        self.device: np.typing.NDArray[np.int64] | None = None


class ScoreCache:
    """An LRU cache of scores. A new mix, or a change to the set of machines or their specs, discards them all.

    A class of task gets an entry only when it is seen for the second time, so one-off jobs cost no memory.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry | None] = {}  # the least recently used first; None if seen just once
        self._valid_for = (0, 0)

    def scores(self, policy: Policy, machines: Machines, task: Task) -> Scores:
        """Return the policy's scores, and recompute only those of the machines that have changed."""
        entry = self._entry(policy, task)
        if entry is None:
            return policy.score(machines, task)
        rows = machines.rows
        stamps = task.cell.columns.stamp.take(rows)
        if len(stale := (entry.stamp.take(rows) != stamps).nonzero()[0]):
            fresh, stale_rows = policy.score(machines[stale], task), rows.take(stale)
            entry.stamp[rows], entry.parts[stale_rows] = stamps, fresh.parts
            if fresh.device is not None:
                if entry.device is None:
                    entry.device = np.zeros(len(entry.stamp), np.int64)
                entry.device[stale_rows] = fresh.device
        return Scores(entry.parts.take(rows, 0), None if entry.device is None else entry.device.take(rows))

    def _entry(self, policy: Policy, task: Task) -> _Entry | None:
        if not getattr(policy, "cacheable", False):
            return None
        columns, entries = task.cell.columns, self._entries
        if self._valid_for != (task.cell.mix.revision, columns.derived.generation):
            self._valid_for = task.cell.mix.revision, columns.derived.generation
            self._entries = entries = dict.fromkeys(entries)
        variant = policy.variant(task) if hasattr(policy, "variant") else None
        key = type(policy), variant, task.need, task.spec.image, task.cell.locality.layers(task.spec)
        seen, entry = key in entries, entries.pop(key, None)
        entries[key] = entry = entry or (_Entry(len(columns), len(policy.parts)) if seen else None)
        if len(entries) > min(_MOST_SCORES // len(columns) + 1, _MOST_CLASSES):
            del entries[next(iter(entries))]
        return entry
