"""Books room for blocked jobs, so that a stream of small jobs cannot starve a large one.

Nothing is booked until a later job is about to overtake a blocked job. A booking is stored in its job's record.
"""

from itertools import islice

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.transaction.context import RuleContext
from packhorse.model.job import Booking, JobKey, Purchase
from packhorse.scheduler.booking import soonest_room
from packhorse.scheduler.fair_share import level, queue_order
from packhorse.scheduler.queue import JobQueue

_MOST_BOOKED = 8  # at or above any one priority
_MOST_CONSIDERED = 256
_MOST_TRIED_AT_ONCE = 8
_RETRY_S = 10.0
_FRESH_S = 1.0


class Bookings:
    """Makes, refreshes and cancels bookings. `scheduler/booking.py` chooses the room."""

    def __init__(self, ctx: RuleContext, queue: JobQueue) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._queue = queue
        self._unbookable: set[JobKey] = set()  # jobs for which no room could be found lately
        self._known: dict[JobKey, Booking | None] = {}  # the bookings as of the last `settle`
        self._refreshed_s = self._retried_s = self._cell.now_s
        self._stale = False

    def book_ahead_of(self, job: JobState) -> bool:
        """Book room for the blocked jobs that are ahead of this job, which has just found room.

        Return whether any booking has changed. If so, the job must be planned again.
        """
        if job.spec.purchase is Purchase.RESERVED or not (self._cell.booked or self._queue.any_parked):
            return False
        recorded, order = len(self._ctx.log), queue_order(self._cell, job)
        self._refresh(_FRESH_S)
        tries = 0
        for blocked in list(islice(self._queue.blocked(), _MOST_CONSIDERED)):
            if level(blocked) > level(job) or tries == _MOST_TRIED_AT_ONCE:
                break
            if self._may_book(blocked) and queue_order(self._cell, blocked) < order:
                tries += 1
                self._book(blocked)
        for holder in list(self._cell.booked.values()):
            booking, namespace = holder.job.booking, job.key.namespace
            rival = level(holder) == level(job) and namespace != holder.key.namespace
            # The rival's share falls as the booked room drains. If that put the rival ahead again, the room would never
            # come free.
            if booking and rival and namespace not in booking.behind and queue_order(self._cell, holder) < order:
                self._put(holder, structs.replace(booking, behind=(*booking.behind, namespace)))
        return len(self._ctx.log) > recorded

    def cancel(self, job: JobState) -> None:
        self._put(job, None)

    def settle(self, *, room_changed: bool, machines_changed: bool) -> None:
        """Note what has changed in the cell, and wake the jobs that a changed booking may have kept waiting."""
        self._stale |= room_changed or machines_changed
        if machines_changed:
            self._unbookable.clear()
            self._refresh(0)
        if (bookings := {key: job.job.booking for key, job in self._cell.booked.items()}) != self._known:
            ended = (each for key, each in self._known.items() if each and each != bookings.get(key))
            rows = {self._cell.machines[spot.machine].number for each in ended for spot in each.spots}
            self._queue.wake_for(sorted(rows))  # a job may have lacked free room, and been kept from preempting there
            self._known = bookings
            self._unbookable.clear()
            self._queue.wake_for_bookings()

    def tick(self) -> None:
        if self._cell.now_s - self._retried_s >= _RETRY_S:
            self._retried_s = self._cell.now_s
            self._unbookable.clear()
            self._refresh(_FRESH_S)

    def _may_book(self, job: JobState) -> bool:
        if job.job.booking or job.key in self._unbookable or job.spec.purchase is Purchase.RESERVED:
            return False
        if not self._cell.external.has_a_scheduler(job.spec, self._cell.now_s):
            return False
        return sum(level(each) <= level(job) for each in self._cell.booked.values()) < _MOST_BOOKED

    def _refresh(self, older_than_s: float) -> None:
        """Choose the room of every booking again, since tasks end early and higher priorities take booked room."""
        if self._stale and self._cell.now_s - self._refreshed_s >= older_than_s:
            self._stale, self._refreshed_s = False, self._cell.now_s
            for job in sorted(self._cell.booked.values(), key=lambda each: (level(each), each.job.arrival)):
                self._book(job)

    def _book(self, job: JobState) -> None:
        if (found := soonest_room(self._cell, job) if job.placeable else None) is None:
            self._unbookable.add(job.key)
            self._put(job, None)
        elif earlier := job.job.booking:
            self._put(job, Booking(*found, earlier.since, earlier.behind))
        else:
            self._put(job, Booking(*found, self._cell.counters.assignment, ()))

    def _put(self, job: JobState, booking: Booking | None) -> None:
        if booking != job.job.booking:
            self._ctx.log.record(structs.replace(job.job, booking=booking))
