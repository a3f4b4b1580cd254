"""Acts on the wake-ups that events have left, until the queue holds exactly the jobs that could now be placed."""

from functools import partial

from packhorse.control.rules import Rules
from packhorse.control.tenancy.reserved_room import keep_reserved
from packhorse.model.job import JobKey


def settle(rules: Rules) -> None:
    """Reconcile the jobs that were touched, and wake the parked jobs that may now fit.

    Afterwards the `scheduling` of each job that is no longer due says truly which of its tasks wait. The step then
    chooses places for them.
    """
    rules.exits.take()  # a failed task may be retried elsewhere, and its job's reconciler must see that
    _follow_machines(rules)
    _reconcile_jobs(rules)
    _wake_the_queue(rules)
    rules.ctx.wakeups.clear_openings()


def _follow_machines(rules: Rules) -> None:
    """React to changed machines and freed room. Reserved room has the first claim on whatever has come free."""
    ctx, openings = rules.ctx, rules.ctx.wakeups.openings
    if openings.machines_changed or openings.freed_rows:
        ctx.guard.in_turn(("finding reserved room", partial(keep_reserved, ctx)))
        rules.offers.mark_due()
        rules.orchestrator.note_freed_room()
    if openings.machines_changed:
        rules.queue.wake_all()
        ctx.wakeups.revisit_all(ctx.cell.system_jobs)


def _reconcile_jobs(rules: Rules) -> None:
    """Give the due jobs their turns, until the slice is over.

    Reconciling one job can meet the dependency of another, or free its quota, and so make that one due.
    """
    wakeups, guard, work = rules.ctx.wakeups, rules.ctx.guard, rules.ctx.reconciling
    releasing = "releasing held jobs", rules.waits.release
    guard.in_turn(releasing)
    with work:
        while (wakeups.due or (wakeups.any_progressed and not guard.stalled)) and not work.is_over:
            while wakeups.due and not work.is_over:
                if not guard.is_backing_off(key := wakeups.due.take()):
                    with guard.around("reconciling it", key):
                        _reconcile(rules, key)
            guard.in_turn(releasing)
    guard.in_turn(("explaining waits", rules.waits.record_causes))


def _reconcile(rules: Rules, key: JobKey) -> None:
    rules.queue.remove(key)
    rules.job_collector.track(key)
    if (job := rules.orchestrator.reconcile(key)) is None:
        return
    if job.placeable:
        rules.queue.add(job)
    else:
        rules.bookings.cancel(job)
        rules.waits.note_held(job)


def _wake_the_queue(rules: Rules) -> None:
    """Give another try to each parked job that one of the openings could help."""
    queue, openings = rules.queue, rules.ctx.wakeups.openings
    for key in openings.unthrottled:
        if (job := rules.ctx.cell.jobs.get(key)) and job.placeable and key not in queue:
            queue.add(job)
    if openings.freed_rows:
        rules.successors.release()
        queue.wake_for(list(openings.freed_rows))
    if openings.neighbours_came:
        queue.wake_for_arrivals()
    if openings.neighbours_left:
        queue.wake_for_departures()
    if openings.ranks_changed:
        queue.wake_for_allowance()
    rules.bookings.settle(room_changed=bool(openings.freed_rows), machines_changed=openings.machines_changed)


def wake_for_budgets(rules: Rules) -> None:
    """Wake the parked jobs if a preemption budget has eased. Time alone can ease one, and no event says so."""
    if rules.queue.any_parked and rules.budget_wakeup.has_eased(rules.queue.parked()):
        rules.queue.wake_for_allowance()
