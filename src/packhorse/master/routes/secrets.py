"""Serves the routes that set, list and remove secrets. No route returns a secret's value."""

from datetime import UTC, datetime

from litestar import Response, Router, delete, get, put

from packhorse.cell.cell import Cell
from packhorse.cell.tenant import Tenant
from packhorse.control.admission.secrets import outdated_secrets, users
from packhorse.master.core.leader import Leader
from packhorse.master.crypto.vault import Vault
from packhorse.master.http import given_secrets, rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.paging import Page
from packhorse.model.event import PutSecret, RemoveSecret
from packhorse.wire import api


def _statuses(cell: Cell, tenant: Tenant, page: Page) -> Response[list[api.SecretStatus]]:
    cut, using = page.cut(tenant.secrets), users(tenant)
    outdated = dict[str, dict[str, set[int]]]()
    for job in (job for job in tenant.jobs.values() if any(spec.secrets for spec in job.specs.values())):
        for assignment in job.live():
            for name in outdated_secrets(cell, assignment):
                outdated.setdefault(name, {}).setdefault(job.key.name, set()).add(assignment.task)
    found = [
        api.SecretStatus(
            name=name,
            set_at=datetime.fromtimestamp(tenant.secrets[name].set_at, UTC),
            used_by=sorted({spec.name for spec in using[name]}),
            outdated={job: sorted(tasks) for job, tasks in sorted(outdated.get(name, {}).items())},
        )
        for name in cut.names
    ]
    return page.reply(found, cut)


@get("/", opt=rights.VIEWER)
async def list_secrets(namespace: str, leader: Leader, page: Page) -> Response[list[api.SecretStatus]]:
    """List a namespace's secrets, without their values.

    Each entry names the jobs that use the secret, and the tasks that still have an earlier value.
    """
    return await leader.ask(lambda cell: _statuses(cell, cell.tenant(namespace), page))


@put("/{name:str}", status_code=204, opt=rights.SUBMITTER)
async def set_secret(
    namespace: str, name: str, data: api.SecretRequest, leader: Leader, writer: IdempotentWriter, vault: Vault
) -> None:
    """Create a secret or change its value. Attempts that start afterwards get the new value."""
    [given] = given_secrets.checked([api.GivenSecret(namespace, name, data.value)], writer.caller)

    def apply(cell: Cell) -> None:
        # Storing the same value again would mark the tasks that have it as outdated.
        if not given_secrets.is_stored(given, vault, cell):
            leader.tell(PutSecret(given_secrets.sealed(given, vault, leader.wall_s)))

    await writer.change(apply)


@delete("/{name:str}", opt=rights.SUBMITTER)
async def remove_secret(namespace: str, name: str, writer: IdempotentWriter) -> None:
    """Remove a secret that no job uses."""
    await writer.tell(RemoveSecret(namespace, name))


router = Router("/v1/namespaces/{namespace:str}/secrets", route_handlers=[list_secrets, set_secret, remove_secret])
