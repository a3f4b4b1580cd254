"""Marks a machine that has stopped answering, so that clients leave its endpoints long before its tasks are moved."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.control.machines.mass_silence import mass_silence_among
from packhorse.control.transaction.context import RuleContext
from packhorse.model.job import Kind
from packhorse.model.machine import MachineState

# A machine is late once its answer is overdue by `_LATE_S`, and is marked once it is overdue by `_UNRESPONSIVE_S`. The
# gap is a whole poll interval of a serving machine. So when the first of the serving machines that were cut off
# together is to be marked, all the others are late, and it is known whether the silence is a mass one.
_LATE_S = 1.0
_UNRESPONSIVE_S = 4.0
_RETURN_S = 8.0  # how long agents take to connect again after a mass silence


class Responsiveness:
    """Sets and clears `Machine.unresponsive`. Times are on the clock of `Liveness`, which leaves out stalls.

    The mark is recorded, so it outlasts a change of leader. It moves no task, and has no bearing on placement.
    """

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = cell = ctx.cell
        self._held_until_s = 0.0
        self._heard_s: dict[str, float] = {}
        # When the next answer is due from each machine that has endpoints.
        self._due_s = {
            name: _first_call_s(cell)
            for name, machine in cell.machines.items()
            if not machine.agentless and _poll_interval_s(cell, name)
        }

    def heard(self, name: str, now_s: float) -> None:
        """Note a message whose reports have been applied, and decide how soon the machine must be heard again."""
        cell = self._cell
        self._heard_s[name] = now_s
        if interval_s := _poll_interval_s(cell, name):
            self._due_s[name] = now_s + interval_s
        else:
            self._due_s.pop(name, None)
        if interval_s and interval_s < cell.settings.poll_interval_s:
            cell.observed.serving.add(name)
        else:
            cell.observed.serving.discard(name)
        if (machine := cell.machines[name]).unresponsive:
            self._ctx.log.record(structs.replace(machine, unresponsive=False))

    def closed(self, name: str, now_s: float) -> None:
        """Count the silence from the closing of the link, which gives an agent the whole time to restart."""
        if name in self._due_s:
            self._due_s[name] = now_s + self._cell.settings.serving_poll_interval_s

    def expect_call(self, name: str, now_s: float) -> None:
        if name in self._due_s:
            self._due_s[name] = now_s + _first_call_s(self._cell)

    def tick(self, now_s: float) -> None:
        machines = self._cell.machines
        late = [name for name, due_s in self._due_s.items() if due_s + _LATE_S <= now_s]
        for name in late:
            if machines[name].state is MachineState.LOST:
                del self._due_s[name]
        late = [name for name in late if name in self._due_s]
        overdue = [name for name in late if self._due_s[name] + _UNRESPONSIVE_S <= now_s]
        if not (unmarked := [name for name in overdue if not machines[name].unresponsive]):
            return
        cell, missed_s = self._cell, min(self._due_s[name] for name in unmarked)
        if self._is_mass_silence(late, max(missed_s, now_s - cell.settings.poll_interval_s - _LATE_S)):
            # When it ends, the agents will not all return at once. After a short one, they are still connected.
            return_s = _RETURN_S + cell.settings.redial_within_s(len(machines))
            self._held_until_s = now_s + min(return_s, now_s - missed_s - _UNRESPONSIVE_S)
        elif now_s >= self._held_until_s:
            for name in unmarked:
                self._ctx.log.record(structs.replace(machines[name], unresponsive=True))

    def _is_mass_silence(self, late: list[str], since_s: float) -> bool:
        """Compare the late machines with those heard since then. One that has not been polled since says nothing."""
        machines = self._cell.machines
        silent = {name: machines[name] for name in late}
        known = {name: machines[name] for name, heard_s in self._heard_s.items() if heard_s > since_s} | silent
        if len(known) == len(silent) or self._cell.observed.mass_silence:
            return True
        return mass_silence_among(list(silent.values()), list(known.values())) is not None


def _first_call_s(cell: Cell) -> float:
    """An agent looks for a new leader once it has missed two polls from the old one."""
    return 2 * cell.settings.poll_interval_s + _LATE_S + cell.settings.redial_within_s(len(cell.machines))


def _poll_interval_s(cell: Cell, name: str) -> float | None:
    """Return how often the machine is polled, or None if it has no endpoint.

    The ports of batch and system jobs do not shorten the interval unless they are routed. Otherwise one exporter of
    metrics would have every machine of the cell polled often.
    """
    interval_s = None
    for each in cell.residents[name].values() if cell.columns.ports_taken[cell.machines[name].number] else ():
        if each.ports and each.progress.healthy:
            spec = cell.jobs[each.job].spec
            if spec.kind is Kind.SERVICE or spec.routes:
                return cell.settings.serving_poll_interval_s
            interval_s = cell.settings.poll_interval_s
    return interval_s
