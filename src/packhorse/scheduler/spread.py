"""Spread: the hard rules that keep a job's tasks apart, and which tasks to keep when it shrinks."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask
from packhorse.cell.fit import Bound, Machines
from packhorse.cell.job_state import JobState
from packhorse.model.job import JobSpec
from packhorse.model.rules import HOST, Mode
from packhorse.scheduler.domains import DomainRule, count_by, counted_rows
from packhorse.scheduler.standing import eligible, rules_key


def has_hard_spread(spec: JobSpec) -> bool:
    spread = spec.spread
    required = Mode.REQUIRE in (spread.host, spread.zone, spread.rack, spread.power)
    return bool(spread.max_skew) or (spec.replicas > 1 and (required or spec.max_per_machine is not None))


def _hosts(cell: Cell, job: JobState) -> int:
    return int(np.count_nonzero(eligible(cell, job)))


def may_share(cell: Cell, job: JobState) -> bool:
    return _hosts(cell, job) < job.spec.replicas


def per_machine(cell: Cell, job: JobState, machines: Machines) -> Iterator[Bound]:
    """Replicas share a machine only when there are too few, and then no machine takes more than its part."""
    spec, caps = job.spec, []
    if spec.replicas < 2:
        return
    if spec.max_per_machine is not None:
        caps.append(("max_per_machine", spec.max_per_machine))
    if spec.spread.host is Mode.REQUIRE and (hosts := _hosts(cell, job)):
        caps.append(("host_spread", -(-spec.replicas // hosts)))
    if caps:
        there = np.bincount(counted_rows(cell, job), minlength=len(cell.columns)).take(machines.rows)
        yield from (Bound(name, cap - there, str(cap)) for name, cap in caps)


def eligible_domains(cell: Cell, job: JobState, key: str) -> Mask:
    """By code. Lacking the attribute is no domain."""

    def compute() -> Mask:
        attribute = cell.columns.attribute(key)
        present = np.zeros(len(attribute.values), np.bool_)
        present[attribute.codes[eligible(cell, job)]] = True
        present[0] = False
        return present

    return cell.columns.derived_from_state(("domains", key, rules_key(job.spec), job.need), compute)


def spread_rules(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    spec = job.spec
    for key, mode in spec.spread.domains().items():
        if mode is Mode.REQUIRE and spec.replicas > 1 and eligible_domains(cell, job, key).sum() > 1:
            yield _at_least_two(cell, job, key)
    for key, skew in spec.spread.max_skew.items():
        yield _max_skew(cell, job, key, skew)


def _counts(cell: Cell, job: JobState, key: str) -> Ints:
    attribute = cell.columns.attribute(key)
    return count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))


def _at_least_two(cell: Cell, job: JobState, key: str) -> DomainRule:
    def allows(counts: Ints) -> Mask | None:
        """The last tasks are saved for domains that have none, until two have some."""
        owed = 2 - int(np.count_nonzero(counts[1:]))
        if owed <= 0 or job.spec.replicas - counts.sum() > owed:
            return None
        allowed: Mask = counts == 0
        allowed[0] = False
        return allowed

    return DomainRule("spread", key, cell.columns.attribute(key).codes, _counts(cell, job, key), allows)


def _max_skew(cell: Cell, job: JobState, key: str, skew: int) -> DomainRule:
    domains = eligible_domains(cell, job, key)

    def allows(counts: Ints) -> Mask:
        allowed: Mask = counts < counts.min(where=domains, initial=2**31) + skew
        allowed[0] = False
        return allowed

    return DomainRule("max_skew", key, cell.columns.attribute(key).codes, _counts(cell, job, key), allows)


def best_to_keep(cell: Cell, job: JobState, how_many: int) -> list[int]:
    """The tasks that leave the best spread. Those without a machine go first, and among equals the highest."""
    rows = {each.task: cell.row(each) for each in job.live() if each.active}
    rows = {task: row for task, row in rows.items() if not (cell.columns.lost[row] or cell.columns.draining[row])}
    placed = [task for task in job.indexes() if task in rows]
    spread = job.spec.spread

    def turns(tasks: list[int], key: str) -> dict[int, int]:
        """For each task, how many before it are in its domain."""
        codes, seen = cell.columns.attribute(key).codes, Counter[int]()
        found = {}
        for task in tasks:
            found[task] = seen[code := int(codes[rows[task]])]
            seen[code] += 1
        return found

    # Deal them out in rounds over each kind of domain, the least important first, so that it breaks the ties
    # of the next. A second task on a machine comes after all the first ones.
    on_host = turns(placed, HOST) if spread.host is not Mode.OFF else dict.fromkeys(placed, 0)
    placed.sort(key=on_host.__getitem__)
    for key in reversed(dict.fromkeys([*spread.max_skew, *spread.domains()])):
        if len(cell.columns.attribute(key).values) > 1:
            placed.sort(key={task: (on_host[task], turn) for task, turn in turns(placed, key).items()}.__getitem__)
    return sorted([*placed, *(task for task in job.indexes() if task not in rows)][:how_many])
