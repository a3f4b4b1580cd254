"""The built-in scheduler, which plans one job at a time.

A job's tasks are identical, so the engine filters and scores the machines once for all of them:

1. The filters say how many of the tasks each machine could take (`filters`). In a large cell, they see only a sample of
   the machines (`sampling`).
2. The policy gives each feasible machine a cost (`policy`, `score_cache`).
3. For each task in turn, the soft rules narrow the machines (`ranking`), and the lowest cost among the rest wins. Only
   the winner is scored again before the next task (`pick`).
4. If no task fits in free room, or only part of a gang does, the engine looks for victims (`preemption`).

The result is only a proposal. The controller's verifier checks each plan before it changes the cell.
"""

from collections.abc import Mapping

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Mask, Rows
from packhorse.cell.fit import Machines, bounds, room_for
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.decision import Funnel
from packhorse.model.plan import Placement, Plan
from packhorse.model.rules import Strategy, scorer_for
from packhorse.model.settings import Settings
from packhorse.scheduler import preemption
from packhorse.scheduler.claims import usable
from packhorse.scheduler.filters import domain_rules, funnel_of, narrow
from packhorse.scheduler.pick import Picker
from packhorse.scheduler.policy import Policy, Task
from packhorse.scheduler.ranking import rankers
from packhorse.scheduler.sampling import Filtered, filter_rows, filter_sample
from packhorse.scheduler.score_cache import ScoreCache
from packhorse.scheduler.spread import per_machine
from packhorse.scheduler.static_filters import admitted, eligible, static_bounds


class Engine:
    """Makes plans. Its only state is a score cache, so the same cell and job always give the same plan."""

    def __init__(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self._settings = settings
        self._policies = policies
        self._cache = ScoreCache()

    def plan(self, cell: Cell, job: JobState, tasks: list[int], rows: Rows | None = None) -> Plan:
        """Propose machines for some of `tasks`: for at least one if any fits, and for all or none of a gang.

        Preemption is tried only if free room is not enough. Room that the tasks themselves are vacating counts as free.
        The caller must plan a task that has a volume by itself. If `rows` is given, the plan uses only free room on
        those machines.
        """
        job = job.as_seen_by(tasks[0])
        policy, strategies, label = self._policy_of(job)
        vacating = job.giving_way(tasks, cell.now_s)
        gone = cell.occupants.these(each.id for each in vacating) if vacating else None
        if job.spec.kind.one_per_machine:  # task N belongs on machine N
            found = filter_rows(cell, job, np.array(tasks, np.intp), gone)
        elif job.home:
            found = filter_rows(cell, job, np.array([cell.machines[job.home].number], np.intp), gone)
        elif rows is None and self._settings.sampling and not (job.spec.gang or vacating):
            count, packs = len(tasks) if self._settings.equivalence_classes else 1, getattr(policy, "packs", False)
            found = filter_sample(cell, job, strategies, count, packs=packs)
        else:
            found = filter_rows(cell, job, rows, gone)
        placements, ranked_by = self._place(cell, job, tasks, found, policy, strategies, gone)
        placements = _awaiting(vacating, placements) if vacating else placements
        part_names = policy.parts
        if len(placements) < (len(tasks) if job.spec.gang else 1):
            may_preempt = rows is None and preemption.may_preempt(cell, job)
            placements = preemption.preempt(cell, job, tasks, strategies) if may_preempt else []
            label, part_names, ranked_by = preemption.POLICY, preemption.PARTS, ()
        return Plan(
            job=job.key,
            version=job.job.version,
            scheduler=job.spec.scheduler,
            policy=label,
            placements=placements,
            part_names=part_names,
            ranked_by=ranked_by,
            funnel=found.funnel,
        )

    def plan_retry(self, cell: Cell, job: JobState, failed: Assignment) -> Plan:
        """Propose free room for a failed task, on a machine where it has not failed or else on other local GPUs."""
        job = job.leaving(failed)
        gone = cell.occupants.these([failed.id])
        policy, strategies, label = self._policy_of(job)
        machines, room, funnel = filter_rows(cell, job, gone=gone)
        here = cell.row(failed)
        elsewhere = room.copy()
        elsewhere[[here, *(cell.machines[name].number for name in failed.failed_on)]] = 0
        if failed.gpus and not elsewhere.any():
            machines.gpu_free[here, list(failed.gpus)] = 0
            elsewhere[here] = min(room[here], room_for(cell.columns, usable(cell, job, machines, gone), job.need)[here])
        found = Filtered(machines, elsewhere, funnel)
        placements, ranked_by = self._place(cell, job, [failed.task], found, policy, strategies, gone)
        return Plan(
            job=job.key,
            version=job.job.version,
            scheduler=job.spec.scheduler,
            policy=label,
            placements=_awaiting([failed], placements),
            part_names=policy.parts,
            ranked_by=ranked_by,
            funnel=funnel,
            replaces=failed.id,
        )

    def _policy_of(self, job: JobState) -> tuple[Policy, tuple[Strategy, ...], str]:
        """Return the job's scoring policy, the ordered steps that precede it, and the label to record."""
        chosen = job.spec.policy or self._settings.policy
        strategies = () if isinstance(chosen, str) else chosen
        policy = self._policies[name := scorer_for(chosen)]
        return policy, strategies, f"{','.join(map(str, strategies)) or name}@{policy.version}"

    def _place(
        self,
        cell: Cell,
        job: JobState,
        tasks: list[int],
        found: Filtered,
        policy: Policy,
        strategies: tuple[Strategy, ...],
        gone: Mask | None,
    ) -> tuple[list[Placement], tuple[str, ...]]:
        """Score the feasible machines and pick among them. Return the placements and the names of the rankers used."""
        machines, room, funnel = found
        # Keep only the feasible machines. That also copies the arrays, which the picker is going to change.
        is_a_view = machines.free.base is not None
        if funnel.refusals or funnel.examined < len(machines) or is_a_view or gone is not None:
            feasible = room.nonzero()[0]
            machines, room = machines[feasible], room.take(feasible)
        if not len(machines) or (job.spec.gang and room.sum() < len(tasks)):
            return [], ()
        if cell.columns.lending and job.need.production and not job.need.fits_by_peak:
            machines.firm_up()
        task = Task(job.spec, job.need, cell)
        unclaimed = usable(cell, job, machines, gone)
        # The cache holds scores for machines as they really are, so it cannot serve a view with claims subtracted or
        # occupants removed. Function slots skip it, because their machines change too often for it to help, and so does
        # measured production, whose scores depend on the room in the rest of the cell.
        cached = self._settings.score_cache and unclaimed is machines and gone is None
        cached = cached and not (job.spec.slots or job.need.profiles or job.spec.kind.one_per_machine)
        scores = self._cache.scores(policy, machines, task) if cached else policy.score(machines := unclaimed, task)
        picker = Picker(task, policy, machines, room, scores)
        if job.spec.kind.one_per_machine:
            return [picker.place(row, position, []) for position, row in enumerate(machines.rows.tolist())], ()
        named_rankers = list(rankers(cell, job, strategies, machines, room))
        batch = tasks if self._settings.equivalence_classes or job.spec.gang else tasks[:1]
        placements = picker.pick(batch, domain_rules(cell, job), [ranker for _, ranker in named_rankers])
        return placements, tuple([name for name, _ in named_rankers])


def _awaiting(leaving: list[Assignment], placements: list[Placement]) -> list[Placement]:
    """Make each placement wait for the job's own assignments that are leaving the same machine."""
    by_machine: dict[str, list[int]] = {}
    for assignment in leaving:
        by_machine.setdefault(assignment.machine, []).append(assignment.id)
    return [structs.replace(each, awaits=tuple(sorted(by_machine.get(each.machine, ())))) for each in placements]


def explain(cell: Cell, job: JobState, task: int | None) -> Funnel:
    """Work out why a waiting task (or the job, if `task` is None) does not fit, without sampling.

    The funnel counts the machines that each filter removed. It also says whether the job is *hopeless*, which means
    that it would not fit even in the empty cell, and what prevents it from preempting.
    """
    job = job.as_seen_by(task)
    machines, rows = Machines.all(cell.columns, job.need), None
    if (row := cell.own_row(job, task)) is not None:
        machines, rows = machines[row : row + 1], np.array([row], np.intp)
    hopeless, permanent = not eligible(cell, job).any(), []
    if hopeless:
        # Apply the filters that can never pass first, so that a temporary shortage is not given as the reason.
        allowed = admitted(cell, job.spec).take(machines.rows)
        when_empty = bounds(cell.columns, machines.emptied(cell.columns, job.need), job.need)
        permanent = [each.name for each in static_bounds(cell, job.spec)]
        permanent += [each.name for each in when_empty if not (each.room[allowed] > 0).any()]
    room, refusals = narrow(cell, job, machines, whole=True, first=permanent)
    wanted, gang = job.spec.replicas if job.spec.gang else 1, None
    if wanted > 1 and not hopeless:
        if_empty = _room_if_empty(cell, job, machines)
        hopeless = if_empty < wanted
        gang = (if_empty if hopeless else int(room.sum()), wanted) if hopeless or room.any() else None
    blocked = not hopeless and room.sum() < wanted
    obstacle = preemption.obstacle(cell, job, rows, wanted) if blocked else None
    return structs.replace(funnel_of(cell, len(machines), refusals), hopeless=hopeless, obstacle=obstacle, gang=gang)


def could_ever_fit(cell: Cell, job: JobState) -> bool:
    """Return whether the empty cell would hold one of the job's tasks, or its whole gang."""
    if job.spec.gang:
        return _room_if_empty(cell, job, Machines.all(cell.columns, job.need)) >= job.spec.replicas
    return bool(eligible(cell, job).any())


def _room_if_empty(cell: Cell, job: JobState, machines: Machines) -> int:
    """Return how many of the job's tasks the empty cell would hold, within the job's limits per machine."""
    room = room_for(cell.columns, machines.emptied(cell.columns, job.need), job.need) * eligible(cell, job)
    for bound in per_machine(cell, JobState(job.job), machines):
        room = np.minimum(room, bound.room)
    return int(room.sum())
