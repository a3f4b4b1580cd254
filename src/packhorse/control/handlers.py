"""The table that says, for each kind of event, which rule applies it and how the audit log describes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import structs

from packhorse.control import audit, ticks
from packhorse.control.admission import job_requests, secrets
from packhorse.control.audit import AuditAction
from packhorse.control.external import vms
from packhorse.control.jobs import rollouts
from packhorse.control.machines import binding, enrolment, maintenance, reports
from packhorse.control.placement import preemption_budget, swaps
from packhorse.control.rebalancing import mover
from packhorse.control.rules import Rules
from packhorse.control.settling import settle
from packhorse.control.storage import volumes
from packhorse.control.tenancy import namespaces, network, reserved_room, sessions, tokens, webhooks
from packhorse.control.usage import lending, seeding
from packhorse.model import event as events
from packhorse.model import external
from packhorse.model.change import Change
from packhorse.model.event import Event
from packhorse.model.recording import Term
from packhorse.scheduler import preemption

_E = TypeVar("_E", bound=Event[object])


@dataclass(frozen=True, slots=True)
class Handler(Generic[_E]):
    """One row of the table."""

    kind: type[_E]
    apply: Callable[[Rules, _E], Any]  # it returns the event's answer
    # Returns the audit actions, given the event and its changes. It is used only if a caller of the API sent the event.
    describe: Callable[[_E, list[Change]], list[AuditAction]] | None = None
    settles_first: bool = False  # the event is about tasks that wait for a place, so those are worked out first


# These events have no answer, and an exception would close the agent's link. So they run under the guard.


def _status_reported(rules: Rules, event: events.StatusReported) -> None:
    with rules.ctx.guard.around("noting that a machine is up"):
        rules.liveness.note_contact(event.machine)
    rules.inbox.take_reports(event.machine, event.reports)
    with rules.ctx.guard.around("timing the next poll"):
        rules.liveness.expect_next_answer(event.machine)


def _heard(rules: Rules, event: events.Heard) -> None:
    for machine in event.machines:
        with rules.ctx.guard.around("noting that a machine is up"):
            rules.liveness.note_contact(machine)
            rules.liveness.expect_next_answer(machine)


def _usage_reported(rules: Rules, event: events.UsageReported) -> None:
    with rules.ctx.guard.around("taking in measurements"):
        if event.loans:
            lending.take_loans(rules.ctx, event.loans)
        rules.estimates.take(event.machine, event.uses)
        if regular := [use for use in event.uses if not use.final]:
            rules.ctx.cell.observed.recent_use.put(event.machine, regular)
            rules.compliance.take(event.machine, regular)
            rules.rebalancer.note_report(event.machine, max(each.seconds for each in regular))


def _disconnected(rules: Rules, event: events.Disconnected) -> None:
    with rules.ctx.guard.around("noting that a link has closed"):
        rules.liveness.disconnected(event.machine)


# These events concern more than one rule.


def _connected(rules: Rules, event: events.Connected) -> None:
    enrolment.check_claim(rules.ctx.cell, event.spec)
    rules.liveness.connected(event.spec, event.agent)
    binding.settle(rules.ctx, event.spec.name)
    reports.take_all_reports(rules.ctx, event.spec.name, event.reports)
    rules.liveness.expect_next_answer(event.spec.name)


def _remove_machine(rules: Rules, event: events.RemoveMachine) -> None:
    maintenance.remove(rules.ctx, event.machine)
    rules.liveness.forget(event.machine)


def _put_namespace(rules: Rules, event: events.PutNamespace) -> None:
    namespaces.put(rules.ctx, event.spec)
    reserved_room.keep_reserved(rules.ctx)


def _took_over(rules: Rules, event: events.TookOver) -> None:
    """Record what a replay of this leader's decisions will need, and give every machine time to call."""
    ctx = rules.ctx
    epoch, wall_s = ctx.cell.counters.epoch, ctx.clock.now.wall_s
    built_in = dict(policy.split("@") for policy in (preemption.POLICY, mover.POLICY, swaps.POLICY))
    versions = {name: str(version) for name, version in event.policies.items()} | built_in
    ctx.log.record(Term(epoch=epoch, at=wall_s, release=event.release, settings=rules.settings, policies=versions))
    ctx.log.record(ctx.cell.last_assignments())
    preemption_budget.resume(ctx)
    rules.liveness.expect_calls()


_JOBS = (
    Handler(events.Submit, lambda rules, event: job_requests.submit(rules.ctx, event, rules.policies), audit.submit),
    Handler(events.Scale, lambda rules, event: job_requests.scale(rules.ctx, event), audit.scale),
    Handler(events.Restart, lambda rules, event: job_requests.restart(rules.ctx, event), audit.restart),
    Handler(events.Stop, lambda rules, event: job_requests.stop(rules.ctx, event), audit.stop),
    Handler(events.Remove, lambda rules, event: job_requests.remove(rules.ctx, event), audit.remove),
    Handler(events.Promote, lambda rules, event: rollouts.promote(rules.ctx, event.job), audit.promote),
    Handler(events.Seed, lambda rules, event: seeding.seed(rules.ctx, rules.estimates, event), audit.seed),
    Handler(events.Rebalance, lambda rules, event: rules.mover.begin(event.moves), audit.rebalance),
    Handler(events.ReleaseVolumes, lambda rules, event: volumes.release(rules.ctx, event), audit.release_volumes),
    Handler(events.AttachVolume, lambda rules, event: volumes.attach(rules.ctx, event), audit.attach_volume),
    Handler(events.DeleteVolume, lambda rules, event: volumes.delete(rules.ctx, event), audit.delete_volume),
)
_AGENTS = (
    Handler(events.Enrol, lambda rules, event: enrolment.enrol(rules.ctx, event), audit.enrol),
    Handler(events.Connected, _connected),
    Handler(events.StatusReported, _status_reported),
    Handler(events.InventoryReported, lambda rules, event: rules.inbox.take_inventory(event.inventory)),
    Handler(events.ListenersReported, lambda rules, event: rules.ctx.log.record(event.report)),
    Handler(events.UsageReported, _usage_reported),
    Handler(events.Heard, _heard),
    Handler(events.Disconnected, _disconnected),
    Handler(events.LinksLost, lambda rules, event: rules.liveness.links_lost(event.machines)),
)
_MAINTENANCE = (
    Handler(events.Drain, lambda rules, event: rules.drains.drain(event), audit.drain),
    Handler(events.Cordon, lambda rules, event: maintenance.cordon(rules.ctx, event), audit.cordon),
    Handler(events.Retaint, lambda rules, event: maintenance.retaint(rules.ctx, event), audit.retaint),
    Handler(events.Abandon, lambda rules, event: rules.liveness.abandon(event.machines), audit.abandon),
    Handler(events.RemoveMachine, _remove_machine, audit.remove_machine),
)
_TENANCY = (
    Handler(events.IssueToken, lambda rules, event: tokens.issue(rules.ctx, event), audit.issue_token),
    Handler(events.RevokeToken, lambda rules, event: tokens.revoke(rules.ctx, event.subject), audit.revoke_token),
    Handler(events.RotateKeyring, lambda rules, event: tokens.rekey(rules.ctx, event), audit.rotate_keyring),
    Handler(events.Trust, lambda rules, event: network.trust(rules.ctx, event), audit.trust),
    Handler(events.BeginSession, lambda rules, event: sessions.begin(rules.ctx, event.credential), audit.begin_session),
    Handler(events.EndSession, lambda rules, event: sessions.end(rules.ctx, event.credential), audit.end_session),
    Handler(events.PutSignIn, lambda rules, event: sessions.configure(rules.ctx, event.settings), audit.put_sign_in),
    Handler(events.PutNamespace, _put_namespace, audit.put_namespace),
    Handler(
        events.RemoveNamespace, lambda rules, event: namespaces.remove(rules.ctx, event.name), audit.remove_namespace
    ),
    Handler(
        events.PushErrorRate, lambda rules, event: namespaces.push_error_rate(rules.ctx, event), audit.push_error_rate
    ),
    Handler(events.PutSecret, lambda rules, event: secrets.put(rules.ctx, event.secret), audit.put_secret),
    Handler(
        events.RemoveSecret,
        lambda rules, event: secrets.remove(rules.ctx, event.namespace, event.name),
        audit.remove_secret,
    ),
    Handler(events.PutWebhook, lambda rules, event: webhooks.put(rules.ctx, event), audit.put_webhook),
    Handler(events.RemoveWebhook, lambda rules, event: webhooks.remove(rules.ctx, event.name), audit.remove_webhook),
)
_EXTERNAL = (
    Handler(external.AskForWork, lambda rules, event: rules.proposals.attend(event)),
    Handler(external.Propose, lambda rules, event: rules.proposals.take(event)),
    Handler(external.Register, lambda rules, event: rules.offers.register(event)),
    Handler(external.Deregister, lambda rules, event: rules.offers.deregister(event.scheduler)),
    Handler(external.AskForOffers, lambda rules, event: rules.offers.attend(event.scheduler)),
    Handler(
        external.Accept,
        lambda rules, event: rules.offers.accept(event, rules.policies, partial(settle, rules)),
        audit.accept_offer,
    ),
    Handler(external.Decline, lambda rules, event: rules.offers.decline(event)),
    Handler(external.TakeLease, lambda rules, event: rules.leases.take(event)),
    Handler(external.RenewLease, lambda rules, event: rules.leases.renew(event)),
    Handler(external.ReleaseLease, lambda rules, event: rules.leases.release(event)),
    Handler(external.RegisterHosts, lambda rules, event: vms.register(rules.ctx, event), audit.register_hosts),
    Handler(external.ReportVm, lambda rules, event: vms.report(rules.ctx, event)),
    Handler(
        external.MigrateVm,
        lambda rules, event: vms.migrate(rules.ctx, event, rules.engine, rules.mover),
        audit.migrate_vm,
    ),
    Handler(external.ReleaseVm, lambda rules, event: vms.release(rules.ctx, event), audit.release_vm),
)
_FROM_THE_MASTER = (
    Handler(events.TookOver, _took_over),
    Handler(events.Tick, lambda rules, event: ticks.tick(rules, event)),
    Handler(events.Audit, lambda rules, event: audit.note(rules.ctx, event)),
    Handler(events.WebhookDelivered, lambda rules, event: webhooks.note_delivery(rules.ctx, event)),
    Handler(
        events.RequestCompleted,
        lambda rules, event: rules.ctx.log.record(structs.replace(event.record, at_s=rules.ctx.cell.now_s)),
    ),
)

HANDLERS: dict[type, Handler[Any]] = {
    handler.kind: handler
    for handler in (
        *_JOBS,
        *_AGENTS,
        *_MAINTENANCE,
        *_TENANCY,
        *_FROM_THE_MASTER,
        *(replace(each, settles_first=True) for each in _EXTERNAL),
    )
}
