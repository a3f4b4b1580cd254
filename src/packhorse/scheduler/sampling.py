"""Runs the filters on all machines, or in a very large cell on a sample (Borg's "relaxed randomisation").

The sample is stratified. Machines are grouped by everything that the job's soft rules distinguish: the domains that it
spreads over, its levels of preference, and how much of its image they hold. Each group is sampled in a seeded random
order, so a small zone or a single preferred machine is not missed. If too few of a group's sampled machines fit, its
sample is widened, up to the whole group.

In a well-packed cell, few of the machines that are in use have room, and a random sample would miss them. So for a
policy that packs, the sample also takes the next such machines in each group's order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Funnel
from packhorse.model.rules import HOST, Strategy
from packhorse.scheduler.filters import funnel_of, narrow
from packhorse.scheduler.randomness import scramble
from packhorse.scheduler.ranking import avoidance_counts, preference_weights
from packhorse.scheduler.static_filters import admitted, static_key
from packhorse.scheduler.together import could_hold_all, wants_together

SAMPLED_ABOVE_MACHINES = 2048
_FEASIBLE_WANTED = 128  # the sample should hold this many feasible machines, plus two for each task
_FEASIBLE_FOR_A_SLOT = 32  # function slots only even out load, which needs fewer choices than packing
_DOMAINS_PER_REPLICA = 4  # with more domains than this, any sample covers enough of them without grouping


class Filtered(NamedTuple):
    """The machines that were examined, how many tasks each can take, and why the others were refused."""

    machines: Machines
    room: Ints
    funnel: Funnel


class _Groups(NamedTuple):
    """The strata of a sample. Group g is `rows[starts[g] : starts[g] + lengths[g]]`."""

    rows: Rows  # the admitted machines, group after group, each in random order
    starts: Rows
    lengths: Rows
    peers: Rows  # for each group, how many groups are equally preferred, and so share the tasks


def filter_rows(
    cell: Cell, job: JobState, rows: Rows | None = None, gone: Mask | None = None, *, whole: bool = True
) -> Filtered:
    """Filter these rows, or all machines, as they would be without the occupants in `gone`."""
    machines = Machines.all(cell.columns, job.need) if rows is None else Machines.of(cell.columns, rows, job.need)
    if gone is not None:
        machines = cell.occupants.vacated(machines, gone, job.need)
    room, refusals = narrow(cell, job, machines, gone, whole=whole)
    return Filtered(machines, room, funnel_of(cell, len(machines), refusals))


def filter_sample(
    cell: Cell,
    job: JobState,
    strategies: tuple[Strategy, ...],
    tasks: int,
    *,
    packs: bool,
    always: bool = False,
) -> Filtered:
    """Filter enough machines to give `tasks` tasks a good choice. A small cell is filtered whole, unless `always`."""
    together = wants_together(cell, job)
    if (len(cell.columns) <= SAMPLED_ABOVE_MACHINES and not always) or _needs_whole_cell(job, strategies, together):
        return filter_rows(cell, job)
    groups, enough = _groups(cell, job, strategies, together), _FEASIBLE_WANTED + 2 * tasks
    if job.spec.slots:
        enough = _FEASIBLE_FOR_A_SLOT
    offset = (cell.counters.salt + cell.counters.assignment) * 2_654_435_761 % 2**32
    wanted = (enough - 1) // groups.peers + 1
    sizes = np.minimum(wanted * 5 // 4, groups.lengths)
    in_use = wanted * (packs and not (job.spec.slots or together))
    free = cell.columns.tasks, cell.columns.free, cell.columns.gpu_free
    needs = *job.need.charge, job.need.device_share
    while len(sizes):
        rows, firsts = np.empty((sizes + in_use).sum(), np.intp), np.empty(len(sizes), np.intp)
        rows = rows[: _sample(*groups[:3], offset, sizes, in_use, *free, needs, rows, firsts)]
        if len(rows) == len(groups.rows):
            break
        found = filter_rows(cell, job, rows)
        scattered = together and not could_hold_all(cell, job, rows, found.room).any()
        if not (found.funnel.refusals or scattered):
            return found
        # The groups with too few feasible machines. All are short if no sampled domain holds a job that stays together.
        short = (np.add.reduceat(np.minimum(found.room, 1), firsts) < wanted) | scattered
        if not (short := short & (sizes < groups.lengths)).any():
            return found
        sizes = np.where(short, np.minimum(4 * sizes + 4, groups.lengths), sizes)
    return filter_rows(cell, job)


def _needs_whole_cell(job: JobState, strategies: tuple[Strategy, ...], together: bool) -> bool:
    """Return whether a sample could miss what the job asks for: particular neighbours, or the very fullest machine."""
    by_neighbours = any(each.weight for each in job.spec.affinity + job.spec.anti_affinity)
    return by_neighbours or (together and bool(job.assignments)) or any(step.binpack for step in strategies)


@compiled
def _sample(
    rows: Rows,
    starts: Rows,
    lengths: Rows,
    offset: int,
    sizes: Rows,
    in_use: Rows,
    tasks: Ints,
    free: Ints,
    gpu_free: Ints,
    needs: tuple[int, int, int],
    sample: Rows,
    firsts: Rows,
) -> int:
    """Fill in the sampled rows and where each group starts among them, and return their number.

    From each group g it takes `sizes[g]` rows, circularly from `offset`. It then goes on round the group, taking only
    machines that are in use and have the CPU, memory and share of a GPU in `needs`, until it has `in_use[g]` of those.
    """
    count = 0
    for g in range(len(starts)):
        firsts[g], missing, at = count, in_use[g], offset % lengths[g]
        for step in range(lengths[g]):
            if step >= sizes[g] and missing <= 0:
                break
            row, at = rows[starts[g] + at], at + 1 if at + 1 < lengths[g] else 0
            has_room = tasks[row] > 0 and free[row, 0] >= needs[0] and free[row, 1] >= needs[1]
            if has_room and needs[2]:
                has_room = False
                for gap in gpu_free[row]:
                    has_room |= gap >= needs[2]
            missing -= has_room
            if has_room or step < sizes[g]:
                sample[count] = row
                count += 1
    return count


def _groups(cell: Cell, job: JobState, strategies: tuple[Strategy, ...], together: bool) -> _Groups:
    spec, columns = job.spec, cell.columns
    keys = [step.spread for step in strategies if step.spread] + list(spec.spread.max_skew)
    keys += spec.spread.domains() if spec.replicas > 1 else ()
    most = max(_DOMAINS_PER_REPLICA * spec.replicas, 16)
    keys = [key for key in keys if key != HOST and len(columns.domains(key).values) <= most]
    within, layers = spec.together.within if together else HOST, cell.locality.layers(spec)

    def compute() -> _Groups:
        rows = np.flatnonzero(admitted(cell, spec))
        # Tasks that stay together need whole domains, so those are shuffled as one.
        rows = rows[scramble(columns.domains(within).codes.take(rows), cell.counters.salt).argsort(kind="stable")]
        preferences = [
            avoidance_counts(cell, job),
            preference_weights(cell, job),
            cell.locality.bytes_to_fetch(layers) if layers else None,
        ]
        level = _combined(rows, [each for each in preferences if each is not None], np.zeros(len(rows), np.intp))
        group = _combined(rows, [columns.domains(key).codes for key in keys], level)
        order = group.argsort(kind="stable")
        _, starts, lengths = np.unique(group.take(order), return_index=True, return_counts=True)
        levels = level.take(order.take(starts))
        return _Groups(rows.take(order), starts, lengths, np.bincount(levels).take(levels))

    locality = layers and (layers, cell.locality.generation)
    key = "groups", static_key(cell, spec), spec.preferences, job.job.avoided, locality, within, *keys
    return columns.derived_from_state(key, compute)


def _combined(rows: Rows, columns: list[NDArray[Any]], codes: Rows) -> Rows:
    """Split the groups numbered by `codes` by each column's values, and return the new group numbers."""
    for column in columns:
        values, inner = np.unique(column.take(rows), return_inverse=True)
        codes = np.unique(codes * len(values) + inner, return_inverse=True)[1]
    return codes
