"""Affinity and anti-affinity: placing a job by where other jobs of its namespace are."""

from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask
from packhorse.cell.fit import Bound, Machines
from packhorse.cell.job_state import JobState
from packhorse.model.job import JobSpec
from packhorse.model.rules import Affinity
from packhorse.scheduler.domains import DomainRule, count_by, counted_rows

FILTER_NAMES = ("affinity", "anti_affinity", "repelled")


def _versions(others: Iterator[JobState], job: JobState) -> Iterator[tuple[JobState, int, JobSpec]]:
    for other in others:
        if other is not job:
            yield from ((other, version, spec) for version, spec in other.specs.items())


def _rows(cell: Cell, other: JobState, version: int) -> list[int]:
    rows = (cell.row(each) for each in other.live() if each.version == version)
    return [row for row in rows if not cell.columns.lost[row]]


def _sharing(cell: Cell, within: str, rows: list[int]) -> Mask:
    """The machines in the same domain as one of these. Lacking the attribute is no domain."""
    attribute = cell.columns.domains(within)
    occupied = np.zeros(len(attribute.values), np.bool_)
    occupied[attribute.codes[rows]] = True
    occupied[0] = False
    return occupied.take(attribute.codes)


def near(cell: Cell, job: JobState, rule: Affinity) -> Mask:
    others = _versions(cell.labelled.may_bear(job.key.namespace, rule.labels), job)
    selected = ((other, version) for other, version, spec in others if rule.selects(spec.labels))
    return _sharing(cell, rule.within, [row for other, version in selected for row in _rows(cell, other, version)])


def affinity_bounds(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    spec = job.spec
    for rule in spec.affinity:
        if rule.weight is None:
            yield Bound("affinity", near(cell, job, rule).take(machines.rows), str(rule))
    for rule in spec.anti_affinity:
        if rule.weight is None:
            yield Bound("anti_affinity", ~near(cell, job, rule).take(machines.rows), str(rule))
    # Another job's hard rule would be broken just as well by placing this one second.
    for other, version, theirs in (
        _versions(cell.labelled.may_repel(spec.namespace, spec.labels), job) if spec.labels else ()
    ):
        for rule in theirs.anti_affinity:
            if rule.weight is None and rule.selects(spec.labels):
                beside = _sharing(cell, rule.within, _rows(cell, other, version))
                yield Bound("repelled", ~beside.take(machines.rows), other.key.name)


def own_anti_affinity(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    """A hard rule that selects the job's own labels keeps its tasks apart too."""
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
