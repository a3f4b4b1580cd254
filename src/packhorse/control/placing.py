"""One slice of a scheduling pass: take jobs from the queue, ask for plans, verify them, carry them out."""

from collections.abc import Iterator
from itertools import islice

from packhorse.cell.job_state import JobState
from packhorse.control.bookings import Bookings
from packhorse.control.gangs import next_run
from packhorse.control.journal import Journal
from packhorse.control.verify import verify
from packhorse.model.decision import Funnel, Grounds
from packhorse.model.job import Kind
from packhorse.model.plan import Placement, Plan
from packhorse.model.recording import Question
from packhorse.scheduler import engine
from packhorse.scheduler.queue import Queue

# A slice is measured in tasks, since the core has no clock. It comes to about 50 ms.
_SLICE_TASKS = 1000
_TASKS_PER_PLAN = 6  # what making a plan costs, apart from its tasks
_TASKS_PER_PREEMPTOR, _TASKS_PER_REFUSAL = 10, 12
# Each pick looks at a sample that grows with the plan, but each plan counts all of the job's tasks.
_PLAN_TASKS = 128


def batches_of(job: JobState, most: int) -> Iterator[list[int]]:
    """The sets of tasks to try, until one finds room. Those that have a volume go first, and each alone."""
    if job.spec.kind is Kind.SYSTEM or job.spec.gang:
        yield list(job.waiting)
    elif not (job.spec.volumes and job.volumes):
        yield list(islice(job.waiting, most))
    else:
        yield from [[task] for task in job.waiting if task in job.volumes]
        if homeless := [task for task in job.waiting if task not in job.volumes][:most]:
            yield homeless


class Placer:
    def __init__(self, journal: Journal, queue: Queue, bookings: Bookings, scheduler: engine.Engine) -> None:
        self._journal, self._queue, self._bookings, self._scheduler = journal, queue, bookings, scheduler

    def place_slice(self) -> None:
        budget, last_priority = _SLICE_TASKS, 0
        while budget > 0 and (turn := self._queue.turn()):
            job, fair = turn
            if self._journal.freed_rows and job.spec.priority < last_priority:
                return  # victims rejoin the queue before lower work has its turn
            last_priority = job.spec.priority
            if not self._queue.is_worth_trying(job):
                budget -= 1
                continue
            most = min(budget, fair, job.placeable, max(_PLAN_TASKS, job.spec.replicas // 16))
            batches = list(batches_of(job, most))
            for tasks in batches:
                if (cost := self._place(job, tasks)) is not None:
                    budget -= _TASKS_PER_PLAN + cost
                    break
            else:
                self.park(job, batches[0])
                budget -= _TASKS_PER_PLAN + _TASKS_PER_REFUSAL

    def _place(self, job: JobState, tasks: list[int]) -> int | None:
        """Return what it cost, in tasks, or None if they found no room."""
        journal = self._journal
        try:
            plan = self._scheduler.plan(journal.cell, job, tasks)
            if plan.placements and self._bookings.guard_against(job):
                plan = self._scheduler.plan(journal.cell, job, tasks)
            verdict = verify(journal.cell, plan)
        except Exception as error:  # a job that breaks a policy must not bring down this master, and each next one
            self.set_aside(job, tasks, Funnel(0, 0, error=f"{type(error).__name__}: {error}"[:500]))
            return 0
        if verdict.accepted:
            with journal.answering(Question.PLACE, job, tasks):
                self.carry_out(job, plan, verdict.accepted)
        if verdict.conflicts and job.placeable:  # the plan was made from this very cell, so that is no race
            wrong = verdict.conflicts[0]
            fault = f"its plan for {wrong.placement.machine} is wrong: {wrong.reason}"
            self.set_aside(job, tasks, Funnel(0, 0, error=fault))
        elif not verdict.accepted:
            return None
        return sum(_TASKS_PER_PREEMPTOR if each.awaits else 1 for each in verdict.accepted)

    def carry_out(self, job: JobState, plan: Plan, accepted: list[Placement]) -> None:
        self._bookings.cancel(job)
        self._journal.carry_out(job, plan, accepted, next_run(job) if job.spec.gang else None)
        if not job.placeable:
            self._queue.remove(job.key)

    def set_aside(self, job: JobState, tasks: list[int], why: Funnel) -> None:
        with self._journal.answering(Question.PLACE, job, tasks):
            self._bookings.cancel(job)
            self._queue.set_aside(job)
            self._keep_waiting(job, why)

    def park(self, job: JobState, tried: list[int]) -> None:
        journal, cell = self._journal, self._journal.cell
        if job.spec.kind is Kind.SYSTEM or (job.spec.volumes and job.volumes):
            self._queue.park(job.key, None)
            job.hopeless = False  # each task has a reason of its own
            for task in job.waiting:
                with journal.answering(Question.PLACE, job, [task]):
                    self._keep_waiting(job, engine.explain(cell, job, task), [task])
            return
        funnel = engine.explain(cell, job, tried[0])
        with journal.answering(Question.PLACE, job, tried):
            for each in self._queue.park(job.key, funnel):
                each.hopeless = funnel.hopeless
                self._keep_waiting(each, funnel)

    def _keep_waiting(self, job: JobState, funnel: Funnel, tasks: list[int] | None = None) -> None:
        tasks = tasks or list(islice(job.waiting, job.placeable))
        self._journal.keep_waiting(job, tasks, funnel.cause, Grounds(funnel), job.spec.scheduler)
