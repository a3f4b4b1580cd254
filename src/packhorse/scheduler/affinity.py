"""Affinity and anti-affinity: rules that place a job by where other jobs of its namespace run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.fit import FitLimit, Machines
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobSpec
from packhorse.model.rules import Affinity
from packhorse.scheduler.domains import DomainRule, count_by, counted_rows

FILTER_NAMES = ("affinity", "anti_affinity", "repelled")


def _versions(others: Iterator[JobState], job: JobState) -> Iterator[tuple[JobState, int, JobSpec]]:
    for other in others:
        if other.key != job.key:
            yield from ((other, version, spec) for version, spec in other.specs.items())


def _present(cell: Cell, other: JobState, version: int) -> list[Assignment]:
    return [each for each in other.live() if each.version == version and not cell.columns.lost[cell.row(each)]]


def _selected(cell: Cell, job: JobState, rule: Affinity) -> list[Assignment]:
    """Return the live assignments of other jobs that the rule's labels select, except those on lost machines."""
    others = _versions(cell.labelled.may_match(job.key.namespace, rule.labels), job)
    selected = ((other, version) for other, version, spec in others if rule.selects(spec.labels))
    return [each for other, version in selected for each in _present(cell, other, version)]


def _sharing(cell: Cell, within: str, rows: list[int]) -> Mask:
    """Return the machines that share a domain with one of `rows`. A machine without the attribute is in no domain."""
    attribute = cell.columns.domains(within)
    occupied = np.zeros(len(attribute.values), np.bool_)
    occupied[attribute.codes[rows]] = True
    occupied[0] = False
    return occupied.take(attribute.codes)


def near(cell: Cell, job: JobState, rule: Affinity) -> Mask:
    """Return a mask of the machines whose domain holds a task that the rule selects."""
    return _sharing(cell, rule.within, list(map(cell.row, _selected(cell, job, rule))))


class _Conflict(NamedTuple):
    """Tasks that a hard anti-affinity forbids in the same domain as the job's tasks."""

    filter: str
    detail: str
    within: str
    tasks: list[Assignment]


def _conflicts(cell: Cell, job: JobState) -> Iterator[_Conflict]:
    spec = job.spec
    for rule in spec.anti_affinity:
        if rule.weight is None:
            yield _Conflict("anti_affinity", str(rule), rule.within, _selected(cell, job, rule))
    # A hard rule works in both directions: placing this job second would break the other job's rule.
    for other, version, theirs in (
        _versions(cell.labelled.may_repel(spec.namespace, spec.labels), job) if spec.labels else ()
    ):
        for rule in theirs.anti_affinity:
            if rule.weight is None and rule.selects(spec.labels):
                yield _Conflict("repelled", other.key.name, rule.within, _present(cell, other, version))


def in_conflict(cell: Cell, job: JobState, row: int) -> list[int]:
    """Return the assignments, on any machine, that must end before a task of the job may run on this machine."""
    found: set[int] = set()
    for conflict in _conflicts(cell, job):
        codes = cell.columns.domains(conflict.within).codes
        found.update(each.id for each in conflict.tasks if 0 < codes[row] == codes[cell.row(each)])
    return sorted(found)


def affinity_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    for rule in job.spec.affinity:
        if rule.weight is None:
            yield FitLimit("affinity", near(cell, job, rule).take(machines.rows), str(rule))
    place_of = cell.occupants.place_of
    for conflict in _conflicts(cell, job):
        rows = [cell.row(each) for each in conflict.tasks if gone is None or not gone[place_of[each.id]]]
        yield FitLimit(conflict.filter, ~_sharing(cell, conflict.within, rows).take(machines.rows), conflict.detail)


def own_anti_affinity(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    """Yield a rule of one task per domain for each hard anti-affinity that selects the job's own labels."""
    for rule in job.spec.anti_affinity:
        if rule.weight is None and rule.selects(job.spec.labels):
            attribute = cell.columns.domains(rule.within)
            counts = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))
            yield DomainRule(
                "anti_affinity",
                str(rule),
                attribute.codes,
                counts,
                lambda counts: (counts == 0) | (np.arange(len(counts)) == 0),
            )
