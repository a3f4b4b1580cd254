"""Marks a machine that keeps losing contact. It gets new tasks only when no other fits, until it has been steady."""

from msgspec import structs

from packhorse.control.transaction.context import RuleContext

RETURNS = 3
WITHIN_S = 600.0


class Flapping:
    """Marks a machine that comes back `RETURNS` times in `WITHIN_S`, until as long passes with no return."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._machines = ctx.cell.machines
        # The last few times at which each machine came back. The machines are in the order of their latest return.
        self._returns_s = {name: [0.0] * RETURNS for name, each in self._machines.items() if each.flapping}

    def returned(self, name: str, now_s: float) -> None:
        recent = [each for each in self._returns_s.pop(name, ()) if each > now_s - WITHIN_S]
        self._returns_s[name] = [*recent, now_s][-RETURNS:]
        if len(self._returns_s[name]) == RETURNS:
            self._mark(name, flapping=True)

    def tick(self, now_s: float) -> None:
        while self._returns_s and self._returns_s[name := next(iter(self._returns_s))][-1] <= now_s - WITHIN_S:
            del self._returns_s[name]
            self._mark(name, flapping=False)

    def _mark(self, name: str, *, flapping: bool) -> None:
        self._ctx.updates.put_machine(structs.replace(self._machines[name], flapping=flapping))
