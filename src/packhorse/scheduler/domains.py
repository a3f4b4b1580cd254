"""Counts a job's tasks by domain: by zone, rack, machine or any other attribute."""

from collections.abc import Callable

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.job_state import JobState


def counted_rows(cell: Cell, job: JobState) -> Rows:
    """Where the job's tasks are, one version at a time, and leaving out those that must move anyway."""
    rows, columns = job.current_rows(), cell.columns
    return rows[~(columns.lost.take(rows) | columns.draining.take(rows))] if len(rows) else rows


def count_by(codes: Rows, domains: int, rows: Rows) -> Ints:
    return np.bincount(codes.take(rows), minlength=domains)


class DomainRule:
    """A hard rule over the counts, so each placement can change which domains it allows."""

    def __init__(self, name: str, detail: str, codes: Rows, counts: Ints, allows: Callable[[Ints], Mask]) -> None:
        self.name, self.detail, self._codes, self._counts, self._allows = name, detail, codes, counts, allows

    def allows(self, rows: Rows) -> Mask:
        return self._allows(self._counts).take(self._codes.take(rows))

    def add(self, row: int) -> None:
        self._counts[self._codes[row]] += 1
