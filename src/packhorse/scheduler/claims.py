"""Room that is free but spoken for: reserved for a namespace, or booked for a blocked job.

A claim puts a ceiling on what the tasks that it binds may hold together on a machine. Tasks that will be out
of the way when the room is wanted, by ending or by being evicted, are neither bound nor counted.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Dimension, Need
from packhorse.cell.occupants import ENDS_S, NEVER, Tier
from packhorse.cell.tenant import Tenant
from packhorse.model.job import BookedRoom, Booking, Purchase
from packhorse.scheduler.allowance import Allowance, takes_back

BOOKED, RESERVED, OWN_RESERVED = "booked", "reserved", "own_reserved"


class ClaimCeiling(NamedTuple):
    """One claim, as it bears on some machines."""

    name: str
    positions: Rows
    room: Ints  # what is left under the ceiling, laid out like `Machines.room`
    counts: Callable[[Rows], Mask]  # which of these occupants count towards it


class _Kept(NamedTuple):
    rows: Rows  # ascending
    amounts: Ints  # the dimensions and the devices
    spots: Ints

    def only(self, chosen: Mask) -> "_Kept":
        return _Kept(*(column[chosen] for column in self))


def ends_in_time(cell: Cell, job: JobState, booking: Booking) -> bool:
    stay_s = job.spec.longest_stay_s()
    return stay_s is not None and booking.start_s is not None and cell.now_s + stay_s <= booking.start_s


def is_behind(job: JobState, holder: JobState, booking: Booking) -> bool:
    """Of two bookings at one priority the later gives way, so they cannot keep each other waiting."""
    if job.key == holder.key or job.spec.kind.one_per_machine or job.spec.purchase is Purchase.RESERVED:
        return False
    if holder.spec.kind.one_per_machine:
        return True
    if job.spec.priority != holder.spec.priority:
        return job.spec.priority < holder.spec.priority
    if (own := job.job.booking) and (own.since, job.job.arrival) < (booking.since, holder.job.arrival):
        return False
    if job.key.namespace == holder.key.namespace:
        return job.job.arrival > holder.job.arrival
    return job.key.namespace in booking.behind


def claim_ceilings(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[ClaimCeiling]:
    """The claims that bind the job on these machines, once the occupants in `gone` have left."""
    limit = partial(_limit, cell, job.need, machines, gone)
    if job.spec.purchase is Purchase.RESERVED:
        namespace = job.key.namespace
        own = _of_tier(cell, lambda tier: tier.purchase is Purchase.RESERVED and tier.namespace == namespace)
        yield from limit(OWN_RESERVED, _slots(cell, namespace), own, inside=True)
    elif cell.reserving and job.spec.purchase is not Purchase.SPOT:
        external = _of_tier(cell, lambda tier: not _may_use_reserved(tier))
        yield from limit(RESERVED, _slots(cell, None), external)
    for holder in cell.booked.values():
        if (booking := holder.job.booking) and is_behind(job, holder, booking):
            allowance = Allowance(cell, holder.spec)
            if not (ends_in_time(cell, job, booking) or allowance.covers_all(Tier.of(job, job.job.version))):
                booked = _booked(cell, holder, booking)
                if given_up := own_rows(cell, job):
                    booked = booked.only(~np.isin(booked.rows, given_up))
                if cell.reserving and job.spec.purchase is Purchase.SPOT and holder.spec.purchase is not Purchase.SPOT:
                    # Reserved room is no use to the holder, so spot work may still borrow that.
                    lent, borrowers = _slots(cell, None), _of_tier(cell, _may_use_reserved)
                    yield from limit(BOOKED, lent.only(np.isin(lent.rows, booked.rows)), borrowers, inside=True)
                    booked = booked.only(~np.isin(booked.rows, lent.rows))
                staying = partial(_staying, cell, allowance, booking)
                newcomer = job if booking.start_s is None else None
                yield from limit(BOOKED, booked, staying, holder.need, newcomer=newcomer)


def under_claims(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[tuple[str, Machines]]:
    """The machines with only the room that the job may use, under one more claim each time."""
    for limit in claim_ceilings(cell, job, machines, gone):
        room = machines.room()
        room[limit.positions] = np.minimum(room[limit.positions], limit.room)
        yield limit.name, (machines := machines.with_room(room))


def usable(cell: Cell, job: JobState, machines: Machines, gone: Mask | None = None) -> Machines:
    if not (cell.booked or cell.reserving):
        return machines
    return [("", machines), *under_claims(cell, job, machines, gone)][-1][1]


def has_reserved_room(cell: Cell, namespace: str) -> Mask:
    """For every machine."""
    return np.isin(np.arange(len(cell.columns)), _slots(cell, namespace).rows)


def _limit(
    cell: Cell,
    need: Need,
    machines: Machines,
    gone: Mask | None,
    name: str,
    kept: _Kept,
    counts: Callable[[Rows], Mask],
    holders_need: Need | None = None,
    *,
    inside: bool = False,
    newcomer: JobState | None = None,
) -> Iterator[ClaimCeiling]:
    """Those that count must stay `inside` the room that is kept, or else outside it.

    For a booking whose start is unknown, `newcomer` is the job that asks.
    """
    if not len(kept.rows):
        return
    nearest = kept.rows.searchsorted(machines.rows).clip(max=len(kept.rows) - 1)
    if not len(positions := (kept.rows.take(nearest) == machines.rows).nonzero()[0]):
        return
    claimed, at = machines[positions], nearest.take(positions)
    ceiling, amounts = claimed.emptied(cell.columns, need).room(), kept.amounts.take(at, 0)
    if newcomer and holders_need and holders_need.devices:
        _claim_emptiest_devices(amounts[:, len(Dimension) :], cell.columns.gpu_free.take(claimed.rows, 0))
    if inside:  # only CPU, memory and devices are ever reserved
        amounts[:, Dimension.DISK : len(Dimension)] = ceiling[:, Dimension.DISK : len(Dimension)]
        ceiling[:, : amounts.shape[1]] = amounts
    else:
        ceiling[:, : amounts.shape[1]] -= amounts
    if holders_need and need.extras:
        ceiling[:, amounts.shape[1] :] -= kept.spots.take(at)[:, None] * need.extras_of(holders_need)
    places, groups = cell.occupants.on(claimed.rows)
    counted = counts(places) if gone is None else counts(places) & ~gone.take(places)
    places, groups = places[counted], groups[counted]
    room = ceiling - cell.occupants.held(places, groups, len(at), need)
    if newcomer:
        room[:, : len(Dimension)] += _sure_to_be_freed(cell, newcomer, places, groups, ceiling)
    yield ClaimCeiling(name, positions, room, counts)


def _claim_emptiest_devices(claimed: Ints, free: Ints) -> None:
    """Nobody knows which devices will come free first, so the claim is on those that are nearest to it now."""
    np.put_along_axis(claimed, np.argsort(-free, axis=1, kind="stable"), -np.sort(-claimed, axis=1), axis=1)


def _sure_to_be_freed(cell: Cell, job: JobState, places: Rows, groups: Rows, ceiling: Ints) -> Ints:
    """(machines, Dimension): the least that these occupants will have given up when a booked job can start.

    That job starts once what is left of them fits under the ceiling in every resource. An occupant that does not fit
    there alone is certain to go. Of the rest, the ceiling of one resource bounds how much of another can stay: if each
    holds at most 2 cores for each GPU, and 4 GPUs are left to them, then they keep at most 8 cores.
    """
    occupants, width, machines = cell.occupants, len(Dimension), len(ceiling)
    devices = slice(width, width + cell.columns.gpu_free.shape[1])

    def with_total_gpu(room: Ints) -> Ints:
        return np.column_stack((room[:, :width], room[:, devices].clip(0).sum(axis=1)))

    # Those that the job might evict are counted in full, since the search for victims adds up what each one frees.
    lower = occupants.among(places, lambda tier: tier.priority < job.spec.priority or takes_back(job.spec, tier))
    settled = ~lower & ~occupants.stopping().take(places)
    ends = occupants.table[ENDS_S].take(places) < NEVER
    lasting = occupants.held(places[settled & ~ends], groups[settled & ~ends], machines, job.need)
    left = (with_total_gpu(ceiling) - with_total_gpu(lasting)).clip(0)
    places, groups = places[settled & ends], groups[settled & ends]
    held = with_total_gpu(occupants.held(places, np.arange(len(places)), len(places), job.need))

    def summed(chosen: Mask) -> Ints:
        totals = np.zeros((machines, width), np.int64)
        np.add.at(totals, groups[chosen], held[chosen, :width])
        return totals

    may_stay = (held <= left.take(groups, 0)).all(axis=1)
    staying = summed(may_stay)
    for resource in (Dimension.CPU, Dimension.MEMORY, width):
        bounded, ratios = may_stay & (held[:, resource] > 0), np.zeros((machines, width))
        np.maximum.at(ratios, groups[bounded], held[bounded, :width] / held[bounded, resource, None])
        most = summed(may_stay & ~bounded) + np.ceil(ratios * left[:, resource, None])
        staying = np.minimum(staying, most).astype(np.int64)
    freed: Ints = summed(np.ones(len(places), np.bool_)) - staying
    return freed


def own_rows(cell: Cell, job: JobState) -> list[int]:
    """The machines that the job is leaving only to start again. No booking or offer takes that room from it."""
    if job.spec.gang:
        members = job.members()
        own = [] if any(each.stop and not each.stop.keeps_its_place for each in members) else members
        return [cell.row(each) for each in own + job.giving_way((), cell.now_s)]
    return [cell.row(each) for each in job.giving_way(job.by_task, cell.now_s)]


def _may_use_reserved(tier: Tier) -> bool:
    return tier.purchase in (Purchase.SPOT, Purchase.RESERVED)


def _of_tier(cell: Cell, test: Callable[[Tier], bool]) -> Callable[[Rows], Mask]:
    return partial(cell.occupants.among, test=test)


def _staying(cell: Cell, allowance: Allowance, booking: Booking, places: Rows) -> Mask:
    ended: Mask = cell.occupants.table[ENDS_S].take(places) <= (booking.start_s or 0)
    return ~(ended | _of_tier(cell, allowance.covers_all)(places))


def _kept(cell: Cell, spots: Iterable[tuple[BookedRoom, Need]]) -> _Kept:
    columns, width = cell.columns, len(Dimension) + cell.columns.gpu_free.shape[1]
    amounts: dict[int, Ints] = {}
    count: Counter[int] = Counter()
    for spot, need in spots:
        machine = cell.machines[spot.machine]
        row = amounts.setdefault(machine.number, np.zeros(width, np.int64))
        row[: len(Dimension)] += need.amounts
        for device in (device for device in spot.gpus if device < columns.gpus[machine.number]):
            row[len(Dimension) + device] += need.share_of(machine.spec.gpu_memory_bytes)
        count[machine.number] += 1
    rows = sorted(amounts)
    table = np.array([amounts[row] for row in rows], np.int64).reshape(len(rows), width)
    return _Kept(np.array(rows, np.intp), table, np.array([count[row] for row in rows], np.int64))


def _slots(cell: Cell, namespace: str | None) -> _Kept:
    """One namespace's reserved room, or everybody's."""

    def spots(tenant: Tenant) -> Iterator[tuple[BookedRoom, Need]]:
        for reservation, slots in zip(tenant.spec.reserved, tenant.record.reserved_room, strict=False):
            need = Need.of_resources(reservation.resources, production=True)
            yield from ((slot, need) for slot in slots)

    tenants = (tenant for name, tenant in cell.reserving.items() if namespace in (None, name))
    return cell.columns.derived(("slots", namespace), lambda: _kept(cell, (s for each in tenants for s in spots(each))))


def _booked(cell: Cell, holder: JobState, booking: Booking) -> _Kept:
    spots = ((spot, holder.need) for spot in booking.spots)
    return cell.columns.derived(("booked", holder.need, booking.spots), lambda: _kept(cell, spots))
