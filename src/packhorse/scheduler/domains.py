"""Counts a job's tasks by domain (zone, rack, machine or any other attribute), and applies rules to the counts."""

from collections.abc import Callable

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.job_state import JobState


def counted_rows(cell: Cell, job: JobState) -> Rows:
    """Return the row of each up-to-date task of the job, except on lost or draining machines, which it must leave."""
    rows, columns = job.current_rows(), cell.columns
    return rows[~(columns.lost.take(rows) | columns.draining.take(rows))] if len(rows) else rows


def count_by(codes: Rows, domains: int, rows: Rows) -> Ints:
    """Count how many of `rows` are in each domain. `codes` gives every machine's domain."""
    return np.bincount(codes.take(rows), minlength=domains)


@compiled
def cheapest(contenders: Rows, codes: Rows, costs: Ints) -> Rows:
    """Return the contenders with the lowest `costs[codes[contender]]`."""
    kept, count, least = np.empty_like(contenders), 0, 2**62
    for each in contenders:
        least = min(least, costs[codes[each]])
    for each in contenders:
        kept[count] = each
        count += costs[codes[each]] == least
    return kept[:count]


@compiled
def _allowed(contenders: Rows, rows: Rows, codes: Rows, allowed: Mask) -> Rows:
    """Compute `contenders[allowed[codes[rows[contenders]]]]` without temporary arrays."""
    kept, count = np.empty_like(contenders), 0
    for each in contenders:
        kept[count] = each
        count += allowed[codes[rows[each]]]
    return kept[:count]


@compiled
def without(contenders: Rows, spent: int) -> Rows:
    """Compute `contenders[contenders != spent]` without temporary arrays."""
    kept, count = np.empty_like(contenders), 0
    for each in contenders:
        kept[count] = each
        count += each != spent
    return kept[:count]


class DomainRule:
    """A hard rule on a job's task counts by domain. Each placement can change which domains it allows.

    The `allows` argument maps the counts to a mask over the domains, or to None if every domain is allowed.
    """

    def __init__(
        self, name: str, detail: str, codes: Rows, counts: Ints, allows: Callable[[Ints], Mask | None]
    ) -> None:
        self.name = name
        self.detail = detail
        self._codes = codes
        self._counts = counts
        self._allows = allows

    def allows(self, rows: Rows) -> Mask:
        allowed = self._allows(self._counts)
        return np.ones(len(rows), np.bool_) if allowed is None else allowed.take(self._codes.take(rows))

    def has_domain(self, rows: Rows) -> Mask:
        return self._codes.take(rows) > 0

    def among(self, contenders: Rows, rows: Rows) -> Rows:
        """Return the contenders that the rule allows. A contender is an index into `rows`."""
        allowed = self._allows(self._counts)
        return contenders if allowed is None else _allowed(contenders, rows, self._codes, allowed)

    def admits(self, row: int) -> bool:
        allowed = self._allows(self._counts)
        return allowed is None or bool(allowed.item(self._codes.item(row)))

    def add(self, row: int) -> None:
        """Count a task that was placed on this machine."""
        self._counts.data[self._codes.item(row)] += 1
