"""Leases the slots of functions, as in AWS Lambda's placement service.

A caller is given a machine at once, or is refused. A function is a job, and each of its slots is an assignment. So
quota, preemption and the record of decisions need no special case for them.
"""

from collections.abc import Collection
from heapq import heappop, heappush
from typing import NoReturn

from msgspec import structs

from packhorse.cell.fit import UNBOUNDED
from packhorse.cell.job_state import JobState
from packhorse.control.admission import job_requests, quota
from packhorse.control.admission.grants import check_permitted, with_defaults
from packhorse.control.decision_text import why_refused
from packhorse.control.placement.bookings import Bookings
from packhorse.control.placement.verify import verify
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.decision import Grounds, Outcome
from packhorse.model.event import NotFoundError, RefusedError, Submit
from packhorse.model.external import ReleaseLease, RenewLease, TakeLease
from packhorse.model.hosting import Lease
from packhorse.model.job import MAX_REPLICAS, Job, JobKey, JobSpec
from packhorse.model.plan import Plan
from packhorse.model.recording import CallPurpose
from packhorse.scheduler.engine import Engine, explain
from packhorse.scheduler.sampling import filter_rows

_TASK_NUMBERS = 10 * MAX_REPLICAS
_EXPIRED_A_TICK = 2000
_EXPIRED_A_REQUEST = 2  # requests share the work of expiry, so that under load no tick has a second's worth


class Leases:
    """Grants, renews, releases and expires leases. A slot never waits in the queue, and never preempts."""

    def __init__(self, ctx: RuleContext, bookings: Bookings, engine: Engine, policies: Collection[str]) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._bookings = bookings
        self._engine = engine
        self._policies = policies
        slots = (each for job in self._cell.jobs.values() if job.spec.slots for each in job.live())
        # A heap, with one entry for each lease. A lease only ever gets longer, so no entry comes up too late.
        self._ends = sorted((each.lease.until_s, each.id, each.job) for each in slots if each.lease)

    def take(self, request: TakeLease) -> Assignment:
        """Place one slot and return it, or raise RefusedError."""
        self._expire(_EXPIRED_A_REQUEST)
        cell, function = self._cell, self._function(request.function)
        if function.live_count >= MAX_REPLICAS:
            raise RefusedError(f"{function.key} has {MAX_REPLICAS:,} slots, which is the most; release some")
        task = (cell.counters.assignment + 1) % _TASK_NUMBERS
        while task in function.by_task:
            task = (task + 1) % _TASK_NUMBERS
        function.scheduling.waiting[task] = cell.now_s
        try:
            plan = self._plan(function, task)
            if plan.placements and self._bookings.book_ahead_of(function):
                plan = self._plan(function, task)
            if not verify(cell, plan).accepted:
                self._refuse_for_room(function)
            lease = Lease(self._until_s(cell.now_s, request.term_s), request.term_s, request.idle)
            with self._ctx.decisions.scheduler_call(CallPurpose.PLACE, function, [task]):
                slot = self._ctx.assignments.lease(function, plan, lease)
        finally:
            function.scheduling.waiting.clear()
        heappush(self._ends, (lease.until_s, slot.id, slot.job))
        return slot

    def renew(self, request: RenewLease) -> Assignment:
        """Extend a lease and return its slot. The lease of a slot that has been told to stop is not extended."""
        if (found := self._find(request.function, request.id)) is None:
            raise NotFoundError(
                f"{request.function} has no lease {request.id}: it expired, or was released or recalled"
            )
        slot, lease = found
        until_s = lease.until_s if slot.stop else max(lease.until_s, self._until_s(slot.placed_at, lease.term_s))
        idle = lease.idle if request.idle is None else request.idle
        self._ctx.log.record(slot := structs.replace(slot, lease=Lease(until_s, lease.term_s, idle)))
        if idle != lease.idle:  # an idle slot frees room, and a busy one frees more by being preempted
            self._ctx.wakeups.note_freed_room(self._cell.row(slot))
        return slot

    def release(self, request: ReleaseLease) -> None:
        """End a lease. It is no error if the lease has already ended."""
        if found := self._find(request.function, request.id):
            self._end(found[0], StopCause.RELEASED)

    def tick(self) -> None:
        self._expire(_EXPIRED_A_TICK)

    def _plan(self, function: JobState, task: int) -> Plan:
        try:
            return self._engine.plan(self._cell, function, [task])
        except Exception as error:  # a policy may be anybody's code
            why = f"{type(error).__name__}: {error}"[:500]
            raise RefusedError(f"the scheduler failed on {function.key}: {why}; try another policy") from error

    def _expire(self, most: int) -> None:
        for _ in range(most):
            if not self._ends or self._ends[0][0] > self._cell.now_s:
                return
            _, number, function = heappop(self._ends)
            if found := self._find(function, number):
                heappush(self._ends, (found[1].until_s, number, function))

    def _function(self, written: JobSpec) -> JobState:
        """Return the function's job, after checking that it may have another slot.

        A changed spec makes a new version, but only if a slot of that version would fit.
        """
        cell, known = self._cell, self._cell.jobs.get(written.key)
        namespace = cell.tenant(written.namespace).spec
        check_permitted(namespace, spec := with_defaults(namespace, written))
        if known and not known.job.stopped and known.spec == spec:
            self._check_quota(known)
            return known
        if known:
            job_requests.check_hosting(known, spec)
        version, since = (
            (known.job.version + 1, known.job.created_revision) if known else (1, cell.counters.revision + 1)
        )
        candidate = JobState(Job(spec=spec, version=version, created_revision=since, submitted_at=0, arrival=UNBOUNDED))
        self._check_quota(candidate)
        if not filter_rows(cell, candidate).room.any():
            self._refuse_for_room(candidate)
        job_requests.submit(self._ctx, Submit([written]), self._policies)
        return cell.jobs[written.key]

    def _check_quota(self, function: JobState) -> None:
        if short := quota.slot_shortfall(self._cell, function.spec, self._ctx.clock.now.wall_s):
            self._refuse(function, Outcome.REJECTED_QUOTA, "quota", short)

    def _refuse_for_room(self, function: JobState) -> NoReturn:
        funnel = structs.replace(explain(self._cell, function, None), obstacle=None)  # it never preempts
        self._refuse(function, Outcome.REJECTED_INFEASIBLE, funnel.cause, Grounds(funnel))

    def _refuse(self, function: JobState, outcome: Outcome, cause: str, grounds: Grounds) -> NoReturn:
        self._ctx.decisions.rejected(function.job, outcome, cause, grounds)
        raise RefusedError(lambda viewer: f"{function.key} gets no slot, as {why_refused(grounds, viewer)}")

    def _until_s(self, placed_at: float, term_s: float) -> float:
        return min(self._cell.now_s + term_s, placed_at + self._cell.settings.slot_life_s)

    def _find(self, function: JobKey, number: int) -> tuple[Assignment, Lease] | None:
        """Return a valid lease and its slot. A lease whose time is up ends here, so that none is ever renewed late."""
        job = self._cell.jobs.get(function)
        if not (job and (slot := job.assignments.get(number)) and slot.lease):
            return None
        if slot.lease.until_s > self._cell.now_s:
            return slot, slot.lease
        is_old = slot.lease.until_s >= slot.placed_at + self._cell.settings.slot_life_s
        self._end(slot, StopCause.RECYCLED if is_old else StopCause.LEASE_EXPIRED)
        return None

    def _end(self, slot: Assignment, cause: StopCause) -> None:
        self._ctx.assignments.vacate(slot, slot.stop or cause)
