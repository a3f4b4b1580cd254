"""Relaxed randomisation: in a very large cell, filter only as many machines as a good choice needs.

Machines are looked at in a seeded random order, and separately within each group that the job tells apart:
each zone it spreads over, each level of preference, those that hold its image. So a small zone, or the one
preferred machine, is never missed. A sample that is short of room is widened, up to the whole cell.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Funnel
from packhorse.model.rules import HOST, Strategy
from packhorse.scheduler.filters import narrow
from packhorse.scheduler.ranking import preferred, shunned
from packhorse.scheduler.seeding import scramble
from packhorse.scheduler.standing import admitted, holding_image, rules_key
from packhorse.scheduler.together import could_hold_all, domains_of, wants_together

SAMPLED_ABOVE_MACHINES = 2048
_FEASIBLE_WANTED = 160  # and two more for each task
_MOST_GROUPS = 32


class Filtered(NamedTuple):
    machines: Machines
    room: Ints
    funnel: Funnel


def filter_rows(cell: Cell, job: JobState, rows: Rows | None = None) -> Filtered:
    """These rows, or all."""
    machines = Machines.all(cell.columns, job.need) if rows is None else Machines.of(cell.columns, rows, job.need)
    room, refusals = narrow(cell, job, machines, whole=True)
    return Filtered(machines, room, Funnel(len(cell.columns), len(machines), refusals))


def filter_sample(cell: Cell, job: JobState, strategies: tuple[Strategy, ...], tasks: int) -> Filtered:
    together = wants_together(cell, job)
    groups = _groups(cell, job, strategies, together) if len(cell.columns) > SAMPLED_ABOVE_MACHINES else []
    if not groups:
        return filter_rows(cell, job)
    wanted = -(-(_FEASIBLE_WANTED + 2 * tasks) // len(groups))
    sizes = [min(wanted + wanted // 4, len(group)) for group in groups]
    turn = (cell.counters.salt + cell.counters.assignment) * 2_654_435_761
    while sum(sizes) < sum(map(len, groups)):
        windows = [_window(group, turn % len(group), size) for group, size in zip(groups, sizes, strict=True)]
        found = filter_rows(cell, job, np.concatenate(windows) if len(windows) > 1 else windows[0])
        scattered = together and not could_hold_all(cell, job, found.machines.rows, found.room).any()
        wider, start = [], 0
        for group, size in zip(groups, sizes, strict=True):
            short = scattered or np.count_nonzero(found.room[start : start + size]) < wanted
            wider.append(min(4 * size, len(group)) if short else size)
            start += size
        if wider == sizes:
            return found
        sizes = wider
    return filter_rows(cell, job)


def _window(group: Rows, start: int, size: int) -> Rows:
    end = start + size
    return group[start:end] if end <= len(group) else np.concatenate((group[start:], group[: end - len(group)]))


def _groups(cell: Cell, job: JobState, strategies: tuple[Strategy, ...], together: bool) -> list[Rows]:
    """The admitted machines in random order, by group. Empty if this job's choice needs the whole cell."""
    spec, columns = job.spec, cell.columns
    if any(each.weight for each in spec.affinity + spec.anti_affinity) or (together and len(job.current_rows())):
        return []
    if any(step.binpack for step in strategies):  # "the fullest machine" is a promise about all of them
        return []
    keys = [step.spread for step in strategies if step.spread] + list(spec.spread.max_skew)
    keys += spec.spread.domains() if spec.replicas > 1 else ()
    within, image = spec.together.within if together else HOST, spec.image

    def compute() -> list[Rows]:
        # Of an attribute with very many values, such as racks, any sample has enough.
        told_apart: list[NDArray[Any] | None] = [shunned(cell, job), preferred(cell, job)]
        told_apart += [each.codes for each in map(columns.attribute, keys) if len(each.values) <= _MOST_GROUPS // 2]
        if image:
            told_apart.append(holding_image(columns, image))
        rows = np.flatnonzero(admitted(cell, spec))
        # Tasks that stay together need whole domains, so those are shuffled as one.
        rows = rows[scramble(domains_of(columns, within).codes.take(rows), cell.counters.salt).argsort(kind="stable")]
        group_of = np.zeros(len(rows), np.intp)
        for each in told_apart:
            if each is not None:
                values, codes = np.unique(each.take(rows), return_inverse=True)
                group_of = np.unique(group_of * len(values) + codes, return_inverse=True)[1]
        count = group_of.max(initial=-1) + 1
        return [rows[group_of == each] for each in range(count)] if count <= _MOST_GROUPS else []

    key = "groups", rules_key(spec), spec.preferences, job.job.troubled, image, within, *keys
    return columns.derived_from_state(key, compute)
