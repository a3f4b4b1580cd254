"""Setting, listing and removing secrets. No route ever returns a value."""

from datetime import UTC, datetime

from litestar import Response, Router, delete, get, put

from packhorse.cell.tenant import Tenant
from packhorse.control.secrets import users
from packhorse.master import given_secrets, rights
from packhorse.master.desk import Desk
from packhorse.master.leader import Leader
from packhorse.master.paging import Page
from packhorse.master.vault import Vault
from packhorse.model.event import PutSecret, RemoveSecret
from packhorse.wire import api


def _statuses(tenant: Tenant, page: Page) -> Response[list[api.SecretStatus]]:
    cut = page.cut(tenant.secrets)
    found = [
        api.SecretStatus(
            name=name,
            set_at=datetime.fromtimestamp(tenant.secrets[name].set_at, UTC),
            used_by=sorted({spec.name for spec in users(tenant, name)}),
        )
        for name in cut.names
    ]
    return page.reply(found, cut)


@get("/", opt=rights.VIEWER)
async def list_secrets(namespace: str, leader: Leader, page: Page) -> Response[list[api.SecretStatus]]:
    """Their names, and the jobs that use each."""
    return await leader.ask(lambda cell: _statuses(cell.tenant(namespace), page))


@put("/{name:str}", status_code=204, opt=rights.SUBMITTER)
async def set_secret(
    namespace: str, name: str, data: api.SecretRequest, leader: Leader, desk: Desk, vault: Vault
) -> None:
    """Tasks that are placed from now on get the new value."""
    [given] = given_secrets.checked([api.GivenSecret(namespace, name, data.value)], desk.caller)
    await desk.tell(PutSecret(given_secrets.sealed(given, vault, leader.wall_s)))


@delete("/{name:str}", opt=rights.SUBMITTER)
async def remove_secret(namespace: str, name: str, desk: Desk) -> None:
    """Remove a secret that no job uses."""
    await desk.tell(RemoveSecret(namespace, name))


router = Router("/v1/namespaces/{namespace:str}/secrets", route_handlers=[list_secrets, set_secret, remove_secret])
