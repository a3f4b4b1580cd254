"""Builds the rules that keep some state between events, and gives each the others that it needs."""

from collections.abc import Mapping

from packhorse.cell.cell import Cell
from packhorse.control.external.leases import Leases
from packhorse.control.external.offers import Offers
from packhorse.control.external.proposals import Proposals
from packhorse.control.failures.exits import Exits
from packhorse.control.failures.history import FailureHistories
from packhorse.control.failures.quarantine import Quarantines
from packhorse.control.failures.retries import Retries
from packhorse.control.jobs.cron import Cron
from packhorse.control.jobs.job_gc import JobCollector
from packhorse.control.jobs.orchestrator import Orchestrator
from packhorse.control.jobs.rollouts import Rollouts
from packhorse.control.jobs.waits import Waits
from packhorse.control.machines.liveness import Liveness
from packhorse.control.machines.maintenance import Drains
from packhorse.control.machines.reports import ReportInbox
from packhorse.control.placement.bookings import Bookings
from packhorse.control.placement.placing import Placer
from packhorse.control.placement.preemption_budget import BudgetWakeup, WindowClock
from packhorse.control.placement.successors import Successors
from packhorse.control.rebalancing.automatic import AutomaticRebalancer
from packhorse.control.rebalancing.mover import Mover
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.compliance import ComplianceMeter
from packhorse.control.usage.estimates import Estimates
from packhorse.control.usage.headroom import Headroom
from packhorse.model.event import Now
from packhorse.model.settings import Settings
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.workload import Workload


class Rules:
    """One leader's rules. A rule that keeps no state is a plain function of the transaction, and is not listed here.

    None of this state is replicated, so a new leader rebuilds it from the cell. No rule may refer back to this object:
    a cycle would keep each what-if's copy of the cell in memory until the next full garbage collection.
    """

    def __init__(self, cell: Cell, settings: Settings, policies: Mapping[str, Policy], now: Now) -> None:
        self.settings, self.policies = settings, policies
        self.ctx = ctx = RuleContext(cell, now)

        self.liveness = Liveness(ctx, settings)
        self.drains = Drains(ctx)
        self.inbox = ReportInbox(ctx)

        self.queue = JobQueue(cell)
        self.engine = Engine(settings, policies)
        self.workload = Workload(cell)
        self.bookings = Bookings(ctx, self.queue)
        self.placer = Placer(ctx, self.queue, self.bookings, self.engine)
        self.successors = Successors(ctx)
        self.budget_wakeup = BudgetWakeup(cell)
        self.window_clock = WindowClock(ctx)

        self.cron = Cron(ctx)
        self.waits = Waits(ctx)
        self.rollouts = Rollouts(ctx)
        self.mover = Mover(ctx)
        self.rebalancer = AutomaticRebalancer(ctx, self.queue, self.mover)
        self.placer.move_instead = self.rebalancer.move_instead
        self.job_collector = JobCollector(ctx)
        hooks = self.cron.before_reconcile, self.waits.before_reconcile, self.rollouts.before_reconcile
        self.orchestrator = Orchestrator(ctx, self.placer, self.mover, hooks)

        histories = FailureHistories(cell)
        self.retries = Retries(ctx, histories, self.placer)
        self.quarantines = Quarantines(ctx, histories)
        self.exits = Exits(ctx, histories, self.retries, self.quarantines)

        self.estimates = Estimates(ctx)
        self.headroom = Headroom(ctx, self.queue)
        self.compliance = ComplianceMeter(ctx, self.headroom)

        self.leases = Leases(ctx, self.bookings, self.engine, policies)
        self.proposals = Proposals(ctx, self.queue, self.bookings, self.placer)
        self.offers = Offers(ctx, self.queue, self.proposals)
