"""Puts on record who asked for a change. No value of a secret, a token or a variable is repeated."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packhorse.control.transaction.journal import Journal
from packhorse.model import event as events
from packhorse.model.audit import AuditEntry
from packhorse.model.change import Change
from packhorse.model.external import Accept, MigrateVm, RegisterHosts, ReleaseVm
from packhorse.model.job import Job, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.quantities import count, format_duration


class _Act(NamedTuple):
    action: str
    namespace: str | None
    subject: str
    detail: str = ""


def record_audit_entries(journal: Journal, by: str, event: events.Event, changes: list[Change]) -> None:
    counters = journal.cell.counters
    for act in list(_acts(event, changes)) if changes else ():
        counters.audit_entry += 1
        journal.record(AuditEntry(counters.audit_entry, journal.now.wall_s, counters.revision + 1, by, *act))


def _acts(event: events.Event, changes: list[Change]) -> Iterator[_Act]:
    match event:
        case events.Submit():
            yield from (_Act("secret.set", each.namespace, each.name) for each in event.secrets)
            yield from _on_jobs("rollback" if event.is_rollback else "submit", changes)
        case events.Scale():
            yield from _on_jobs("scale", changes)
        case events.Restart():
            yield from _on_jobs("restart", changes)
        case events.AttachVolume():
            yield _Act("volume.attach", *event.job, f"volume {event.id} to task {event.task}")
        case events.DeleteVolume():
            yield _Act("volume.delete", event.namespace, str(event.id))
        case Accept():
            keys = {each.key for each in event.jobs if isinstance(each, JobSpec)}
            submitted = {each.key: each for each in changes if type(each) is Job and each.key in keys}
            yield from _on_jobs("submit", list(submitted.values()))
        case RegisterHosts():
            yield from _on_machines("register", [each.name for each in changes if type(each) is Machine])
        case MigrateVm() | ReleaseVm():
            yield _Act("vm.migrate" if isinstance(event, MigrateVm) else "vm.release", *event.job, f"VM {event.task}")
        case events.Stop() | events.Promote() | events.Remove() | events.Seed():
            yield _Act(f"job.{type(event).__name__.lower()}", *event.job)
        case events.ReleaseVolumes():
            yield _Act("volume.release", *event.job, "" if event.task is None else f"of task {event.task}")
        case events.Drain():
            within = "" if event.deadline_s is None else f"within {format_duration(event.deadline_s)}"
            yield from _on_machines("drain" if event.draining else "undrain", event.machines, within)
        case events.Cordon():
            yield from _on_machines("cordon" if event.cordoned else "uncordon", event.machines)
        case events.Abandon():
            yield from _on_machines("abandon", event.machines)
        case events.RemoveMachine() | events.Enrol():
            yield from _on_machines("join" if isinstance(event, events.Enrol) else "remove", [event.machine])
        case events.Retaint():
            steps = [*(f"added {each}" for each in event.add), *(f"removed {key}" for key in event.remove_keys)]
            yield from _on_machines("taint", [event.machine], ", ".join(steps))
        case events.Rebalance():
            yield _Act("cell.rebalance", None, "", count(len(event.moves), "move") if event.moves else "cancelled")
        case events.IssueToken():
            token = event.credential
            scope = "the whole cell" if token.namespaces is None else ", ".join(token.namespaces)
            yield _Act("token.create", _sole(token.namespaces), token.subject, f"{token.role} of {scope}")
        case events.RotateKeyring():
            yield from (_Act("token.rotate", None, each.subject) for each in event.credentials)
        case events.RevokeToken():
            yield _Act("token.revoke", _sole(event.namespaces), event.subject)
        case events.PutNamespace():
            yield _Act("namespace.set", event.spec.name, event.spec.name, event.summary)
        case events.RemoveNamespace():
            yield _Act("namespace.remove", event.name, event.name)
        case events.PushErrorRate():
            yield _Act("namespace.error_rate", event.namespace, event.namespace, f"{event.percent:g}%")
        case events.PutSecret():
            yield _Act("secret.set", event.secret.namespace, event.secret.name)
        case events.RemoveSecret():
            yield _Act("secret.remove", event.namespace, event.name)
        case events.PutWebhook():
            yield _Act("webhook.set", None, event.webhook.name)
        case events.RemoveWebhook():
            yield _Act("webhook.remove", None, event.name)


def _sole(namespaces: tuple[str, ...] | None) -> str | None:
    """A token for several is the cell's business."""
    return namespaces[0] if namespaces and len(namespaces) == 1 else None


def _on_jobs(verb: str, changes: Sequence[Change]) -> Iterator[_Act]:
    for job in (each for each in changes if type(each) is Job):
        yield _Act(f"job.{verb}", *job.key, f"version {job.version}, with {count(job.spec.replicas, 'replica')}")


def _on_machines(verb: str, names: list[str], detail: str = "") -> Iterator[_Act]:
    return (_Act(f"machine.{verb}", None, name, detail) for name in names)
