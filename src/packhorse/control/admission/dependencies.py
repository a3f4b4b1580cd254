"""Checks the field `after`, with which a job waits for other jobs of its namespace."""

from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.event import RefusedError
from packhorse.model.job import Awaiting, Dependency, JobKey, JobSpec, Until
from packhorse.model.names import did_you_mean


class UnmetDependency(NamedTuple):
    """A dependency that keeps a job waiting, directly or through other jobs."""

    chain: list[str]  # from the job that is waited for, through those that it waits for in turn
    fate: str  # why the last job of the chain cannot meet it, such as "failed", or "" if it still can
    until: Until


def check_dependencies(cell: Cell, specs: list[JobSpec]) -> None:
    """Refuse a dependency on a job that does not exist or never succeeds, and refuse a cycle.

    Only a job that is changing can close a cycle, so the search starts from those jobs.
    """
    coming = {spec.key: spec for spec in specs}

    def spec_of(key: JobKey) -> JobSpec | None:
        return coming.get(key) or (cell.jobs[key].spec if key in cell.jobs else None)

    for spec, wanted in ((each, wanted) for each in specs for wanted in each.after):
        if (other := spec_of(JobKey(spec.namespace, wanted.job))) is None:
            names = [
                key.name for key in (*coming, *cell.tenants[spec.namespace].jobs) if key.namespace == spec.namespace
            ]
            advice = did_you_mean(wanted.job, names) or "submit that first, or in the same file"
            raise RefusedError(f"{spec.key} comes after {wanted.job}, and there is no such job; {advice}")
        if wanted.until is Until.SUCCEEDED and not other.kind.runs_to_completion:
            raise RefusedError(f"{spec.key} waits for {wanted.job} to succeed, which a {other.kind} job never does")
    graph: dict[JobKey, list[JobKey]] = {}
    unvisited = [spec.key for spec in specs if spec.after]
    while unvisited:
        if (key := unvisited.pop()) not in graph and (found := spec_of(key)):
            graph[key] = [JobKey(key.namespace, each.job) for each in found.after]
            unvisited += graph[key]
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = " after ".join(key.name for key in reversed(error.args[1]))
        raise RefusedError(f"`after` makes a cycle: {cycle}; remove one of these") from None


def is_met(cell: Cell, namespace: str, wanted: Dependency) -> bool:
    other = cell.jobs.get(JobKey(namespace, wanted.job))
    if other is None or other.job.awaiting:
        return False
    if other.spec.kind.one_per_machine:
        return not (other.job.stopped or other.scheduling.waiting) and 0 < other.healthy == other.active
    healthy = other.healthy if _until(wanted, other) is Until.HEALTHY and not other.job.stopped else 0
    return other.succeeded + healthy >= other.spec.replicas and (other.spec.replicas > 0 or other.complete)


def first_unmet(cell: Cell, job: JobState) -> UnmetDependency | None:
    """Return a dependency that cannot be met, however far up the chain it is, or else the first that is unmet."""
    namespace, first = job.key.namespace, None
    paths, seen = [(job, list[str]())], set[str]()
    for waiter, chain in paths:
        for wanted in waiter.spec.after:
            if wanted.job in seen or is_met(cell, namespace, wanted):
                continue
            seen.add(wanted.job)
            other = cell.jobs.get(JobKey(namespace, wanted.job))
            found = UnmetDependency([*chain, wanted.job], _fate(other), _until(wanted, other))
            if found.fate:
                return found
            first = first or found
            if other and other.job.awaiting is Awaiting.DEPENDENCY:
                paths.append((other, found.chain))
    return first


def _until(wanted: Dependency, other: JobState | None) -> Until:
    return wanted.until or (Until.SUCCEEDED if other is None or other.spec.kind.runs_to_completion else Until.HEALTHY)


def _fate(other: JobState | None) -> str:
    if other is None:
        return "was removed"
    return "failed" if len(other.results) > other.succeeded else "was stopped" if other.job.stopped else ""
