"""Takes in what each machine's attempts keep of their charges."""

from packhorse.control.transaction.journal import Journal
from packhorse.model.usage import Loans


def take_loans(journal: Journal, told: Loans) -> None:
    """A machine that has reserved room lends nothing, so that the room is truly there when it is wanted."""
    cell, name = journal.cell, told.machine
    row, residents, before = cell.machines[name].number, cell.residents[name], cell.loans.get(name, Loans(name))
    slots = (slot for tenant in cell.reserving.values() for each in tenant.record.slots for slot in each)
    lends = not any(slot.machine == name for slot in slots)
    kept = {each: amounts for each, amounts in told.reservations.items() if each in residents} if lends else {}
    if (loans := Loans(name, kept, told.excess_bytes)) != before:
        free = cell.columns.free[row].tolist()
        journal.record(loans)
        if any(map(int.__gt__, cell.columns.free[row].tolist(), free)):
            journal.freed_rows[row] = None


def call_in_loans(journal: Journal, machines: list[str]) -> None:
    for name in dict.fromkeys(machines):
        if name in journal.cell.loans:
            take_loans(journal, journal.cell.loans[name])
