"""Records how much of its charge each attempt keeps. A machine lends the rest to the lower bands."""

from packhorse.control.transaction.context import RuleContext
from packhorse.model.usage import Loans


def take_loans(ctx: RuleContext, reported: Loans) -> None:
    """Record a machine's loans. One with reserved room lends nothing, so that the room is free when it is wanted."""
    cell, name = ctx.cell, reported.machine
    row, residents, before = cell.machines[name].number, cell.residents[name], cell.loans.get(name, Loans(name))
    blocks = (block for tenant in cell.reserving.values() for each in tenant.record.reserved_room for block in each)
    lends = not any(block.machine == name for block in blocks)
    kept = {each: amounts for each, amounts in reported.reservations.items() if each in residents} if lends else {}
    if (loans := Loans(name, kept, reported.excess_bytes)) != before:
        free = cell.columns.free[row].tolist()
        ctx.log.record(loans)
        if any(map(int.__gt__, cell.columns.free[row].tolist(), free)):
            ctx.wakeups.note_freed_room(row)


def recall_loans(ctx: RuleContext, machines: list[str]) -> None:
    """Check these machines' loans again, after reserved room has been put on them."""
    for name in dict.fromkeys(machines):
        if name in ctx.cell.loans:
            take_loans(ctx, ctx.cell.loans[name])
