"""Bounds the work that may wait, whatever the quota, so that no queue can fill the master's memory."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.control.admission.quota import QuotaRequest
from packhorse.model.event import BusyError

MOST_WAITING = 1_000_000
MOST_WAITING_IN_CELL = 2_000_000
MOST_JOBS = 200_000
MOST_JOBS_IN_CELL = 300_000
_RETRY_AFTER_S = 60


def check_queue_has_room(cell: Cell, requests: list[QuotaRequest]) -> None:
    """Raise BusyError if the requests would take a namespace or the cell over its limit on waiting tasks or jobs."""
    tasks, jobs = Counter[str](), Counter[str]()
    for job, known, _ in requests:
        replaced = known.spec.replicas - len(known.results) if known and not known.job.stopped else 0
        tasks[job.key.namespace] += job.spec.replicas - replaced
        jobs[job.key.namespace] += known is None
    for namespace, more in tasks.items():
        tenant = cell.tenants[namespace]
        _check(f"the namespace {namespace}", "waiting tasks", tenant.unfinished - tenant.running, more, MOST_WAITING)
        _check(f"the namespace {namespace}", "jobs", len(tenant.jobs), jobs[namespace], MOST_JOBS)
    waiting = sum(each.unfinished - each.running for each in cell.tenants.values())
    _check("the cell", "waiting tasks", waiting, tasks.total(), MOST_WAITING_IN_CELL)
    _check("the cell", "jobs", len(cell.jobs), jobs.total(), MOST_JOBS_IN_CELL)


def _check(where: str, what: str, now: int, more: int, most: int) -> None:
    if more > 0 and now + more > most:
        raise BusyError(f"{where} would have over {most:,} {what}; try again once some have ended", _RETRY_AFTER_S)
