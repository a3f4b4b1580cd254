"""Implements `usage`, which compares what jobs request with what they use."""

import click
from msgspec import structs

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import cores, say, show, show_json, show_table, size, span
from packhorse.client import (
    BusyError,
    CellUsage,
    Client,
    ComplianceStatus,
    CurrentUse,
    JobUsage,
    JobUsageDetail,
    RefusedError,
    Savings,
    Size,
)
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey
from packhorse.model.names import some
from packhorse.model.quantities import count, format_percent, format_size, format_thousandths

_LEAST_SHOWN_SHARE = 0.005  # throttling or stalling for less than this share of the time is not shown


@click.command()
@click.argument("job", required=False, shell_complete=options.complete_job)
@options.listed_namespace
@options.as_json
def usage(job: str | None, namespace: str | None, as_json: bool) -> None:
    """Show what jobs request and use, and suggest better requests.

    Without JOB, this lists each job's request, charge and use. With a token for the whole cell, it also shows the
    cell's totals and the machines that could be saved. With JOB, it shows that job's use by day.
    """
    with Client.from_environment() as cell:
        if job:
            (show_json if as_json else _show_job)(cell.job_usage(job, namespace=namespace))
            return
        jobs = cell.usage(namespace=namespace)
        totals = None if namespace else _cell_usage_if_allowed(cell)
    if as_json:
        show_json({"jobs": jobs, "cell": totals})
        return
    _show_jobs(jobs)
    if totals:
        _show_cell(totals)


def _cell_usage_if_allowed(cell: Client) -> CellUsage | None:
    """Return the cell's totals, or None if the token is not for the whole cell."""
    try:
        return cell.cell_usage()
    except BusyError:
        raise
    except RefusedError:
        return None


def _rounded(amounts: Size | CurrentUse | None) -> str:
    return f"{cores(amounts.cpu_milli)}/{size(amounts.memory_bytes)}" if amounts else ""


def _exact(amounts: Size) -> tuple[str, str]:
    return format_thousandths(amounts.cpu_milli), format_size(amounts.memory_bytes)


def _pressure_text(now: CurrentUse | None) -> str:
    """Describe how much of the time tasks were throttled, or stalled for memory or I/O."""
    names = {"throttled": "throttled", "memory_pressure": "stalled for memory", "io_pressure": "stalled for I/O"}
    shares = ((words, getattr(now, name)) for name, words in names.items() if now)
    return ", ".join(f"{words} {share:.0%}" for words, share in shares if share > _LEAST_SHOWN_SHARE)


def _show_jobs(jobs: list[JobUsage]) -> None:
    if not jobs:
        say("There are no jobs. Submit one with `packhorse run FILE`.")
        return
    mixed = any(job.namespace != DEFAULT_NAMESPACE for job in jobs)
    show_table(
        (
            *("namespace", "job", "tasks", "request", "charge", "using", "observed", "lends"),
            *("disk", "strain", "suggested", "charged by"),
        ),
        (
            (
                *(job.namespace * mixed, job.name, job.tasks),
                *map(_rounded, (job.request, job.charge, job.now, job.observed)),
                _rounded(job.lent) if job.lent != Size(0, 0) else "",
                size(job.now.disk_bytes) if job.now and job.now.disk_bytes else "",
                _pressure_text(job.now),
                "/".join(_exact(job.suggested)) + "*" * _is_early(job) if job.suggested else "",
                job.reason,
            )
            for job in jobs
        ),
    )
    show("Amounts are one task's cores/memory." + " * From a history that is still short." * any(map(_is_early, jobs)))


def _is_early(job: JobUsage) -> bool:
    """Return whether the job's suggested request comes from less history than is needed."""
    return job.suggested is not None and job.history_s < job.history_needed_s


def _show_job(job: JobUsageDetail) -> None:
    show(f"{JobKey(job.namespace, job.name)}: {count(job.tasks, 'task')}, {span(job.history_s)} of history")
    now = job.now
    percentile = f"p{job.percentile:g}"
    wants = f"wants {cores(now.wanted_milli)} CPU" if now and now.wanted_milli > 1.05 * now.cpu_milli else ""
    disk = f"{size(now.disk_bytes)} of disk" if now and now.disk_bytes else ""
    rows: list[tuple[str, Size | CurrentUse | None, str]] = [
        ("request", job.request, ""),
        ("charge", job.charge, job.reason),
        ("using", now, ", ".join(filter(None, (wants, _pressure_text(now), disk)))),
        ("observed", job.observed, f"{percentile} of CPU and peak of memory, within {span(job.window_s)}"),
        ("keeps", job.kept, ""),
        ("lends", job.lent, ""),
    ]
    show_table(
        ("each task", "cpu", "memory", "note"),
        ((name, cores(each.cpu_milli), size(each.memory_bytes), note) for name, each, note in rows if each),
    )
    if job.suggested:
        cpu, memory = _exact(job.suggested)
        show(f"\nSuggested request{f' ({job.caveat})' * bool(job.caveat)}:")
        show(f"  resources: {{cpu: {cpu}, memory: {memory}}}\n")
    else:
        show("\nThere is no suggestion yet. History is recorded every 10 minutes, or comes from `packhorse seed`.")
    if job.days:
        show_table(
            ("day", "measured", "median cpu", f"{percentile} cpu", "peak cpu", "peak memory"),
            (
                (
                    *(day.day, span(day.measured_s)),
                    *map(cores, (day.cpu_median_milli, day.cpu_percentile_milli, day.cpu_peak_milli)),
                    size(day.memory_peak_bytes),
                )
                for day in job.days
            ),
        )


def _show_cell(cell: CellUsage) -> None:
    if not cell.machines:
        say("No machine is ready.")
        return
    show()
    totals: dict[str, Size] = structs.asdict(cell.totals)
    show_table(
        (count(cell.machines, "machine"), *totals),
        (
            ("cpu", *(cores(each.cpu_milli) for each in totals.values())),
            ("memory", *(size(each.memory_bytes) for each in totals.values())),
        ),
    )
    show()
    for name, compliance in (("CPU", cell.cpu_compliance), ("Memory", cell.memory_compliance)):
        show(f"{name} compliance: the goal is {format_percent(compliance.goal_percent)}; {_achieved(compliance)}.")
        if not compliance.met:
            show(f"  The goal is missed. {compliance.reason}".rstrip())
        if compliance.headroom_percent != 100:
            how = "widened" if compliance.headroom_percent > 100 else "narrowed"
            show(f"  The master has {how} the headroom to {compliance.headroom_percent}% of its normal size.")
    _show_savings(cell.savings)


def _achieved(compliance: ComplianceStatus) -> str:
    if compliance.achieved_percent is None:
        return "no interval of production has been counted yet"
    return (
        f"{format_percent(round(compliance.achieved_percent, 4))} achieved, with production short in "
        f"{compliance.intervals_short:,} of {count(compliance.intervals, '5-minute machine interval')}"
    )


def _show_savings(savings: Savings) -> None:
    ways = {"idle now": savings.idle, "that `packhorse rebalance` would empty": savings.could_be_emptied}
    parts = " and ".join(f"{len(names):,} {how} ({some(names)})" for how, names in ways.items() if names)
    total = len(savings.idle) + len(savings.could_be_emptied)
    show(f"{count(total, 'machine')} could be saved: {parts}." if total else "No machine could be saved as jobs stand.")
    fewer = savings.needed_as_charged - savings.needed_as_suggested
    change = count(abs(fewer), f"{'fewer' if fewer > 0 else 'more'} machine") if fewer else "as many machines"
    show(
        f"Estimate, from totals alone: with every job charged its suggested request, the running work would need "
        f"{change} ({savings.needed_as_suggested:,} against {savings.needed_as_charged:,})."
    )
    if not savings.complete:
        show("The cell is too large to look at all of it in one go, so more may be saved.")
