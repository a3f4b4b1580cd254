"""Counts each live assignment against its machine's free room, at the amount that it really holds."""

from collections.abc import Iterable, Sequence

from packhorse.cell.columns import Columns, Rows, one_row
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.cell.occupants import Occupants
from packhorse.cell.slots import IdleCpuMargins, IdleSlot, idling
from packhorse.model.attempt import Assignment
from packhorse.model.usage import Loans

_FEWEST_TOGETHER = 6  # for fewer, NumPy's overhead is more than it saves


class Ledger:
    """Keeps `Columns` and `Occupants` in agreement on what each live assignment holds.

    An assignment holds its version's `Need`, with two exceptions. A task that lends holds only its reservation of CPU
    and memory, and an idle slot holds only a part of its CPU.
    """

    def __init__(self, columns: Columns, occupants: Occupants, margins: IdleCpuMargins) -> None:
        self._columns = columns
        self._occupants = occupants
        self._margins = margins
        self.loans: dict[str, Loans] = {}  # by machine
        self._lenders: dict[int, Need] = {}  # what each lending assignment holds, by id

    def held_by(self, job: JobState, assignment: Assignment) -> Need:
        """Return what a live assignment holds."""
        if assignment.lease and (slot := _idling(job, assignment)):
            return slot.need
        return self._lenders.get(assignment.id) or job.needs[assignment.version]

    def take(self, job: JobState, assignment: Assignment, row: int) -> None:
        """Count an assignment against its machine, and list it among the occupants."""
        if assignment.lease and (slot := _idling(job, assignment)):
            self._columns.take(one_row(row), [assignment], slot.need)
            self._margins.count(row, slot, +1)
            self._occupants.put(job, assignment, slot.need, row)
            return
        self._columns.take(one_row(row), [assignment], need := job.needs[assignment.version])
        if self.loans and (kept := self._reserve(job, assignment)) is not need:
            self._columns.lend(row, need, kept)
            need = kept
        self._occupants.put(job, assignment, need, row)

    def take_all(self, job: JobState, assignments: Sequence[Assignment], rows: Rows) -> None:
        """Do the same as `take` for new assignments of one version. Those that are all alike are counted together."""
        first = assignments[0]
        if len(assignments) < _FEWEST_TOGETHER or first.lease or first.gpus or any(map(self._is_special, assignments)):
            for assignment, row in zip(assignments, rows.tolist(), strict=True):
                self.take(job, assignment, row)
        else:
            self._columns.take(rows, assignments, need := job.needs[first.version])
            self._occupants.add_alike(job, assignments, need, rows)

    def _is_special(self, assignment: Assignment) -> bool:
        loans = self.loans.get(assignment.machine)
        return assignment.gone_by is not None or (loans is not None and assignment.id in loans.reservations)

    def release(self, job: JobState, assignment: Assignment, row: int) -> None:
        """Give an assignment's room back.

        It stays among the occupants, so that it can be taken again on other terms.
        """
        if assignment.lease and (slot := _idling(job, assignment)):
            self._columns.release(one_row(row), [assignment], slot.need)
            self._margins.count(row, slot, -1)
            return
        if kept := self._lenders.get(assignment.id):
            self._columns.lend(row, kept, job.needs[assignment.version])
            self._stop_lending(assignment)
        self._columns.release(one_row(row), [assignment], job.needs[assignment.version])

    def put_loans(self, loans: Loans, row: int, residents: Iterable[tuple[JobState, Assignment]]) -> None:
        """Replace a machine's loans, and recount the assignments whose reservation has changed."""
        earlier = self.loans.get(loans.machine, Loans(loans.machine)).reservations
        self.loans[loans.machine] = loans
        self._columns.set_memory_held(row, loans.excess_bytes)
        for job, assignment in residents:
            if loans.reservations.get(assignment.id) != earlier.get(assignment.id):
                old = self.held_by(job, assignment)
                new = self._reserve(job, assignment)
                self._columns.lend(row, old, new)
                self._occupants.set_reservation(assignment.id, new)

    def _reserve(self, job: JobState, assignment: Assignment) -> Need:
        """Note the assignment's reservation from its machine's loans, and return what it then holds."""
        need, loans = job.needs[assignment.version], self.loans.get(assignment.machine)
        if loans and (kept := loans.reservations.get(assignment.id)):
            need = self._lenders[assignment.id] = need.keeping(*kept)
            self._columns.lending = True
        else:
            self._stop_lending(assignment)
        return need

    def _stop_lending(self, assignment: Assignment) -> None:
        if self._lenders.pop(assignment.id, None):
            self._columns.lending = bool(self._lenders)


def _idling(job: JobState, slot: Assignment) -> IdleSlot | None:
    terms = job.specs[slot.version].slots
    return idling(job.needs[slot.version], terms.busy_percent) if terms and slot.lease and slot.lease.idle else None
