"""Listing machines, and letting them join."""

import re
from dataclasses import dataclass

from litestar import Response, Router, get, post
from litestar.di import Provide

from packhorse.cell.cell import Cell
from packhorse.formats.schema.problems import invalid
from packhorse.master.agents.links import Links
from packhorse.master.core.leader import Leader
from packhorse.master.http import rights
from packhorse.master.http.idempotency import IdempotentWriter
from packhorse.master.http.paging import Cut, Page
from packhorse.master.views.machine_status import machine_statuses
from packhorse.model.access import JOIN, Credential
from packhorse.model.event import Abandon, Cordon, Drain, Enrol, Event, RemoveMachine, Retaint
from packhorse.model.names import MACHINE_NAME
from packhorse.model.taint import Taint
from packhorse.wire import api
from packhorse.wire.link import JOIN_PATH, JoinRequest


@get("/v1/machines", opt=rights.VIEWER)
async def list_machines(
    leader: Leader, links: Links, caller: Credential, page: Page, name: list[str] | None = None
) -> Response[list[api.MachineStatus]]:
    """Every machine, or those named, with what it has and what is free."""

    def statuses(cell: Cell) -> Response[list[api.MachineStatus]]:
        cut = Cut(name, more=False) if name else page.cut(cell.machine_names())
        return page.reply(machine_statuses(cell, cut.names, links, caller), cut)

    return await leader.ask(statuses)


@dataclass
class Maintenance:
    leader: Leader
    writer: IdempotentWriter
    links: Links
    caller: Credential

    async def carry_out(self, event: Event, names: list[str]) -> list[api.MachineStatus]:
        def apply(cell: Cell) -> list[api.MachineStatus]:
            self.leader.tell(event)
            return machine_statuses(cell, names, self.links, self.caller)

        await self.writer.change(apply)  # what a drain waits for is known only once it has begun
        return await self.leader.ask(lambda cell: machine_statuses(cell, names, self.links, self.caller))


@post("/v1/machines/drain", status_code=200, opt=rights.OPERATOR)
async def drain(data: api.DrainRequest, maintenance: Maintenance) -> list[api.MachineStatus]:
    """Move services away, replacement first, and let batch tasks finish. At a deadline, what is left is stopped."""
    return await maintenance.carry_out(Drain(data.machines, not data.undo, data.deadline_s), data.machines)


@post("/v1/machines/cordon", status_code=200, opt=rights.OPERATOR)
async def cordon(data: api.CordonRequest, maintenance: Maintenance) -> list[api.MachineStatus]:
    """Give machines no new task, and leave those that they have."""
    return await maintenance.carry_out(Cordon(data.machines, not data.undo), data.machines)


@post("/v1/machines/abandon", status_code=200, opt=rights.OPERATOR)
async def abandon(data: api.AbandonRequest, maintenance: Maintenance) -> list[api.MachineStatus]:
    """Count silent machines as lost now, whatever their jobs' `lost_after` and however many are silent."""
    return await maintenance.carry_out(Abandon(data.machines), data.machines)


@post("/v1/machines/taint", status_code=200, opt=rights.OPERATOR)
async def taint(
    data: api.TaintRequest, leader: Leader, writer: IdempotentWriter, links: Links, caller: Credential
) -> api.MachineStatus:
    """Add taints, written `KEY[=VALUE][:EFFECT]`, and remove others by key."""
    try:
        added, removed = [Taint.parse(each) for each in data.add], [Taint.parse(each).key for each in data.remove]
    except ValueError as error:
        raise invalid(str(error)) from None

    def apply(cell: Cell) -> api.MachineStatus:
        leader.tell(Retaint(data.machine, added, removed))
        return machine_statuses(cell, [data.machine], links, caller)[0]

    return await writer.change(apply)


@post("/v1/machines/remove", status_code=204, opt=rights.OPERATOR)
async def remove(data: api.RemoveMachineRequest, leader: Leader, writer: IdempotentWriter, links: Links) -> None:
    """Forget a machine that is drained or lost, and revoke its credential."""

    def apply(cell: Cell) -> None:
        leader.tell(RemoveMachine(data.machine))
        links.close_revoked()

    await writer.change(apply)


@post(JOIN_PATH, status_code=204, opt=rights.LEFT_TO_THE_GATE)
async def join(data: JoinRequest, leader: Leader) -> None:
    """For agents, with the join token: register the hash of a credential for one machine."""
    if not MACHINE_NAME.allows(data.machine):
        raise invalid(f"a machine's name takes {MACHINE_NAME.wording}; choose one with --name")
    if not re.fullmatch("[0-9a-f]{64}", data.credential_sha256):
        raise invalid("credential_sha256 must be 64 lower-case hexadecimal digits")

    def enrol(_: Cell) -> None:
        with leader.acting_for(JOIN):
            leader.tell(Enrol(data.machine, data.credential_sha256))

    await leader.ask(enrol)


router = Router(
    "/",
    route_handlers=[list_machines, drain, cordon, abandon, taint, remove, join],
    dependencies={"maintenance": Provide(Maintenance, sync_to_thread=False)},
)
