"""Soft rules, such as spread and preferences, which narrow the feasible machines before costs are compared.

The rules are applied in order, and each one only breaks the ties of the rules before it. `rankers` defines the order.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import DIMENSION_NAMES
from packhorse.model.rules import HOST, Mode, Strategy
from packhorse.model.taint import Effect
from packhorse.scheduler.affinity import near
from packhorse.scheduler.domains import cheapest, count_by, counted_rows
from packhorse.scheduler.spread import may_share
from packhorse.scheduler.static_filters import satisfying, tainted
from packhorse.scheduler.together import TogetherRanker, wants_together


class Ranker(Protocol):
    """One soft rule, for the duration of one plan. Contenders are positions among the feasible machines."""

    def best(self, contenders: Rows) -> Rows:
        """Return the contenders that satisfy the rule best. There is always at least one."""

    def placed(self, position: int) -> None:
        """Take note that a task was placed on this machine."""


class _Fixed:
    """Prefers the lowest of some costs that do not change during the plan."""

    def __init__(self, costs: Ints, rows: Rows) -> None:
        self._costs, self._rows = costs, rows

    def best(self, contenders: Rows) -> Rows:
        return cheapest(contenders, self._rows, self._costs)

    def placed(self, position: int) -> None:
        pass


class _Even:
    """Prefers the domain that has the fewest of the job's tasks."""

    def __init__(self, cell: Cell, job: JobState, key: str, rows: Rows) -> None:
        attribute = cell.columns.domains(key)
        self._codes = attribute.codes.take(rows)
        self._counts = count_by(attribute.codes, len(attribute.values), counted_rows(cell, job))

    def best(self, contenders: Rows) -> Rows:
        return cheapest(contenders, self._codes, self._counts)

    def placed(self, position: int) -> None:
        self._counts[self._codes[position]] += 1


class _Binpack:
    """Prefers the machine with the least of a resource free. It reads arrays that the picker keeps up to date."""

    def __init__(self, machines: Machines, resource: str) -> None:
        self._free = machines.gpu_free if resource == "gpu" else machines.free[:, DIMENSION_NAMES.index(resource), None]

    def best(self, contenders: Rows) -> Rows:
        return cheapest(contenders, np.arange(len(self._free)), self._free.sum(axis=1))

    def placed(self, position: int) -> None:
        pass


def avoidance_counts(cell: Cell, job: JobState) -> Ints | None:
    """Count each machine's reasons to be used last: `avoid` taints and the job's failures. Return None for none."""
    reasons = [mask for taint, mask in tainted(cell.columns, job.spec) if taint.effect is Effect.AVOID]
    if job.job.avoided:
        reasons.append(cell.columns.attribute(HOST).where(set(job.job.avoided).__contains__))
    return np.sum(reasons, axis=0) if reasons else None


def preference_weights(cell: Cell, job: JobState) -> Ints | None:
    """Sum the weights of the preferences and soft affinities that each machine meets. Return None if there are none."""
    spec = job.spec
    weights = [each.weight * satisfying(cell.columns, each.rule) for each in spec.preferences]
    weights += [each.weight * near(cell, job, each) for each in spec.affinity if each.weight]
    weights += [-each.weight * near(cell, job, each) for each in spec.anti_affinity if each.weight]
    return np.sum(weights, axis=0) if weights else None


def rankers(
    cell: Cell, job: JobState, strategies: tuple[Strategy, ...], machines: Machines, room: Ints
) -> Iterator[tuple[str, Ranker]]:
    """Yield the soft rules that apply to the job, most important first, each with its name for the decision record."""
    spec, rows = job.spec, machines.rows
    several = spec.replicas > 1
    if several and spec.spread.host is Mode.REQUIRE and may_share(cell, job):
        yield "host spread", _Even(cell, job, HOST, rows)
    if (reasons := avoidance_counts(cell, job)) is not None:
        yield "avoided machines", _Fixed(reasons, rows)
    if several and spec.spread.host is Mode.PREFER:
        yield "host spread", _Even(cell, job, HOST, rows)
    if (weights := preference_weights(cell, job)) is not None:
        yield "preferences", _Fixed(-weights, rows)
    if spec.slots:
        held = cell.slots.to_avoid(spec).get
        counts = np.array([held(row, 0) for row in rows.tolist()], np.int64)
        yield f"{spec.slots.apart} spread", _Fixed(counts, np.arange(len(rows)))
    for rule in spec.anti_affinity if several else ():
        if rule.weight and rule.selects(spec.labels):
            yield f"{rule.within} anti-affinity", _Even(cell, job, rule.within, rows)
    if wants_together(cell, job):
        yield f"one {spec.together.within}", TogetherRanker(cell, job, rows, room)
    for step in strategies:
        if step.spread:
            yield str(step), _Even(cell, job, step.spread, rows)
        elif step.binpack:
            yield str(step), _Binpack(machines, step.binpack)
    for key in spec.spread.domains() if several else ():
        if len(cell.columns.domains(key).values) > 1:
            yield f"{key} spread", _Even(cell, job, key, rows)
