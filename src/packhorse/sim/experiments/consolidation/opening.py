"""Decides which machines to open for a job, and which to copy when none is left."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.columns import Rows
from packhorse.cell.job_state import JobState
from packhorse.model.job import JobSpec
from packhorse.model.rules import HOST, Mode
from packhorse.sim.experiments.consolidation.amounts import ResourceVectors
from packhorse.sim.experiments.consolidation.packing_cell import PackingCell


class Opener:
    """Opens and copies machines. In every method, `rows` lists the machines that suit the jobs, most useful first."""

    def __init__(self, packing_cell: PackingCell, amounts: ResourceVectors) -> None:
        self._packing_cell = packing_cell
        self._cell = packing_cell.cell
        self._amounts = amounts

    def open_for_demand(self, jobs: list[JobState], rows: Rows) -> None:
        """Open enough machines to hold the sum of the jobs' requests."""
        free, closed = self._amounts.free(rows), self._packing_cell.is_closed(rows)
        lacking = self._amounts.demand(jobs) - free[~closed].sum(axis=0)
        if (lacking > 0).any():
            too_few = np.count_nonzero((free[closed].cumsum(axis=0) < lacking).any(axis=1))
            self._packing_cell.set_open(rows[closed][: too_few + 1].tolist())

    def place(self, job: JobState, rows: Rows) -> None:
        """Place a job, opening more machines whenever a task finds no room. Close those that end up unused."""
        packing_cell, failures, has_copied = self._packing_cell, 0, False
        packing_cell.set_open(opened := self._one_in_each_domain(job, rows))
        while job.scheduling.waiting:
            if packing_cell.place_some(job):
                failures, has_copied = 0, False
            elif more := self._next_to_open(job, rows, least=2**failures):
                packing_cell.set_open(more)
                opened, failures = opened + more, failures + 1
            elif not has_copied and (originals := self._to_copy(job, rows)):
                packing_cell.copy(originals)
                has_copied = True
            else:
                break
        packing_cell.set_open((row for row in opened if row not in packing_cell.used), False)

    def _one_in_each_domain(self, job: JobState, rows: Rows) -> list[int]:
        """Return a machine to open in each closed domain that the job's hard spread could use.

        Spread is judged by the domains that are open. Without this step, it could be met by keeping the others closed.
        """
        chosen: list[int] = []
        for key in _spread_keys(job.spec):
            domains = self._cell.columns.domains(key)
            codes, is_open = domains.codes.take(rows), np.zeros(len(domains.values), np.bool_)
            is_open[codes[~self._packing_cell.is_closed(rows)]] = True
            wanted = job.spec.replicas - np.count_nonzero(is_open[1:])
            if wanted > 0 and len(unopened := (~is_open.take(codes) & (codes > 0)).nonzero()[0]):
                firsts = np.sort(np.unique(codes[unopened], return_index=True)[1])
                chosen += rows[unopened[firsts[:wanted]]].tolist()
        return chosen

    def _next_to_open(self, job: JobState, rows: Rows, least: int) -> list[int]:
        """Choose enough closed machines for a quarter of the waiting tasks, as the rest may belong in other zones."""
        rows = np.concatenate((rows, np.fromiter(self._packing_cell.origins, np.intp)))
        if not len(rows := rows[self._packing_cell.is_closed(rows)]):
            return []
        room = self._packing_cell.room_if_open(job, rows)
        enough = int(np.count_nonzero(room[room > 0].cumsum() < len(job.scheduling.waiting) / 4)) + 1
        chosen: list[int] = rows[room > 0][: max(enough, least)].tolist()
        return chosen

    def _to_copy(self, job: JobState, rows: Rows) -> list[int]:
        """Choose the most useful machine of each domain that matters to the job, unless it has an unused copy.

        Nothing is copied for a job that is constrained to named machines.
        """
        spec, packing_cell, columns = job.spec, self._packing_cell, self._cell.columns
        if any(all(test.key == HOST and test.op in ("==", "in") for test in each.any_of) for each in spec.constraints):
            return []
        keys = {*_spread_keys(spec), *(rule.within for rule in spec.affinity + spec.anti_affinity)} - {HOST}
        codes = [columns.domains(key).codes.take(rows) for key in sorted(keys)]
        firsts = np.unique(np.column_stack(codes), axis=0, return_index=True)[1] if codes else [0]
        spare = {row for copy, row in packing_cell.origins.items() if columns.cordoned[copy]}
        originals = [row for row in rows[np.sort(firsts)].tolist() if row not in spare]
        # Adding a machine empties every cache, so copies are made in growing numbers.
        at_once = len(job.scheduling.waiting) if spec.gang or spec.together.mode is Mode.REQUIRE else 1
        return originals * max(at_once, len(packing_cell.used & packing_cell.origins.keys()) // 8 // len(firsts))


def _spread_keys(spec: JobSpec) -> Iterator[str]:
    yield from (key for key in spec.spread.max_skew if key != HOST)
    yield from (key for key, mode in spec.spread.domains().items() if mode is Mode.REQUIRE)
