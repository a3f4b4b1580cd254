"""Shares state, as in Omega: hands waiting jobs to the replicas of outside schedulers, and takes their plans.

A plan is verified against the cell as it is now, so a plan that was made from an old copy passes if it still fits.
"""

from itertools import islice
from zlib import crc32

from msgspec import structs

from packhorse.cell.external import ABSENT_AFTER_S
from packhorse.cell.job_state import JobState
from packhorse.control.external.completion import completed
from packhorse.control.placement.bookings import Bookings
from packhorse.control.placement.placing import Placer
from packhorse.control.placement.verify import is_up_to_date, verify
from packhorse.control.transaction.context import RuleContext
from packhorse.model.decision import Funnel
from packhorse.model.event import BusyError, RefusedError
from packhorse.model.external import AskForWork, Propose, WaitingTasks
from packhorse.model.plan import MOST_PLACEMENTS, Conflict, PlanVerdict
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.sampling import filter_rows

MOST_SCHEDULERS = 256
MOST_REPLICAS = 64
_JOBS_HANDED = 32
_JOBS_CONSIDERED = 4096
_ASK_AGAIN_S = 10.0


class Proposals:
    """Tracks which outside schedulers are present, and carries out the plans that they propose."""

    def __init__(self, ctx: RuleContext, queue: JobQueue, bookings: Bookings, placer: Placer) -> None:
        self._cell = ctx.cell
        self._queue = queue
        self._bookings = bookings
        self._placer = placer
        self._asked_s = self._cell.now_s

    def attend(self, call: AskForWork) -> list[WaitingTasks]:
        """Note that a replica is present, and return the waiting tasks that it should place.

        Jobs are divided among the present replicas by a hash, so a job passes to another when its replica falls silent.
        """
        cell, heard = self._cell, self._cell.external.heard
        if call.scheduler not in heard and len(heard) >= MOST_SCHEDULERS:
            raise BusyError(f"the cell has {MOST_SCHEDULERS} outside schedulers already; stop one", 10)
        if call.replica not in (known := heard.setdefault(call.scheduler, {})) and len(known) >= MOST_REPLICAS:
            raise BusyError(f"{call.scheduler} has {MOST_REPLICAS} replicas already; stop one", 10)
        known[call.replica] = cell.now_s
        replicas = cell.external.replicas(call.scheduler, cell.now_s)
        jobs = islice(self._queue.handed_out(call.scheduler), _JOBS_CONSIDERED)
        own = (job for job in jobs if replicas[crc32(str(job.key).encode()) % len(replicas)] == call.replica)
        return [
            WaitingTasks(job.key, job.as_seen_by(tasks[0]).job.version, tasks, len(job.scheduling.waiting))
            for job in islice(own, _JOBS_HANDED)
            for tasks in _next_tasks(job)
        ]

    def take(self, proposal: Propose) -> PlanVerdict:
        """Verify a plan and carry out what is accepted.

        An empty plan says that the job found no room or is declined.
        """
        cell, plan = self._cell, proposal.plan
        job = cell.jobs.get(plan.job)
        if job is None or not is_up_to_date(job, plan):
            return verify(cell, plan)
        if job.spec.scheduler != plan.scheduler:
            raise RefusedError(f"{job.key} is placed by the scheduler {job.spec.scheduler}, not by {plan.scheduler}")
        if not plan.placements:
            self._leave_waiting(job, proposal)
            return PlanVerdict([], [])
        self._bookings.book_ahead_of(job)
        plan = structs.replace(
            plan, placements=completed(cell, job.as_seen_by(plan.placements[0].task), plan.placements)
        )
        verdict = verify(cell, plan)
        if proposal.all_or_nothing and verdict.conflicts:
            first = verdict.conflicts[0]
            reason = f"the plan is all or nothing, and on {first.placement.machine}, {first.reason}"
            return PlanVerdict([], verdict.conflicts + [Conflict(each, reason) for each in verdict.accepted])
        if verdict.accepted:
            self._placer.carry_out(job, plan, verdict.accepted)
        return verdict

    def tick(self) -> None:
        """Forget silent replicas, cancel the bookings of jobs that have no scheduler, and retry parked jobs."""
        cell, heard = self._cell, self._cell.external.heard
        for scheduler, replicas in list(heard.items()):
            heard[scheduler] = {name: at_s for name, at_s in replicas.items() if cell.now_s - at_s < ABSENT_AFTER_S}
            if not heard[scheduler]:
                del heard[scheduler]
        for job in list(cell.booked.values()):
            if not cell.external.has_a_scheduler(job.spec, cell.now_s):
                self._bookings.cancel(job)
        if heard and cell.now_s - self._asked_s >= _ASK_AGAIN_S:
            self._asked_s = cell.now_s
            self._queue.wake_external()

    def _leave_waiting(self, job: JobState, proposal: Propose) -> None:
        if job.key not in self._queue or not job.placeable:
            return
        job.scheduling.declined, tasks = proposal.declined, _next_tasks(job)[0]
        if proposal.declined:
            self._placer.set_aside(job, tasks, Funnel(0, 0, declined=proposal.declined))
            return
        # Room may have come free since the scheduler's copy was made. Nothing would wake the job then, so it is not
        # parked.
        outdated = proposal.revision is not None and proposal.revision < self._cell.counters.revision
        asked = job if proposal.plan.version == job.job.version else job.fallback()
        has_room = outdated and filter_rows(self._cell, asked).room.sum() >= (job.spec.replicas if job.spec.gang else 1)
        if not has_room or job.spec.volumes:
            self._placer.park(job, tasks)


def _next_tasks(job: JobState) -> list[list[int]]:
    """Return the waiting tasks to hand out, in one list for each version that they should get."""
    return [list(islice(tasks, min(job.placeable, MOST_PLACEMENTS))) for tasks in job.waiting_by_version()]
