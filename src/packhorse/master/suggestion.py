"""The request that a job's history suggests, however the job is sized."""

from packhorse.cell.cell import Cell
from packhorse.cell.charge import LEAST, measured
from packhorse.control.estimator import days_in_window, percentiles
from packhorse.model.job import JobKey
from packhorse.model.quantities import MIB
from packhorse.model.sizing import CpuMemory, Estimate, Observe, Profile

_NO_PROFILE = Profile((), ())


def observed(cell: Cell, key: JobKey, observe: Observe) -> CpuMemory | None:
    """Over the window: the percentile of CPU, and the peak of memory."""
    if not (days := days_in_window(cell, key, observe)):
        return None
    return CpuMemory(percentiles(days, observe.percentile)[0], max(each.memory_peak_bytes for each in days))


def suggested(use: CpuMemory, observe: Observe) -> CpuMemory:
    """Rounded up to what is short to write: two digits of CPU, and memory by a sixteenth at most."""
    estimate = Estimate(
        cpu_milli=use.cpu_milli,
        cpu_top_milli=use.cpu_milli,
        memory_peak_bytes=use.memory_bytes,
        profiles=(_NO_PROFILE, _NO_PROFILE),
    )
    cpu_milli, memory_bytes = map(max, measured(estimate, observe.margin_percent), LEAST)
    cpu_step, memory_step = 10 ** max(len(str(cpu_milli)) - 2, 1), max(1 << memory_bytes.bit_length() - 5, MIB)
    return CpuMemory(-(-cpu_milli // cpu_step) * cpu_step, -(-memory_bytes // memory_step) * memory_step)
