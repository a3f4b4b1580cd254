"""Takes in what each machine's attempts keep of their charges."""

from packhorse.control.transaction.transaction import Transaction
from packhorse.model.usage import Loans


def take_loans(txn: Transaction, told: Loans) -> None:
    """A machine that has reserved room lends nothing, so that the room is truly there when it is wanted."""
    cell, name = txn.cell, told.machine
    row, residents, before = cell.machines[name].number, cell.residents[name], cell.loans.get(name, Loans(name))
    slots = (slot for tenant in cell.reserving.values() for each in tenant.record.reserved_room for slot in each)
    lends = not any(slot.machine == name for slot in slots)
    kept = {each: amounts for each, amounts in told.reservations.items() if each in residents} if lends else {}
    if (loans := Loans(name, kept, told.excess_bytes)) != before:
        free = cell.columns.free[row].tolist()
        txn.log.record(loans)
        if any(map(int.__gt__, cell.columns.free[row].tolist(), free)):
            txn.wakeups.note_freed_room(row)


def recall_loans(txn: Transaction, machines: list[str]) -> None:
    for name in dict.fromkeys(machines):
        if name in txn.cell.loans:
            take_loans(txn, txn.cell.loans[name])
