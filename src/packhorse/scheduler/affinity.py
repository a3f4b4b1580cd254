"""Affinity and anti-affinity: rules that place a job by where other jobs of its namespace run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask, Rows
from packhorse.cell.fit import FitLimit, Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.labels import Neighbours
from packhorse.cell.occupants import ID, ROW
from packhorse.model.rules import Affinity
from packhorse.scheduler.domains import DomainRule, count_by, counted_rows

ATTRACTING_FILTERS = ("affinity",)
REPELLING_FILTERS = ("anti_affinity", "repelled")


def _present(cell: Cell, job: JobState, neighbours: Neighbours) -> Rows:
    """Return the places of the neighbours that belong to other jobs, except those on lost machines."""
    places = neighbours.places_apart_from(job)
    return places.compress(~cell.columns.lost.take(cell.occupants.table[ROW].take(places)))


def _selected(cell: Cell, job: JobState, rule: Affinity) -> Rows:
    return _present(cell, job, cell.labelled.selected_by(job.key.namespace, rule))


def _sharing(cell: Cell, within: str, places: Rows) -> Mask:
    """Return the machines that share a domain with one of these occupants. One without the attribute is in none."""
    attribute = cell.columns.domains(within)
    occupied = np.zeros(len(attribute.values), np.bool_)
    occupied[attribute.codes.take(cell.occupants.table[ROW].take(places))] = True
    occupied[0] = False
    return occupied.take(attribute.codes)


def near(cell: Cell, job: JobState, rule: Affinity) -> Mask:
    """Return a mask of the machines whose domain holds a task that the rule selects."""
    return _sharing(cell, rule.within, _selected(cell, job, rule))


class _Conflict(NamedTuple):
    """Tasks that a hard anti-affinity forbids in the same domain as the job's tasks."""

    filter: str
    detail: str
    within: str
    places: Rows


def _conflicts(cell: Cell, job: JobState) -> Iterator[_Conflict]:
    for rule in job.spec.anti_affinity:
        if rule.weight is None:
            yield _Conflict("anti_affinity", str(rule), rule.within, _selected(cell, job, rule))
    # A hard rule works in both directions: placing this job second would break the other job's rule.
    for others in cell.labelled.repelling(job.spec) if job.spec.labels else ():
        if len(places := _present(cell, job, others)):
            first, _ = cell.occupants.at(places.item(cell.occupants.table[ID].take(places).argmin()))
            is_one_of_several = len(others.jobs) - (job.key in others.jobs) > 1
            names = first.key.name + " (among other jobs)" * is_one_of_several
            yield _Conflict("repelled", names, others.rule.within, places)


def in_conflict(cell: Cell, job: JobState, row: int) -> list[int]:
    """Return the assignments, on any machine, that must end before a task of the job may run on this machine."""
    found, table = set[int](), cell.occupants.table
    for conflict in _conflicts(cell, job):
        if domain := (codes := cell.columns.domains(conflict.within).codes)[row]:
            is_there = codes.take(table[ROW].take(conflict.places)) == domain
            found.update(table[ID].take(conflict.places[is_there]).tolist())
    return sorted(found)


def affinity_bounds(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[FitLimit]:
    for rule in job.spec.affinity:
        if rule.weight is None:
            yield FitLimit("affinity", near(cell, job, rule).take(machines.rows), str(rule))
    for conflict in _conflicts(cell, job):
        staying = conflict.places if gone is None else conflict.places[~gone.take(conflict.places)]
        yield FitLimit(conflict.filter, ~_sharing(cell, conflict.within, staying).take(machines.rows), conflict.detail)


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
