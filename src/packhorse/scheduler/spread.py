"""Spread: the hard rules that keep a job's tasks on different machines and in different domains."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.fit import FitLimit, Machines
from packhorse.cell.job_state import JobState
from packhorse.model.job import JobSpec
from packhorse.model.rules import HOST, Mode
from packhorse.scheduler.domains import DomainRule, count_by, counted_rows
from packhorse.scheduler.static_filters import eligible, static_key


def has_hard_spread(spec: JobSpec) -> bool:
    spread = spec.spread
    required = Mode.REQUIRE in (spread.host, spread.zone, spread.rack, spread.power)
    return bool(spread.max_skew) or (spec.replicas > 1 and (required or spec.max_per_machine is not None))


def _hosts(cell: Cell, job: JobState) -> int:
    return int(np.count_nonzero(eligible(cell, job)))


def may_share(cell: Cell, job: JobState) -> bool:
    """Return whether the job has more replicas than eligible machines, so that some must share a machine."""
    return _hosts(cell, job) < job.spec.replicas


def per_machine(cell: Cell, job: JobState, machines: Machines) -> Iterator[FitLimit]:
    """Yield the job's limits on tasks per machine. Host spread allows replicas ÷ eligible machines, rounded up."""
    spec, caps = job.spec, []
    if spec.replicas < 2 or job.home:
        return
    if spec.max_per_machine is not None:
        caps.append(("max_per_machine", spec.max_per_machine))
    if any(rule.weight is None and rule.within == HOST and rule.selects(spec.labels) for rule in spec.anti_affinity):
        caps.append(("own_anti_affinity", 1))
    if spec.spread.host is Mode.REQUIRE and (hosts := _hosts(cell, job)):
        caps.append(("host_spread", -(-spec.replicas // hosts)))
    if caps:
        there = np.bincount(counted_rows(cell, job), minlength=len(cell.columns)).take(machines.rows)
        yield from (FitLimit(name, cap - there, str(cap)) for name, cap in caps)


def eligible_domains(cell: Cell, job: JobState, key: str) -> Mask:
    """Return a mask, by code, of the domains with an eligible machine. A machine without the attribute is in none."""

    def compute() -> Mask:
        attribute = cell.columns.domains(key)
        present = np.zeros(len(attribute.values), np.bool_)
        present[attribute.codes[eligible(cell, job)]] = True
        present[0] = False
        return present

    return cell.columns.derived_from_state(("domains", key, static_key(cell, job.spec), job.need), compute)


def spread_rules(cell: Cell, job: JobState) -> Iterator[DomainRule]:
    spec = job.spec
    for key, mode in spec.spread.domains().items():
        if mode is Mode.REQUIRE and spec.replicas > 1 and eligible_domains(cell, job, key).sum() > 1:
            yield _at_least_two(cell, job, key)
    for key, skew in spec.spread.max_skew.items():
        yield _max_skew(cell, job, key, skew)


def _counts(cell: Cell, job: JobState, key: str) -> Ints:
    attribute = cell.columns.domains(key)
    return count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))


def _at_least_two(cell: Cell, job: JobState, key: str) -> DomainRule:
    """Build the rule that the job must use at least two domains."""
    owed = 2

    def allows(counts: Ints) -> Mask | None:
        """Save the last tasks for empty domains until two domains are used. Counts only grow, so that is final."""
        nonlocal owed
        owed = 2 - int(np.count_nonzero(counts[1:])) if owed > 0 else owed
        if owed <= 0 or job.spec.replicas - counts.sum() > owed:
            return None
        allowed: Mask = counts == 0
        allowed[0] = False
        return allowed

    return DomainRule("spread", key, cell.columns.domains(key).codes, _counts(cell, job, key), allows)


@compiled
def _within_skew(domains: Rows, skew: int, allowed: Mask, counts: Ints) -> Mask:
    """Fill in and return `allowed`: the domains that are less than `skew` above the emptiest of `domains`."""
    fewest = counts[domains[0]] if len(domains) else 0
    for each in domains:
        fewest = min(fewest, counts[each])
    for each in range(1, len(counts)):
        allowed[each] = counts[each] < fewest + skew
    return allowed


def _max_skew(cell: Cell, job: JobState, key: str, skew: int) -> DomainRule:
    domains = eligible_domains(cell, job, key).nonzero()[0]

    allows = partial(_within_skew, domains, skew, np.zeros(len(cell.columns.domains(key).values), np.bool_))
    return DomainRule("max_skew", key, cell.columns.domains(key).codes, _counts(cell, job, key), allows)
