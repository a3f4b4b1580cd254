"""Checks the rules of quota, preemption and gangs, from the records and the decisions alone."""

from collections import Counter
from typing import NamedTuple

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.transaction.clock import CLOCK_STEP_S
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.change import Batch
from packhorse.model.decision import Decision, Outcome
from packhorse.model.job import Job, JobKey, Purchase
from packhorse.model.namespace import Namespace, Usage
from packhorse.model.priority import Band
from packhorse.sim.invariants.placement import require


class _Preempted(NamedTuple):
    namespace: str
    counts_until_s: float
    preemptor: object  # one task's placement, or one gang's


class SharingCheck:
    """Sees every batch of a run, and keeps its own counts across restarts of the master."""

    def __init__(self) -> None:
        self._window: list[_Preempted] = []
        self._active: dict[int, str] = {}  # the namespace of each active assignment
        self._running: Counter[str] = Counter()
        self._loosest: dict[str, float] = {}
        self._asked: dict[tuple[str, Band], Usage] = {}

    def check(self, cell: Cell, batch: Batch, now_s: float, wall_s: float, *, is_cut_short: bool) -> None:
        """`is_cut_short` says that the step has left work for the next one."""
        self._window = [each for each in self._window if each.counts_until_s >= now_s]
        placements: dict[str, Decision] = {}
        touched: dict[JobKey, None] = {}
        self._loosest.clear()
        for change in batch.changes:
            if isinstance(change, Assignment):
                if self._count(change):
                    touched[change.job] = None
            elif isinstance(change, Job):
                touched[change.key] = None
            elif isinstance(change, Namespace):  # a new quota starts from what is already in use
                self._asked |= {
                    (change.name, band): cell.tenants[change.name].usage.get(band, Usage()) for band in Band
                }
            elif isinstance(change, Decision) and change.machine:
                placements[change.id] = change
            elif isinstance(change, Decision) and change.outcome is Outcome.PREEMPTED:
                require(change.preempted_by in placements, f"{change.job} was preempted apart from any placement")
                self._check_preemption(cell, change, placements[change.preempted_by or ""], now_s)
        jobs = [cell.jobs[key] for key in touched if key in cell.jobs]
        for job in (job for job in jobs if job.spec.gang or job.job.awaiting):
            _check_job(job, is_reconciled=not is_cut_short)
        for namespace in dict.fromkeys(key.namespace for key in touched):
            if cell.tenants[namespace].spec.quota:
                self._check_quota(cell, namespace, wall_s)

    def _count(self, assignment: Assignment) -> bool:
        """Update the running counts. Return whether the assignment became active, or ended without succeeding."""
        was_active = assignment.id in self._active
        if assignment.active and assignment.id not in self._active:
            self._active[assignment.id] = assignment.job.namespace
            self._running[assignment.job.namespace] += 1
        elif not assignment.active and assignment.id in self._active:
            self._running[self._active.pop(assignment.id)] -= 1
        return assignment.active != was_active and assignment.result != "succeeded"

    def _check_preemption(self, cell: Cell, preempted: Decision, placed: Decision, now_s: float) -> None:
        victim, preemptor, name = cell.jobs[preempted.job].spec, cell.jobs[placed.job].spec, preempted.job.namespace
        what = f"{placed.job} preempted {preempted.job}"
        require(preemptor.preemption.evict_others and preempted.purchase != Purchase.RESERVED, what)
        if (preemptor.purchase, preempted.purchase) == (Purchase.RESERVED, Purchase.SPOT):
            return
        require(victim.priority <= preemptor.priority - cell.settings.preemption_gap, f"{what}, which is not lower")
        require({Band.of(victim.priority), Band.of(preemptor.priority)} != {Band.PRODUCTION}, f"{what}, in production")
        namespace = cell.tenants[name].spec
        terms = namespace.protection(victim.preemption, stateful=victim.stateful)
        by = (placed.job, placed.revision) if preemptor.gang else placed.id
        earlier = [each for each in self._window if each.namespace == name]
        # Jobs with their own budgets may be preempted in any order, so only the loosest budget bounds the count.
        if name not in self._loosest:
            asked = {job.spec.preemption for job in cell.tenants[name].jobs.values()}
            self._loosest[name] = max(namespace.protection(each, stateful=False).budget_percent for each in asked)
        within = len(earlier) + 1 <= self._loosest[name] * (self._running[name] + len(earlier)) / 100 + 1e-9
        alone = not namespace.strict_budget and all(each.preemptor == by for each in earlier)
        require(terms.budget_percent and (within or alone), f"{what}, beyond its budget")
        self._window.append(_Preempted(name, now_s + terms.window_s - CLOCK_STEP_S, by))

    def _check_quota(self, cell: Cell, namespace: str, wall_s: float) -> None:
        """Check a namespace's usage. It may exceed a quota that was lowered, but then it must not grow.

        System jobs are left out, because they grow with the cell.
        """
        tenant, totals = cell.tenants[namespace], dict.fromkeys(Band, Usage())
        for job in (job for job in tenant.jobs.values() if not job.spec.kind.one_per_machine and _is_admitted(job)):
            wanted = (each for each in job.live() if job.has_index(each.task))
            running = len({each.task for each in wanted if each.active and each.version in job.current})
            tasks = max(min(job.spec.replicas - len(job.results), job.spec.parallelism or job.spec.replicas), running)
            band = Band.of(job.spec.priority)
            totals[band] = totals[band].plus(Usage.of_task(job.spec.resources, job.job.quota_gpu_milli), tasks)
        for band, total in totals.items():
            booked = tenant.usage.get(band, Usage())
            require(total.at_least(booked) == booked, f"the books are wrong about {namespace}'s {band} quota")
            if quota := tenant.spec.quota.get(band):
                before = self._asked.get((namespace, band), Usage())
                for amount, now, then, limit in zip(Usage._fields, total, before, quota.limits, strict=True):
                    allowed = limit if quota.valid_at(wall_s) else 0
                    require(allowed is None or now <= max(allowed, then), f"{namespace} is over its {band} {amount}")
            self._asked[namespace, band] = booked


def _is_admitted(job: JobState) -> bool:
    return not (job.job.stopped or job.job.awaiting)


def _check_job(job: JobState, *, is_reconciled: bool) -> None:
    active = [each for each in job.live() if each.active and each.version in job.current]
    require(not (active and job.job.awaiting), f"{job.key} runs before its {job.job.awaiting} allows")
    if job.spec.gang and active and is_reconciled:
        members = job.members()
        whole = len(members) == job.spec.replicas and all(each.active or each.result == "succeeded" for each in members)
        require(whole, f"only part of the gang {job.key} runs")
        require(len({(each.placed_at, each.withheld) for each in active}) == 1, f"{job.key} did not start as one")
        preempted = any(each.stop is StopCause.PREEMPTED and each.version in job.current for each in job.live())
        require(not preempted, f"part of {job.key} was preempted")
