"""Explains in words what a job's tasks are charged, and why."""

from packhorse.cell.cell import Cell
from packhorse.cell.charge import LEAST, measured
from packhorse.cell.job_state import JobState
from packhorse.control.usage.estimator import measured_s
from packhorse.model.job import Purchase
from packhorse.model.quantities import format_duration, format_percent, format_size, format_thousandths
from packhorse.model.sizing import CpuMemory
from packhorse.wire import api


def history_text(history_s: float, needed_s: float) -> str:
    whole_s = history_s // 60 * 60 if history_s >= 60 else int(history_s)
    return f"{format_duration(whole_s)} of {format_duration(needed_s)}"


def basis_of(cell: Cell, job: JobState) -> tuple[api.Basis, str]:
    """Return the basis of the charge for the job's current version, and the reason in words."""
    spec = job.spec
    observe = job.spec.observe
    estimate = job.job.estimate
    if job.job.floor and job.job.floor.last_version == job.job.version:
        return "trial", "new version on trial, so it holds the room of the last approved one"
    if not spec.is_observed:
        return "declared", "declared, as reserved work always is" if spec.purchase is Purchase.RESERVED else "declared"
    if estimate is None:
        if (history_s := measured_s(cell, job.key)) >= observe.history_s:
            return "learning", "no recent history"
        return "learning", f"too little history, {history_text(history_s, observe.history_s)}"
    charge = job.need.charge
    usual = measured(estimate, observe.margin_percent)
    uses = CpuMemory(max(usual.cpu_milli, estimate.grown_milli), usual.memory_bytes)
    if estimate.probation and job.job.version >= estimate.probation.version:
        return "trial", "new version on trial, so sized with caution"
    limits = spec.limits.cpu_milli, spec.limits.memory_bytes
    bounds = "".join(
        f"; {name} {'held to its limit' if charged == limit else 'held to what a machine can give'}"
        for name, charged, use, limit in zip(("CPU", "memory"), charge, uses, limits, strict=True)
        if charged < use
    )
    if charge.cpu_milli > max(usual.cpu_milli, LEAST.cpu_milli):
        return "grown", f"grown above its p{observe.percentile:g} of {format_thousandths(usual.cpu_milli)} CPU{bounds}"
    margin = format_percent(observe.margin_percent)
    return "observed", f"observed p{observe.percentile:g} of CPU and peak of memory + {margin}{bounds}"


def charge_text(cell: Cell, job: JobState) -> str:
    """Describe the charge, or return "" if the job's tasks are charged what they request."""
    charge, request = job.need.charge, job.spec.resources.sized
    if charge == request:
        return ""
    return f"each task is charged {_amounts(charge)}, not its request of {_amounts(request)} ({basis_of(cell, job)[1]})"


def _amounts(amounts: CpuMemory) -> str:
    return f"{format_thousandths(amounts.cpu_milli)} CPU and {format_size(amounts.memory_bytes)}"
