"""The built-in scheduler: filter, score and pick for one job at a time."""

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
    def __init__(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self._settings, self._policies, self._cache = settings, policies, ScoreCache()

    def plan(self, cell: Cell, job: JobState, tasks: list[int], rows: Rows | None = None) -> Plan:
        """Propose machines for some of `tasks`: for at least one if any fits, and for all or none of a gang.

        Free room comes before the room of lower priorities. The cell is left as it is. A task that has a volume
        is planned alone. Room that the tasks are themselves leaving counts as free. With `rows`, only the free room of
        those machines is used.
        """
        job = job.as_seen_by(tasks[0])
        policy, strategies, label = self._policy_of(job)
        own = job.giving_way(tasks, cell.now_s)
        gone = cell.occupants.these(each.id for each in own) if own else None
        if job.spec.kind.one_per_machine:  # task N belongs on machine N
            found = filter_rows(cell, job, np.array(tasks, np.intp), gone)
        elif job.home:
            found = filter_rows(cell, job, np.array([cell.machines[job.home].number], np.intp), gone)
        elif rows is None and self._settings.sampling and not (job.spec.gang or own):
            found = filter_sample(cell, job, strategies, len(tasks) if self._settings.equivalence_classes else 1)
        else:
            found = filter_rows(cell, job, rows, gone)
        placements, ranked_by = self._place(cell, job, tasks, found, policy, strategies, gone)
        placements, part_names = _after(own, placements) if own else placements, policy.parts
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
        """Propose free room for a task that has failed where it is: on another machine, or else on other devices."""
        job, gone = job.leaving(failed), cell.occupants.these([failed.id])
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
            placements=_after([failed], placements),
            part_names=policy.parts,
            ranked_by=ranked_by,
            funnel=funnel,
            replaces=failed.id,
        )

    def _policy_of(self, job: JobState) -> tuple[Policy, tuple[Strategy, ...], str]:
        """With the steps that come before it, and its name for the record."""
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
        machines, room, funnel = found
        is_a_view = machines.free.base is not None  # of the cell, and the picker needs a copy
        if funnel.refusals or funnel.examined < len(machines) or is_a_view or gone is not None:
            feasible = room.nonzero()[0]
            machines, room = machines[feasible], room.take(feasible)
        if not len(machines) or (job.spec.gang and room.sum() < len(tasks)):
            return [], ()
        if cell.columns.lending and job.need.production:
            machines.firm_up()
        task = Task(job.spec, job.need, cell)
        unclaimed = usable(cell, job, machines, gone)
        # A slot's rows are never fresh, and the cache knows machines only as they are.
        cached = self._settings.score_cache and unclaimed is machines and gone is None and not job.spec.slots
        scores = self._cache.scores(policy, machines, task) if cached else policy.score(machines := unclaimed, task)
        picker = Picker(task, policy, machines, room, scores)
        if job.spec.kind.one_per_machine:
            return [picker.place(row, position, []) for position, row in enumerate(machines.rows.tolist())], ()
        wishes = list(rankers(cell, job, strategies, machines, room))
        together = tasks if self._settings.equivalence_classes or job.spec.gang else tasks[:1]
        placements = picker.pick(together, domain_rules(cell, job), [ranker for _, ranker in wishes])
        return placements, tuple([name for name, _ in wishes])


def _after(leaving: list[Assignment], placements: list[Placement]) -> list[Placement]:
    """Have each placement wait for those of the job's own assignments that are leaving its machine."""
    by_machine: dict[str, list[int]] = {}
    for each in leaving:
        by_machine.setdefault(each.machine, []).append(each.id)
    return [structs.replace(each, awaits=tuple(sorted(by_machine.get(each.machine, ())))) for each in placements]


def explain(cell: Cell, job: JobState, task: int | None) -> Funnel:
    """What stands between a waiting task, or the job as a whole, and each machine that it might use."""
    job = job.as_seen_by(task)
    machines, rows = Machines.all(cell.columns, job.need), None
    if (row := cell.own_row(job, task)) is not None:
        machines, rows = machines[row : row + 1], np.array([row], np.intp)
    hopeless, lasting = not eligible(cell, job).any(), []
    if hopeless:  # what no machine could ever offer is the reason, whatever else happens to be short just now
        allowed = admitted(cell, job.spec).take(machines.rows)
        when_empty = bounds(cell.columns, machines.emptied(cell.columns, job.need), job.need)
        lasting = [each.name for each in static_bounds(cell, job.spec)]
        lasting += [each.name for each in when_empty if not (each.room[allowed] > 0).any()]
    room, refusals = narrow(cell, job, machines, whole=True, first=lasting)
    wanted, gang = job.spec.replicas if job.spec.gang else 1, None
    if wanted > 1 and not hopeless:
        if_empty = _room_if_empty(cell, job, machines)
        hopeless = if_empty < wanted
        gang = (if_empty if hopeless else int(room.sum()), wanted) if hopeless or room.any() else None
    blocked = not hopeless and room.sum() < wanted
    obstacle = preemption.obstacle(cell, job, rows, wanted) if blocked else None
    return structs.replace(funnel_of(cell, len(machines), refusals), hopeless=hopeless, obstacle=obstacle, gang=gang)


def could_ever_fit(cell: Cell, job: JobState) -> bool:
    """Whether the empty cell would hold one of its tasks, or its whole gang."""
    if job.spec.gang:
        return _room_if_empty(cell, job, Machines.all(cell.columns, job.need)) >= job.spec.replicas
    return bool(eligible(cell, job).any())


def _room_if_empty(cell: Cell, job: JobState, machines: Machines) -> int:
    room = room_for(cell.columns, machines.emptied(cell.columns, job.need), job.need) * eligible(cell, job)
    for bound in per_machine(cell, JobState(job.job), machines):
        room = np.minimum(room, bound.room)
    return int(room.sum())
