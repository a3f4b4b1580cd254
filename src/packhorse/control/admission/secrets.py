"""Stores and removes secrets, and checks that every job's secrets exist and suit it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.tenant import Tenant
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, Phase
from packhorse.model.change import SecretRemoved
from packhorse.model.event import NotFoundError, RefusedError
from packhorse.model.job import JobSpec
from packhorse.model.names import did_you_mean
from packhorse.model.secret import Secret

MAX_SECRETS = 1000  # in a namespace


def put(ctx: RuleContext, secret: Secret) -> None:
    check_may_put(ctx.cell, [secret])
    record_secret(ctx, secret)


def record_secret(ctx: RuleContext, secret: Secret) -> None:
    """Store a secret. Agents are sent a changed value, so that any task which starts again gets it."""
    cell, tenant = ctx.cell, ctx.cell.tenants[secret.namespace]
    is_new = secret.name not in tenant.secrets
    counters = cell.counters
    ctx.log.record(structs.replace(secret, revision=counters.revision + 1, last_assignment=counters.assignment))
    for job in () if is_new else tenant.jobs.values():
        if versions := {version for version, spec in job.specs.items() if secret.name in spec.secret_names}:
            job.revision = counters.revision + 1
            for assignment in job.live():
                if assignment.active and assignment.version in versions:
                    ctx.dispatch.run(assignment)


def outdated_secrets(cell: Cell, assignment: Assignment) -> list[str]:
    """Return the names of the secrets that have changed since the assignment's running attempt started."""
    progress, secrets = assignment.progress, cell.tenants[assignment.job.namespace].secrets
    names = cell.jobs[assignment.job].specs[assignment.version].secrets
    if not names or progress.phase is not Phase.RUNNING or assignment.stop:
        return []
    if not progress.secrets_revision:  # an agent of protocol 1 reports none, and keeps the values of its first order
        return [name for name in names if name in secrets and assignment.id <= secrets[name].last_assignment]
    return [name for name in names if name in secrets and secrets[name].revision > progress.secrets_revision]


def check_may_put(cell: Cell, secrets: Iterable[Secret]) -> dict[str, dict[str, Secret]]:
    """Refuse secrets that exceed the limit or do not suit a job that uses them. Return them by namespace and name."""
    given: dict[str, dict[str, Secret]] = {}
    for secret in secrets:
        given.setdefault(secret.namespace, {})[secret.name] = secret
    for namespace, named in given.items():
        tenant = cell.tenant(namespace)
        if len(tenant.secrets.keys() | named.keys()) > MAX_SECRETS:
            raise RefusedError(f"a namespace has at most {MAX_SECRETS:,} secrets; remove some")
        binary = [each for each in named.values() if not each.is_text]
        using = users(tenant) if binary else {}
        for secret in binary:
            for spec in using[secret.name]:
                _check_usable(spec, secret)
    return given


def remove(ctx: RuleContext, namespace: str, name: str) -> None:
    tenant = ctx.cell.tenant(namespace)
    if name not in tenant.secrets:
        raise NotFoundError(f"there is no secret {name[:70]}; see `packhorse secret list`")
    if using := users(tenant)[name]:
        raise RefusedError(f"{using[0].key} uses the secret {name}; change or stop it first")
    ctx.log.record(SecretRemoved(namespace, name))


def check_secrets(known: Mapping[str, Secret], spec: JobSpec) -> None:
    for name in spec.secret_names:
        if name not in known:
            advice = did_you_mean(name, known) or f"make it with `packhorse secret set {name}`"
            raise RefusedError(f"{spec.key} uses the secret {name}, and there is none; {advice}")
        _check_usable(spec, known[name])


def users(tenant: Tenant) -> defaultdict[str, list[JobSpec]]:
    """Return, for each secret, the spec of every version that uses it and might yet be sent to a machine."""
    specs = [job.job.next_run for job in tenant.jobs.values() if job.job.next_run and not job.job.stopped]
    for job in (job for job in tenant.jobs.values() if any(spec.secret_names for spec in job.specs.values())):
        if not job.job.stopped and (job.spec.schedule or not job.complete):
            fallback = job.job.rollout.fallback if job.job.rollout else job.job.version
            versions = sorted({job.job.version, fallback, *(each.version for each in job.live())})
            specs += [job.specs[version] for version in versions]
    found = defaultdict[str, list[JobSpec]](list)
    for spec in specs:
        for name in set(spec.secret_names):
            found[name].append(spec)
    return found


def _check_usable(spec: JobSpec, secret: Secret) -> None:
    if secret.name in spec.secrets and spec.secrets[secret.name].env and not secret.is_text:
        raise RefusedError(f"{spec.key} wants {secret.name} as a variable, which must be UTF-8 text; use `file`")
