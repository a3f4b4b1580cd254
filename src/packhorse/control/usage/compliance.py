"""Counts the intervals in which each machine could give its production tasks the CPU and memory that they wanted."""

from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.estimates import CHECKPOINT_S
from packhorse.model.sizing import DAY_S, HISTORY_DAYS
from packhorse.model.usage import INTERVAL_S, Compliance, Intervals, Use


class ComplianceMeter:
    """Sums each machine's reports over an interval, and periodically records the counts for the day."""

    def __init__(self, ctx: RuleContext) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        # By machine: the current interval, the seconds reported in it, the wanted CPU times those seconds, and the peak
        # of memory.
        self._open: dict[str, tuple[int, float, float, int]] = {}
        self._closed = Intervals()
        self._due_s = self._cell.now_s + CHECKPOINT_S

    def take(self, machine: str, uses: list[Use]) -> None:
        """Add one report, which must cover the whole machine."""
        cell, residents = self._cell, self._cell.residents[machine]
        counted = [
            use for use in uses if (each := residents.get(use.assignment)) and cell.jobs[each.job].need.production
        ]
        interval = int(cell.now_s // INTERVAL_S)
        was, seconds, cpu, memory_bytes = self._open.pop(machine, (interval, 0.0, 0.0, 0))
        if was != interval:
            spec = cell.machines[machine].spec
            short = round(cpu / seconds) > spec.cpu_milli, memory_bytes > spec.memory_bytes
            self._closed, seconds, cpu, memory_bytes = self._closed.plus(Intervals(1, *short)), 0.0, 0.0, 0
        if counted or seconds:
            seconds += max(each.seconds for each in uses)
            cpu += sum(each.wanted_milli * each.seconds for each in counted)
            memory_bytes = max(memory_bytes, sum(each.memory_bytes for each in counted))
            self._open[machine] = interval, seconds, cpu, memory_bytes

    def tick(self) -> None:
        cell = self._cell
        if cell.now_s >= self._due_s and self._closed.measured:
            today = int(cell.now_s // DAY_S)
            days = {day: each for day, each in cell.compliance.days.items() if day >= today - HISTORY_DAYS}
            self._ctx.log.record(Compliance(days | {today: days.get(today, Intervals()).plus(self._closed)}))
            self._closed, self._due_s = Intervals(), cell.now_s + CHECKPOINT_S
