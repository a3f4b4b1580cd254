"""Takes jobs from the queue, asks the scheduler for plans, verifies them and carries them out."""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import islice

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Rows
from packhorse.cell.job_state import JobState
from packhorse.control.placement.bookings import Bookings
from packhorse.control.placement.verify import verify
from packhorse.control.transaction.attempts import next_gang_run
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import Funnel, Grounds
from packhorse.model.job import BUILT_IN_SCHEDULER
from packhorse.model.plan import Placement, Plan
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.recording import CallPurpose
from packhorse.scheduler import engine
from packhorse.scheduler.queue import JobQueue

# What each part of the work takes of a slice, counted in tasks.
_TASKS_PER_PLAN = 6  # what making a plan costs, apart from its tasks
_TASKS_PER_PREEMPTOR = 10
_TASKS_PER_REFUSAL = 12
# The size of a plan is a compromise. Each pick looks at a sample that grows with the plan, but each plan counts all of
# the job's tasks.
_PLAN_TASKS, _MOST_PLAN_TASKS = 128, 256


def _plan_size(job: JobState) -> int:
    return min(max(_PLAN_TASKS, job.spec.replicas // 16), _MOST_PLAN_TASKS)


def batches_of(job: JobState, most: int) -> Iterator[list[int]]:
    """Yield the sets of waiting tasks to try, until one finds room. The tasks of a set all get the same version."""
    for tasks in job.waiting_by_version():
        yield from _batches(job, tasks, most)


def _batches(job: JobState, tasks: Collection[int], most: int) -> Iterator[list[int]]:
    """Split tasks into batches. A task that has a volume goes first, in a batch of its own."""
    if job.spec.gang:
        yield list(tasks)
    elif job.spec.kind.one_per_machine:  # each has its own machine, so the failure of some says nothing about the rest
        untried_first = sorted(tasks, key=job.scheduling.causes.__contains__)
        yield from (untried_first[at : at + _MOST_PLAN_TASKS] for at in range(0, len(untried_first), _MOST_PLAN_TASKS))
    elif not job.volumes:
        yield list(islice(tasks, most))
    else:
        yield from ([task] for task in tasks if job.as_seen_by(task).home)
        if without_volume := list(islice((task for task in tasks if not job.as_seen_by(task).home), most)):
            yield without_volume


def rows_given_up(cell: Cell, job: JobState, tasks: list[int]) -> Rows:
    """Return the rows of the machines that these tasks are leaving for their own job's sake."""
    return np.unique(np.array([cell.row(each) for each in job.giving_way(tasks, cell.now_s)], np.intp))


class Placer:
    """Runs the built-in scheduler. Every plan passes the verifier, and a job that finds no room is parked."""

    def __init__(self, ctx: RuleContext, queue: JobQueue, bookings: Bookings, scheduler: engine.Engine) -> None:
        self._ctx = ctx
        self._queue = queue
        self._bookings = bookings
        self._scheduler = scheduler
        self._must_wait = False  # the first job in the queue cannot be placed until others have been reconciled
        # Starts moves that make room for a job, and returns whether it has found any.
        self.move_instead: Callable[[JobState], bool] = lambda job: False

    def place_slice(self) -> None:
        """Give jobs their turns in the queue's order, until the queue is empty or one slice of work is done."""
        ctx, work, last_priority = self._ctx, self._ctx.placing, 0
        self._must_wait = False
        while not (work.is_over or self._must_wait) and (turn := self._queue.next_job()):
            job, fair = turn
            if job.key in ctx.wakeups.due:  # it joins again once it is reconciled
                self._queue.remove(job.key)
                continue
            has_victims = ctx.wakeups.openings.freed_rows and job.spec.priority < last_priority
            if has_victims or ctx.wakeups.due.any_above(job.spec.priority):
                return  # higher work rejoins the queue before lower work has its turn
            last_priority = job.spec.priority
            with ctx.guard.around("placing its tasks", job.key):
                work.spend(self._take_turn(job, min(math.ceil(work.tasks_left), fair)))
            if ctx.guard.is_backing_off(job.key):
                self._queue.remove(job.key)

    def _take_turn(self, job: JobState, most: int) -> int:
        """Place up to `most` of the job's tasks, or park the job. Return the cost, counted in tasks."""
        if not self._queue.is_worth_trying(job):
            return 1
        first = None
        for tasks in batches_of(job, min(most, job.placeable, _plan_size(job))):
            first = first or tasks
            if (cost := self._place(job, tasks)) is not None:
                return _TASKS_PER_PLAN + cost
        self.park(job, first or [])
        return _TASKS_PER_PLAN + _TASKS_PER_REFUSAL

    def keep_places(self, job: JobState, tasks: list[int]) -> None:
        """Place tasks that have just given up their room for their own job's sake, before another job can take it.

        Those that find no room join the queue as usual. A job that has an outside scheduler is placed here only on the
        machines where it already was.
        """
        if not tasks:
            return
        cell, outside = self._ctx.cell, job.spec.scheduler != BUILT_IN_SCHEDULER
        most = _plan_size(job)
        for on_fallback in (True, False):
            left = [task for task in tasks if (task in job.scheduling.on_fallback) is on_fallback]
            while left and job.placeable:
                tried: set[int] = set()
                for batch in _batches(job, left, 1 if outside else min(most, job.placeable)):
                    tried.update(self._keep_place(job, batch, rows_given_up(cell, job, batch) if outside else None))
                left = [task for task in left if task not in tried]

    def _keep_place(self, job: JobState, tasks: list[int], rows: Rows | None) -> list[int]:
        """Place one batch. Return the tasks that need no other try: those that were placed, or all if none was."""
        ctx = self._ctx
        try:
            plan = self._scheduler.plan(ctx.cell, job, tasks, rows)
            accepted = verify(ctx.cell, plan).accepted
        except Exception:  # when its turn in the queue comes, the job is set aside with the error
            return tasks
        if accepted:
            with ctx.decisions.scheduler_call(CallPurpose.PLACE if rows is None else CallPurpose.STAY, job, tasks):
                self.carry_out(
                    job, plan if rows is None else structs.replace(plan, scheduler=BUILT_IN_SCHEDULER), accepted
                )
        return [each.task for each in accepted] or tasks

    def retry_elsewhere(self, job: JobState, failed: Assignment) -> bool:
        """Move a batch task that is between attempts, if another machine or device has free room for it."""
        ctx = self._ctx
        plan = self._scheduler.plan_retry(ctx.cell, job, failed)
        if accepted := verify(ctx.cell, plan).accepted:
            with ctx.decisions.scheduler_call(CallPurpose.RETRY, job, [failed.task], failed.id):
                ctx.assignments.stop(failed, StopCause.RETRIED)
                ctx.assignments.place(job, plan, accepted, None)
        return bool(accepted)

    def _place(self, job: JobState, tasks: list[int]) -> int | None:
        """Plan, verify and place the tasks. Return the cost, counted in tasks, or None if they found no room."""
        ctx = self._ctx
        try:
            plan = self._scheduler.plan(ctx.cell, job, tasks)
            if plan.placements and self._bookings.book_ahead_of(job):
                plan = self._scheduler.plan(ctx.cell, job, tasks)
            if job.spec.kind.one_per_machine:
                plan = self._sparing_production(job, plan)
            verdict = verify(ctx.cell, plan)
        except Exception as error:  # a job that breaks a policy must not bring down one leader after another
            self.set_aside(job, tasks, Funnel(0, 0, error=f"{type(error).__name__}: {error}"[:500]))
            return 0
        if ctx.wakeups.due.any_stopped and any(each.victims for each in verdict.accepted):
            self._must_wait = True  # the room that is about to come free may spare the victims
            return 0
        if verdict.accepted:
            with ctx.decisions.scheduler_call(CallPurpose.PLACE, job, tasks):
                self.carry_out(job, plan, verdict.accepted)
        if verdict.conflicts and job.placeable:  # the cell has not changed, so the scheduler is at fault
            wrong = verdict.conflicts[0]
            fault = f"its plan for {wrong.placement.machine} is wrong: {wrong.reason}"
            self.set_aside(job, tasks, Funnel(0, 0, error=fault))
        elif not verdict.accepted:
            return None
        return sum(_TASKS_PER_PREEMPTOR if each.awaits else 1 for each in verdict.accepted)

    def _sparing_production(self, job: JobState, plan: Plan) -> Plan:
        """Leave out a system job's placements that would preempt production, if moves can make that room instead.

        Such a job preempts on every full machine at once, and so could stop all the replicas of a service.
        """
        occupants = self._ctx.cell.occupants

        def is_harmless(placement: Placement) -> bool:
            victims = (occupants.tier_at(occupants.place_of[each]) for each in placement.victims)
            return all(each.priority < PRODUCTION_PRIORITY for each in victims)

        harmless = list(filter(is_harmless, plan.placements))
        if harmless or (plan.placements and self.move_instead(job)):
            return structs.replace(plan, placements=harmless)
        return plan

    def carry_out(self, job: JobState, plan: Plan, accepted: list[Placement]) -> None:
        """Assign the placements that the verifier has accepted, and end the job's booking."""
        self._bookings.cancel(job)
        self._ctx.assignments.place(job, plan, accepted, next_gang_run(job) if job.spec.gang else None)
        if not job.placeable:
            self._queue.remove(job.key)

    def set_aside(self, job: JobState, tasks: list[int], why: Funnel) -> None:
        """Stop trying a job whose scheduler has failed on it or declined it, and record why."""
        with self._ctx.decisions.scheduler_call(CallPurpose.PLACE, job, tasks):
            self._bookings.cancel(job)
            self._queue.set_aside(job)
            self._keep_waiting(job, why)

    def park(self, job: JobState, tried: list[int]) -> None:
        """Stop trying a job that has found no room until something changes, and record why its tasks wait."""
        ctx, cell = self._ctx, self._ctx.cell
        each_alone = job.spec.kind.one_per_machine or (job.spec.volumes and job.volumes)
        if each_alone or job.scheduling.on_fallback:
            self._queue.park(job.key, None)
            job.scheduling.hopeless = False  # its tasks have reasons of their own
            for tasks in (
                [[task] for task in job.scheduling.waiting] if each_alone else map(list, job.waiting_by_version())
            ):
                with ctx.decisions.scheduler_call(CallPurpose.PLACE, job, tasks[:1]):
                    self._keep_waiting(job, engine.explain(cell, job, tasks[0]), tasks)
            return
        funnel = engine.explain(cell, job, tried[0])
        with ctx.decisions.scheduler_call(CallPurpose.PLACE, job, tried):
            for parked in self._queue.park(job.key, funnel):
                parked.scheduling.hopeless = funnel.hopeless
                ctx.decisions.all_pending(parked, parked.placeable, funnel.cause, Grounds(funnel), job.spec.scheduler)

    def _keep_waiting(self, job: JobState, funnel: Funnel, tasks: list[int] | None = None) -> None:
        tasks = tasks or list(islice(job.scheduling.waiting, job.placeable))
        self._ctx.decisions.pending(job, tasks, funnel.cause, Grounds(funnel), job.spec.scheduler)
        job.scheduling.explained_as = ""
