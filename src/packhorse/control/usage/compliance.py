"""Counts the intervals in which each machine could give production what it wanted, and explains the others."""

from typing import Literal

from msgspec import Struct

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import FIRST_PEAK, profile_of
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.estimates import CHECKPOINT_S
from packhorse.control.usage.headroom import Headroom
from packhorse.model.sizing import DAY_S, HISTORY_DAYS, hour_of_day
from packhorse.model.usage import INTERVAL_S, Compliance, Intervals, Miss, MissCause, Use

_RESOURCES: tuple[Literal["cpu", "memory"], ...] = ("cpu", "memory")
_MISSES_KEPT = 20  # of each resource


class _OpenInterval(Struct):
    """What one machine has reported of production's use in the current interval."""

    number: int
    seconds: float = 0.0
    cpu_milli_s: float = 0.0  # the wanted CPU times the seconds
    memory_bytes: int = 0  # the peak
    misses: dict[int, Miss] = {}  # by resource, the explanation of the last report that did not fit


class ComplianceMeter:
    """Sums each machine's reports over an interval, and periodically records the counts and the corrected headroom."""

    def __init__(self, ctx: RuleContext, headroom: Headroom) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._headroom = headroom
        self._open: dict[str, _OpenInterval] = {}  # by machine
        self._closed = Intervals()
        self._misses: list[Miss] = []
        self._due_s = self._cell.now_s + CHECKPOINT_S

    def take(self, machine: str, uses: list[Use]) -> None:
        """Add one report, which must cover the whole machine."""
        cell, residents, number = self._cell, self._cell.residents[machine], int(self._cell.now_s // INTERVAL_S)
        if (interval := self._open.get(machine)) and interval.number != number:
            self._close(machine, self._open.pop(machine))
        tasks = [(cell.jobs[each.job], use) for use in uses if (each := residents.get(use.assignment))]
        production = [(job, use) for job, use in tasks if job.need.production]
        if not (production or machine in self._open):
            return
        interval, spec = self._open.setdefault(machine, _OpenInterval(number)), cell.machines[machine].spec
        seconds = max([each.seconds for each in uses])
        cpu_milli_s = sum([use.wanted_milli * use.seconds for _, use in production])
        memory_bytes = sum([use.memory_bytes for _, use in production])
        interval.seconds += seconds
        interval.cpu_milli_s += cpu_milli_s
        interval.memory_bytes = max(interval.memory_bytes, memory_bytes)
        for at, is_over in enumerate((cpu_milli_s > spec.cpu_milli * seconds, memory_bytes > spec.memory_bytes)):
            if is_over:
                interval.misses[at] = _explain(cell, machine, at, production)

    def tick(self) -> None:
        cell, before = self._cell, self._cell.compliance
        if cell.now_s >= self._due_s and self._closed.measured:
            today = int(cell.now_s // DAY_S)
            days = {day: each for day, each in before.days.items() if day >= today - HISTORY_DAYS}
            days[today] = days.get(today, Intervals()).plus(self._closed)
            by_resource = (
                [each for each in (*before.misses, *self._misses) if each.resource == name] for name in _RESOURCES
            )
            misses = tuple(each for found in by_resource for each in found[-_MISSES_KEPT:])
            self._headroom.record(Compliance(days, misses, self._headroom.corrected()))
            self._closed, self._misses, self._due_s = Intervals(), [], cell.now_s + CHECKPOINT_S

    def _close(self, name: str, interval: _OpenInterval) -> None:
        machine = self._cell.machines[name]
        cpu_milli = round(interval.cpu_milli_s / interval.seconds)
        short = cpu_milli > machine.spec.cpu_milli, interval.memory_bytes > machine.spec.memory_bytes
        misses = {at: miss for at, miss in interval.misses.items() if short[at]}
        self._closed = self._closed.plus(Intervals(1, *short))
        self._misses += misses.values()
        self._headroom.note_interval(machine.number, misses)


def _explain(cell: Cell, machine: str, at: int, tasks: list[tuple[JobState, Use]]) -> Miss:
    """Say why these tasks wanted more of one resource than the machine has."""
    capacity = cell.columns.capacity.item(cell.machines[machine].number, at)
    wanted = [use.memory_bytes if at else use.wanted_milli for _, use in tasks]
    usual = [profile_of(job.need).item(at, FIRST_PEAK + hour_of_day(cell.now_s)) for job, _ in tasks]
    excesses = [max(amount - most, 0) for amount, most in zip(wanted, usual, strict=True)]
    job, _ = tasks[wanted.index(max(wanted))]
    if max(wanted) > capacity:
        cause = MissCause.TOO_LARGE
    elif sum(wanted) - sum(excesses) > capacity:
        cause = MissCause.COINCIDENCE
    else:
        job, _ = tasks[excesses.index(max(excesses))]
        cause = MissCause.GROWTH if job.need.profiles else MissCause.OVER_REQUEST
    could_move = any(each.spec.may_move_unasked for each, _ in tasks)
    return Miss(cell.wall_time(cell.now_s), machine, _RESOURCES[at], cause, job.key, could_move)
