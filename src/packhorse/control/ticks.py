"""What the controller does at least once a second: all that depends on the passing of time."""

from functools import partial

from packhorse.control.rules import Rules
from packhorse.control.settling import wake_for_budgets
from packhorse.control.storage import volumes
from packhorse.control.tenancy import sessions
from packhorse.control.transaction.context import RuleContext
from packhorse.model import idempotency
from packhorse.model.event import Tick

_EXPIRE_EVERY_S = 10.0


def tick(rules: Rules, event: Tick) -> None:
    """Each part records changes and leaves wake-ups, and the next step acts on them all.

    So the order matters only in the first group. A new part can go at the end of any other.
    """
    ctx = rules.ctx
    ctx.guard.in_turn(
        # The later parts judge by the time, by the state of machines and by failures, so those are found first.
        ("watching the clock", partial(_watch_the_clock, rules)),
        ("trying failed work again", partial(_try_again, rules)),
        ("revisiting jobs that are due", rules.orchestrator.tick),
        ("watching machines", partial(rules.liveness.tick, crowded=event.crowded, stalled=event.stalled)),
        ("handling exits", rules.exits.take),
        # Deadlines of jobs and of machines.
        ("keeping schedules", rules.cron.tick),
        ("watching handovers", rules.successors.tick),
        ("judging rollouts", rules.rollouts.tick),
        ("ending drains", rules.drains.tick),
        ("releasing held jobs", rules.waits.release),  # a quota's period may have begun
        ("reviewing bookings", rules.bookings.tick),
        ("reviewing avoided machines", rules.retries.tick),
        ("judging machines", rules.quarantines.tick),
        ("forgetting ended jobs", rules.job_collector.tick),
        ("expiring volumes", partial(volumes.expire, ctx)),
        # Measured use.
        ("revising charges", rules.estimates.tick),
        ("counting compliance", rules.compliance.tick),
        ("narrowing headroom", rules.headroom.tick),
        ("rebalancing", rules.mover.tick),
        ("planning moves", rules.rebalancer.tick),
        # What callers hold for a limited time.
        ("watching outside schedulers", rules.proposals.tick),
        ("expiring offers", rules.offers.tick),
        ("expiring leases", rules.leases.tick),
        ("expiring sessions", partial(sessions.expire, ctx)),
        ("expiring idempotency records", partial(_expire_idempotency_records, ctx)),
        # Preemption budgets.
        ("timing budgets", rules.window_clock.tick),
        ("looking at budgets", partial(wake_for_budgets, rules)),
    )
    ctx.guard.unstall()  # a part that failed here says nothing about the next step


def _watch_the_clock(rules: Rules) -> None:
    if rules.ctx.clock.note_step():
        rules.cron.clock_stepped()


def _try_again(rules: Rules) -> None:
    """Repeat the work on which a rule raised an exception."""
    ctx = rules.ctx
    ctx.wakeups.revisit_all(ctx.guard.take_due_retries())
    ctx.dispatch.try_again()
    rules.inbox.try_again()


def _expire_idempotency_records(ctx: RuleContext) -> None:
    before_s = ctx.cell.now_s - idempotency.KEPT_S
    if ctx.cell.idempotency.oldest_s < before_s - _EXPIRE_EVERY_S:
        ctx.log.record(idempotency.IdempotencyExpired(before_s))
