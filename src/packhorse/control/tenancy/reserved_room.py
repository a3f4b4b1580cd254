"""Finds machines for a namespace's reserved room, and finds others when those are lost or drained.

A reservation consists of `count` equal *blocks*, each on one machine.
"""

from collections import Counter

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.cell.occupants import ENDS_S, NEVER
from packhorse.cell.tenant import Tenant
from packhorse.control.transaction.context import RuleContext
from packhorse.control.usage.lending import recall_loans
from packhorse.model.job import BookedRoom, Job, JobSpec, Purchase
from packhorse.model.machine import MachineState
from packhorse.model.namespace import Namespace, NamespaceSpec, Reservation
from packhorse.model.priority import MAX_PRIORITY, PRODUCTION_PRIORITY
from packhorse.model.rules import Mode, Spread
from packhorse.scheduler.booking import spots_without

_Blocks = tuple[tuple[BookedRoom, ...], ...]
_LAST_RESORT = 1e12


def keep_reserved(ctx: RuleContext) -> None:
    """Give every reservation the blocks that it lacks. This runs before the queue, so it gets freed room first."""
    cell = ctx.cell
    for tenant in list(cell.reserving.values()):
        for at, reservation in enumerate(tenant.spec.reserved):
            blocks = tenant.record.reserved_room[at]
            kept = (
                tuple(each for each in blocks if _is_in_service(cell, each))
                if ctx.wakeups.openings.machines_changed
                else blocks
            )
            _hold(ctx, tenant, at, kept)
            for may_wait in (False, True):
                if missing := reservation.count - len(kept):
                    kept += _find(cell, tenant.spec.name, reservation, missing, may_wait=may_wait)
                    _hold(ctx, tenant, at, kept)


def _hold(ctx: RuleContext, tenant: Tenant, at: int, blocks: tuple[BookedRoom, ...]) -> None:
    """Record the blocks of the reservation at this index, and recall the loans on their machines."""
    if blocks != (held := tenant.record.reserved_room)[at]:
        ctx.updates.put_namespace(structs.replace(tenant.record, reserved_room=(*held[:at], blocks, *held[at + 1 :])))
        recall_loans(ctx, [block.machine for block in blocks])


def blocks_to_keep(cell: Cell, record: Namespace, spec: NamespaceSpec) -> _Blocks:
    """Return the blocks that a changed namespace keeps, for each of its new reservations.

    A block stays where it is if its size is still wanted. If there are too many, those in use stay.
    """
    held: dict[Reservation, list[BookedRoom]] = {}
    for reservation, blocks in zip(record.spec.reserved, record.reserved_room, strict=False):
        held.setdefault(structs.replace(reservation, count=0), []).extend(
            _busiest_first(cell, spec.name, reservation, blocks)
        )
    kept = []
    for reservation in spec.reserved:
        spare = held.get(structs.replace(reservation, count=0), [])
        kept.append(tuple(spare[: reservation.count]))
        del spare[: reservation.count]
    return tuple(kept)


def _busiest_first(
    cell: Cell, namespace: str, reservation: Reservation, blocks: tuple[BookedRoom, ...]
) -> list[BookedRoom]:
    unmatched: Counter[str] = Counter()  # by machine, the CPU of reserved tasks that no block so far accounts for
    for job in cell.tenants[namespace].jobs.values():
        for assignment in job.live() if job.spec.purchase is Purchase.RESERVED else ():
            unmatched[assignment.machine] += job.specs[assignment.version].resources.cpu_milli
    busy, idle = list[BookedRoom](), list[BookedRoom]()
    for block in blocks:
        (busy if unmatched[block.machine] > 0 else idle).append(block)
        unmatched[block.machine] -= reservation.resources.cpu_milli
    return busy + idle


def _is_in_service(cell: Cell, block: BookedRoom) -> bool:
    machine = cell.machines[block.machine]
    return machine.state is not MachineState.LOST and not machine.draining


def _find(
    cell: Cell, namespace: str, reservation: Reservation, count: int, *, may_wait: bool
) -> tuple[BookedRoom, ...]:
    """Find blocks as if for a job that outranks all others. Blocks with GPUs are packed, and others are spread.

    With `may_wait`, a block may be put where work still runs, if that work will end or is below production. No more
    such work is then let in.
    """
    apart = Mode.OFF if reservation.resources.gpu_devices else Mode.PREFER
    spec = JobSpec(
        name="",
        namespace=namespace,
        replicas=count,
        priority=MAX_PRIORITY + 1,
        resources=reservation.resources,
        constraints=reservation.constraints,
        spread=Spread(host=apart, zone=apart),
    )
    stand_in = JobState(Job(spec=spec, version=1, created_revision=0, submitted_at=0, arrival=0))
    # Spot work gives way, and reserved work is inside room that is counted already.
    gone = cell.occupants.where(lambda tier: tier.purchase in (Purchase.SPOT, Purchase.RESERVED))
    costs = cell.columns.free[:, Dimension.CPU].astype(np.float64) * (-1 if may_wait else 1)
    for machine in (machine for machine, volumes in cell.volumes.items() if volumes):
        costs[cell.machines[machine].number] += _LAST_RESORT  # their tasks can run nowhere else
    if may_wait:
        gone |= cell.occupants.where(lambda tier: tier.priority < PRODUCTION_PRIORITY)
        gone |= cell.occupants.where(lambda tier: True) & (cell.occupants.table[ENDS_S] < NEVER)
    return spots_without(cell, stand_in, gone, list(range(count)), costs)
