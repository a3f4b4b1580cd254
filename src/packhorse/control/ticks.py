"""What the controller does at least once a second: all that depends on the passing of time."""

from functools import partial

from packhorse.control.rules import Rules
from packhorse.control.settling import wake_for_budgets
from packhorse.control.storage import volumes
from packhorse.control.transaction.transaction import Transaction
from packhorse.model import idempotency
from packhorse.model.event import Tick

_EXPIRE_EVERY_S = 10.0


def tick(rules: Rules, event: Tick) -> None:
    """Each part records changes and leaves wake-ups, and the next step acts on them all.

    So the order matters only in the first group. A new part can go at the end of any other.
    """
    txn = rules.txn
    txn.guard.in_turn(
        # The later parts judge by the time, by the state of machines and by failures, so those are found first.
        ("watching the clock", partial(_watch_the_clock, rules)),
        ("trying failed work again", partial(_try_again, rules)),
        ("watching machines", partial(rules.liveness.tick, crowded=event.crowded)),
        ("handling exits", rules.exits.take),
        # Deadlines of jobs and of machines.
        ("keeping schedules", rules.cron.tick),
        ("watching handovers", rules.handovers.tick),
        ("judging rollouts", rules.rollouts.tick),
        ("ending drains", rules.drains.tick),
        ("releasing held jobs", rules.waits.release),  # a quota's period may have begun
        ("reviewing bookings", rules.bookings.tick),
        ("reviewing avoided machines", rules.retries.tick),
        ("judging machines", rules.quarantines.tick),
        ("forgetting ended jobs", rules.job_collector.tick),
        ("expiring volumes", partial(volumes.expire, txn)),
        # Measured use.
        ("revising charges", rules.charges.tick),
        ("counting compliance", rules.compliance.tick),
        ("rebalancing", rules.mover.tick),
        # What callers hold for a limited time.
        ("watching outside schedulers", rules.proposals.tick),
        ("expiring offers", rules.offers.tick),
        ("expiring leases", rules.leases.tick),
        ("expiring idempotency records", partial(_expire_idempotency_records, txn)),
        # Preemption budgets.
        ("timing budgets", rules.window_clock.tick),
        ("looking at budgets", partial(wake_for_budgets, rules)),
    )
    txn.guard.stalled = False  # a part that failed here says nothing about the next step


def _watch_the_clock(rules: Rules) -> None:
    if rules.txn.clock.note_step():
        rules.cron.clock_stepped()


def _try_again(rules: Rules) -> None:
    """Repeat the work on which a rule raised an exception."""
    txn = rules.txn
    txn.wakeups.revisit_all(txn.guard.take_due_retries())
    txn.dispatch.try_again()
    rules.inbox.try_again()
    rules.orchestrator.tick()


def _expire_idempotency_records(txn: Transaction) -> None:
    before_s = txn.cell.now_s - idempotency.KEPT_S
    if txn.cell.idempotency.oldest_s < before_s - _EXPIRE_EVERY_S:
        txn.log.record(idempotency.IdempotencyExpired(before_s))
