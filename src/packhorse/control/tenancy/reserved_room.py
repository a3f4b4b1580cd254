"""Finds machines for reserved room, and others when those are lost or drained."""

from collections import Counter

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension
from packhorse.cell.occupants import ENDS_S, NEVER
from packhorse.cell.tenant import Tenant
from packhorse.control.transaction.transaction import Transaction
from packhorse.control.usage.lending import recall_loans
from packhorse.model.job import BookedRoom, Job, JobSpec, Purchase
from packhorse.model.machine import MachineState
from packhorse.model.namespace import Namespace, NamespaceSpec, Reservation
from packhorse.model.priority import MAX_PRIORITY, PRODUCTION_PRIORITY
from packhorse.model.rules import Mode, Spread
from packhorse.scheduler.booking import spots_without

_Slots = tuple[tuple[BookedRoom, ...], ...]
_LAST_RESORT = 1e12


def keep_reserved(txn: Transaction) -> None:
    """This runs before the queue, so a reservation that is short gets the first of any room that comes free."""
    cell = txn.cell
    for tenant in list(cell.reserving.values()):
        for at, reservation in enumerate(tenant.spec.reserved):
            slots = tenant.record.reserved_room[at]
            kept = (
                tuple(each for each in slots if _sound(cell, each)) if txn.wakeups.openings.machines_changed else slots
            )
            _hold(txn, tenant, at, kept)
            for patient in (False, True):
                if missing := reservation.count - len(kept):
                    kept += _find(cell, tenant.spec.name, reservation, missing, patient=patient)
                    _hold(txn, tenant, at, kept)


def _hold(txn: Transaction, tenant: Tenant, at: int, slots: tuple[BookedRoom, ...]) -> None:
    if slots != (held := tenant.record.reserved_room)[at]:
        txn.updates.put_namespace(structs.replace(tenant.record, reserved_room=(*held[:at], slots, *held[at + 1 :])))
        recall_loans(txn, [slot.machine for slot in slots])


def blocks_to_keep(cell: Cell, record: Namespace, spec: NamespaceSpec) -> _Slots:
    """Room stays where it is if its size is still wanted. Of too much, what the namespace is using stays."""
    held: dict[Reservation, list[BookedRoom]] = {}
    for reservation, slots in zip(record.spec.reserved, record.reserved_room, strict=False):
        held.setdefault(structs.replace(reservation, count=0), []).extend(
            _busiest_first(cell, spec.name, reservation, slots)
        )
    kept = []
    for reservation in spec.reserved:
        spare = held.get(structs.replace(reservation, count=0), [])
        kept.append(tuple(spare[: reservation.count]))
        del spare[: reservation.count]
    return tuple(kept)


def _busiest_first(
    cell: Cell, namespace: str, reservation: Reservation, slots: tuple[BookedRoom, ...]
) -> list[BookedRoom]:
    unhoused: Counter[str] = Counter()  # by machine, the CPU of reserved tasks that no slot so far accounts for
    for job in cell.tenants[namespace].jobs.values():
        for each in job.live() if job.spec.purchase is Purchase.RESERVED else ():
            unhoused[each.machine] += job.specs[each.version].resources.cpu_milli
    busy, idle = list[BookedRoom](), list[BookedRoom]()
    for slot in slots:
        (busy if unhoused[slot.machine] > 0 else idle).append(slot)
        unhoused[slot.machine] -= reservation.resources.cpu_milli
    return busy + idle


def _sound(cell: Cell, slot: BookedRoom) -> bool:
    machine = cell.machines[slot.machine]
    return machine.state is not MachineState.LOST and not machine.draining


def _find(cell: Cell, namespace: str, reservation: Reservation, count: int, *, patient: bool) -> tuple[BookedRoom, ...]:
    """As if for a job that outranks everything. Room with GPUs is packed, and other room is spread.

    If `patient`, a slot may lie under work that will end or is below production. No more of that is let in.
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
    costs = cell.columns.free[:, Dimension.CPU].astype(np.float64) * (-1 if patient else 1)
    for machine in (machine for machine, volumes in cell.volumes.items() if volumes):
        costs[cell.machines[machine].number] += _LAST_RESORT  # their tasks can run nowhere else
    if patient:
        gone |= cell.occupants.where(lambda tier: tier.priority < PRODUCTION_PRIORITY)
        gone |= cell.occupants.where(lambda tier: True) & (cell.occupants.table[ENDS_S] < NEVER)
    return spots_without(cell, stand_in, gone, list(range(count)), costs)
