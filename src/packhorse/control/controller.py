"""Routes events to the rules that handle them, and turns their effects into steps to commit."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, assert_never

from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.cell.records import records_of
from packhorse.control.admission import job_requests, secrets
from packhorse.control.external import vms
from packhorse.control.external.leases import Leases
from packhorse.control.external.offers import Offers
from packhorse.control.external.proposals import Proposals
from packhorse.control.failures.exits import Exits
from packhorse.control.failures.history import FailureHistories
from packhorse.control.failures.quarantine import Quarantines
from packhorse.control.failures.retries import Retries
from packhorse.control.jobs import rebalancing
from packhorse.control.jobs.cron import Cron
from packhorse.control.jobs.job_gc import JobCollector
from packhorse.control.jobs.reconciler import Reconciler
from packhorse.control.jobs.rollouts import Rollouts, promote
from packhorse.control.jobs.waits import Waits
from packhorse.control.machines import enrolment, maintenance
from packhorse.control.machines.liveness import Liveness
from packhorse.control.machines.reports import ReportInbox, take_all_reports
from packhorse.control.placement import preemption_budget, swaps
from packhorse.control.placement.bookings import Bookings
from packhorse.control.placement.handover import Handovers
from packhorse.control.placement.placing import Placer
from packhorse.control.placement.preemption_budget import BudgetWakeup
from packhorse.control.storage import volumes
from packhorse.control.tenancy import namespaces, tokens, webhooks
from packhorse.control.tenancy.reserved_room import keep_reserved
from packhorse.control.transaction.audit import record_audit_entries
from packhorse.control.transaction.guard import Contained
from packhorse.control.transaction.journal import Journal
from packhorse.control.usage.charges import Charges
from packhorse.control.usage.compliance import ComplianceMeter
from packhorse.control.usage.lending import take_loans
from packhorse.control.usage.seeding import seed
from packhorse.model import event as events
from packhorse.model import external, idempotency
from packhorse.model.capture import Capture
from packhorse.model.change import Batch, Snapshot
from packhorse.model.event import Event, Now
from packhorse.model.job import JobKey
from packhorse.model.mix import ArrivalCounts
from packhorse.model.order import Desired
from packhorse.model.recording import Term
from packhorse.model.settings import Settings
from packhorse.scheduler import preemption
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.workload import Workload

_SWEEP_EVERY_S = 10.0


class Step(Struct, frozen=True):
    """The caller commits `batch`, and only then sends `messages`."""

    batch: Batch
    messages: dict[str, Desired]


class Controller:
    """`cell` runs ahead of the store by the changes that no step has committed yet."""

    def __init__(self, state: Snapshot | Cell, settings: Settings, policies: Mapping[str, Policy], now: Now) -> None:
        """A standby has a cell already, since it has followed the leader's commits."""
        self.cell = state if isinstance(state, Cell) else Cell(state, settings, now.wall_s)
        self.settings, self.policies = settings, policies
        self._journal = journal = Journal(self.cell, now)
        self._liveness = Liveness(journal, settings)
        self._waits, self._cron, self._handovers = Waits(journal), Cron(journal), Handovers(journal)
        self._rollouts, self._drains = Rollouts(journal), maintenance.Drains(journal)
        self._queue = JobQueue(self.cell)
        self._bookings, self._budget_wakeup = Bookings(journal, self._queue), BudgetWakeup(self.cell)
        self._engine = Engine(settings, policies)
        self._placer = Placer(journal, self._queue, self._bookings, self._engine)
        self._leases = Leases(journal, self._bookings, self._engine, policies)
        self._proposals = Proposals(journal, self._queue, self._bookings, self._placer)
        this = weakref.proxy(self)  # in a cycle, a fork's whole cell would stay until the next full collection
        self._offers = Offers(journal, self._queue, self._proposals, lambda: this._settle())
        self._workload, self._ended = Workload(self.cell), JobCollector(journal)
        self._charges, self._auditor, self._mover = (
            Charges(journal),
            ComplianceMeter(journal),
            rebalancing.Mover(journal),
        )
        self._inbox, histories = ReportInbox(journal), FailureHistories(self.cell)
        self._retries, self._quarantines = Retries(journal, histories, self._placer), Quarantines(journal, histories)
        self._exits = Exits(journal, histories, self._retries, self._quarantines)
        reviews = self._cron.review, self._waits.review, self._rollouts.review
        self._reconciler = Reconciler(journal, self._placer, self._mover, reviews)
        self._window_clock = preemption_budget.WindowClock(journal)
        self._stalled = False  # a part of the last step failed, and is not tried again until something else happens
        self._placed = self.cell.counters.assignment  # as of the last step

    def contain_failures(self, listener: Callable[[Contained], None]) -> None:
        """From now on an exception in a rule is passed to the listener, and all other work goes on.

        One in a request is still raised to its caller.
        """
        self._journal.guard.listener = listener

    def handle(self, event: Event, now: Now) -> Any:
        """Apply an event, or raise RefusedError and change nothing, bar the record of the refusal.

        An event that is also a question has its answer returned.
        """
        journal = self._journal
        journal.set_time(now)
        self._stalled = False
        match event:
            case events.StatusReported():
                with journal.guard.around("noting that a machine is up"):
                    self._liveness.heard(event.machine)
                self._inbox.take_reports(event.machine, event.reports)
            case events.UsageReported():
                with journal.guard.around("taking in measurements"):
                    self._take_measures(event)
            case events.Tick():
                self._tick(event)
            case events.Connected():
                enrolment.check_claim(self.cell, event.spec)
                self._liveness.connected(event.spec, event.agent)
                take_all_reports(journal, event.spec.name, event.reports)
            case events.Disconnected():
                with journal.guard.around("noting that a link has closed"):
                    self._liveness.disconnected(event.machine)
            case events.InventoryReported():
                self._inbox.take_inventory(event.inventory)
            case events.AttachVolume():
                volumes.attach(journal, event)
            case events.DeleteVolume():
                volumes.delete(journal, event)
            case events.Restart():
                job_requests.restart(journal, event)
            case events.ReleaseVolumes():
                volumes.release(journal, event)
            case events.Enrol():
                enrolment.enrol(journal, event)
            case events.Submit():
                job_requests.submit(journal, event, self.policies)
            case events.Scale():
                job_requests.scale(journal, event)
            case events.Stop():
                job_requests.stop(journal, event)
            case events.Promote():
                promote(journal, event.job)
            case events.Remove():
                job_requests.remove(journal, event)
            case events.Seed():
                seed(journal, self._charges, event)
            case events.Rebalance():
                self._mover.begin(event.moves)
            case events.Drain():
                self._drains.drain(event)
            case events.Cordon():
                maintenance.cordon(journal, event)
            case events.Abandon():
                self._liveness.abandon(event.machines)
            case events.RemoveMachine():
                maintenance.remove(journal, event.machine)
                self._liveness.forget(event.machine)
            case events.Retaint():
                maintenance.retaint(journal, event)
            case events.IssueToken():
                tokens.issue(journal, event)
            case events.RotateKeyring():
                tokens.rekey(journal, event)
            case events.RequestCompleted():
                journal.record(structs.replace(event.receipt, at_s=self.cell.now_s))
            case events.RevokeToken():
                tokens.revoke(journal, event.subject)
            case events.PutNamespace():
                namespaces.put(journal, event.spec)
                keep_reserved(journal)
            case events.RemoveNamespace():
                namespaces.remove(journal, event.name)
            case events.PutSecret():
                secrets.put(journal, event.secret)
            case events.RemoveSecret():
                secrets.remove(journal, event.namespace, event.name)
            case events.PushErrorRate():
                namespaces.push_error_rate(journal, event)
            case events.PutWebhook():
                webhooks.put(journal, event)
            case events.RemoveWebhook():
                webhooks.remove(journal, event.name)
            case events.WebhookDelivered():
                webhooks.note_delivery(journal, event)
            case events.TookOver():
                self._begin_term(event)
            case _:
                return self._answer(event)
        return None

    def _answer(self, event: external.OutsideEvent) -> object:
        """These are about what waits for a place, so that is worked out first."""
        self._settle()
        match event:
            case external.Attend():
                return self._proposals.attend(event)
            case external.Propose():
                return self._proposals.take(event)
            case external.Register():
                self._offers.register(event)
            case external.Deregister():
                self._offers.deregister(event.scheduler)
            case external.AskForOffers():
                return self._offers.attend(event.scheduler)
            case external.Accept():
                return self._offers.accept(event, self.policies)
            case external.Decline():
                self._offers.decline(event)
            case external.TakeLease():
                return self._leases.take(event)
            case external.RenewLease():
                return self._leases.renew(event)
            case external.ReleaseLease():
                self._leases.release(event)
            case external.RegisterHosts():
                vms.register(self._journal, event)
            case external.ReportVm():
                vms.report(self._journal, event)
            case external.MigrateVm():
                vms.migrate(self._journal, event, self._engine, self._mover)
            case external.ReleaseVm():
                vms.release(self._journal, event)
            case _:
                assert_never(event)
        return None

    def handle_for(self, caller: str, event: Event, now: Now) -> Any:
        """Likewise, and put on record who asked."""
        earlier = len(self._journal.changes)
        answer = self.handle(event, now)
        record_audit_entries(self._journal, caller, event, self._journal.changes[earlier:])
        return answer

    @property
    def uncommitted(self) -> bool:
        return bool(self._journal.changes)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return self.uncommitted or self.has_work

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to decide or to send, besides changes to commit."""
        journal = self._journal
        news = journal.unsettled or journal.freed_rows or journal.progressed or journal.exits or journal.out_of_memory
        due = news or self._queue.awake or self._mover.due or self._offers.due
        return bool(journal.dispatch or (due and not self._stalled))

    def step(self, now: Now) -> Step:
        """Work out what the events so far call for, with one slice of scheduling."""
        journal, counters = self._journal, self.cell.counters
        journal.set_time(now)
        self._stalled = False
        self._in_turn(
            ("raising charges", self._charges.take_kills),
            ("reconciling", self._settle),
            ("learning the workload", self._learn_mix),
            ("scheduling", self._place_slice),
            ("reconciling", self._settle),
            ("rebalancing", self._advance_moves),
            ("looking at budgets", self._look_for_budget_wakeup),
            ("making offers", self._make_offers),
        )
        self._placed = counters.assignment
        changes, journal.changes = journal.changes, []
        counters.revision, counters.time_s = counters.revision + bool(changes), self.cell.now_s
        return Step(Batch(structs.replace(counters), changes), journal.dispatch.take())

    def capture(self) -> Capture:
        """For a fork. It shares nothing that changes."""
        cell = self.cell
        return Capture(
            records=records_of(cell),
            settings=self.settings,
            wall_s=cell.wall_time(cell.now_s),
            tally=self._workload.tally(),
            last_assignments=cell.turns().last_assignments,
        )

    def resume(self, tally: ArrivalCounts) -> None:
        """Go on learning the mix where another controller was."""
        self._workload.resume(tally)

    def _begin_term(self, news: events.TookOver) -> None:
        epoch, wall_s = self.cell.counters.epoch, self._journal.now.wall_s
        policies = dict(each.split("@") for each in (preemption.POLICY, rebalancing.POLICY, swaps.POLICY))
        versions = {name: str(version) for name, version in news.policies.items()} | policies
        self._journal.record(
            Term(epoch=epoch, at=wall_s, release=news.release, settings=self.settings, policies=versions)
        )
        self._journal.record(self.cell.turns())
        preemption_budget.resume(self._journal)
        self._liveness.expect_calls()

    def _take_measures(self, event: events.UsageReported) -> None:
        if event.loans:
            take_loans(self._journal, event.loans)
        self._charges.take(event.machine, event.uses)
        if regular := [each for each in event.uses if not each.final]:
            self.cell.observed.recent_use.put(event.machine, regular)
            self._auditor.take(event.machine, regular)

    def _in_turn(self, *parts: tuple[str, Callable[[], object]]) -> None:
        """One part's failure does not keep the next from its turn."""
        for doing, part in parts:
            finished = False
            with self._journal.guard.around(doing):
                part()
                finished = True
            self._stalled |= not finished

    def _tick(self, tick: events.Tick) -> None:
        self._in_turn(
            ("watching the clock", self._watch_the_clock),
            ("trying failed work again", self._try_again),
            ("watching machines", partial(self._liveness.tick, crowded=tick.crowded)),
            ("weighing failures", self._exits.take),  # before rollouts are judged by them
            ("keeping schedules", self._cron.tick),
            ("watching handovers", self._handovers.tick),
            ("judging rollouts", self._rollouts.tick),
            ("ending drains", self._drains.tick),
            ("letting jobs on", self._waits.release),  # a quota's period may have begun
            ("reviewing bookings", self._bookings.tick),
            ("reviewing avoided machines", self._retries.tick),
            ("judging machines", self._quarantines.tick),
            ("forgetting ended jobs", self._ended.tick),
            ("expiring volumes", partial(volumes.expire, self._journal)),
            ("revising charges", self._charges.tick),
            ("counting compliance", self._auditor.tick),
            ("rebalancing", self._mover.tick),
            ("watching outside schedulers", self._proposals.tick),
            ("expiring offers", self._offers.tick),
            ("expiring leases", self._leases.tick),
            ("expiring receipts", self._expire_idempotency),
            ("timing budgets", self._window_clock.tick),
            ("looking at budgets", self._look_for_budget_wakeup),
        )
        self._stalled = False

    def _watch_the_clock(self) -> None:
        if self._journal.note_clock_step():
            self._cron.clock_stepped()

    def _try_again(self) -> None:
        journal = self._journal
        journal.unsettled |= dict.fromkeys(journal.guard.take_rested())
        journal.dispatch.try_again()
        self._inbox.try_again()
        self._reconciler.tick()

    def _expire_idempotency(self) -> None:
        if self.cell.idempotency.oldest_s < (before_s := self.cell.now_s - idempotency.KEPT_S) - _SWEEP_EVERY_S:
            self._journal.record(idempotency.IdempotencyExpired(before_s))

    def _learn_mix(self) -> None:
        arrivals, self._journal.arrivals = self._journal.arrivals, []
        if mix := self._workload.revise(arrivals):
            self._journal.record(mix)

    def _place_slice(self) -> None:
        self._placer.place_slice()
        if self.cell.counters.assignment > self._placed:
            self._reconciler.note_placements()
            self._offers.rescind()

    def _advance_moves(self) -> None:
        if self._mover.due and not self._queue.awake:  # waiting work has the first claim on room
            self._mover.advance()
            self._settle()

    def _make_offers(self) -> None:
        if self._offers.due:
            self._offers.make()

    def _look_for_budget_wakeup(self) -> None:
        if self._queue.any_parked and self._budget_wakeup.has_come(self._queue.parked()):
            self._queue.wake_for_allowance()

    def _settle(self) -> None:
        journal, queue, guard = self._journal, self._queue, self._journal.guard
        self._exits.take()
        if journal.machines_changed or journal.freed_rows:
            self._in_turn(("finding reserved room", partial(keep_reserved, journal)))
            self._offers.look_again()
            self._reconciler.note_freed_room()
        if journal.machines_changed:
            queue.wake_all()
            journal.unsettled |= {key: None for each in self.cell.tenants.values() for key in each.system_jobs}
        self._in_turn(letting_on := ("letting jobs on", self._waits.release))
        while journal.unsettled or (journal.progressed and not self._stalled):
            keys, journal.unsettled = journal.unsettled, {}
            for key in keys:
                if not guard.is_resting(key):
                    with guard.around("reconciling it", key):
                        self._reconcile(key)
            self._in_turn(letting_on)
        self._in_turn(("explaining waits", self._waits.put_on_record))
        for key in journal.unthrottled:
            if (job := self.cell.jobs.get(key)) and job.placeable and key not in queue:
                queue.add(job)
        if journal.freed_rows:
            self._handovers.release()
            queue.wake_for(list(journal.freed_rows))
        if journal.neighbours_changed:
            queue.wake_for_neighbours()
        if journal.ranks_changed:
            queue.wake_for_allowance()
        self._bookings.settle(room_changed=bool(journal.freed_rows), machines_changed=journal.machines_changed)
        journal.settled()

    def _reconcile(self, key: JobKey) -> None:
        self._queue.remove(key)
        self._ended.review(key)
        if (job := self._reconciler.reconcile(key)) is None:
            return
        if job.placeable:
            self._queue.add(job)
        else:
            self._bookings.cancel(job)
            self._waits.note_held(job)
