"""Claims on free room: room that is reserved for a namespace, or booked for a blocked job.

A claim does not subtract from a machine's free room. It puts a *ceiling* on the total that certain tasks may hold
there: the machine's capacity less the claimed amount. A new task that the claim binds must fit under that ceiling
together with the occupants that count towards it.

A task that will be out of the way when the room is wanted is not bound and does not count. That allows backfill. Spot
work may borrow reserved room. Any task may use booked room if it will end before the booking starts, or if the
booking's holder is sure to be able to preempt it.

For reserved work the ceiling works the other way round: the work must stay inside its namespace's reserved room.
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
from packhorse.cell.need import FIRM, Dimension, Need
from packhorse.cell.occupants import ENDS_S, NEVER, Tier
from packhorse.cell.tenant import Tenant
from packhorse.model.job import BookedRoom, Booking, Purchase
from packhorse.scheduler.allowance import PreemptionAllowance, takes_back

BOOKED, RESERVED, OWN_RESERVED = "booked", "reserved", "own_reserved"


class ClaimCeiling(NamedTuple):
    """The limit that one claim puts on a job, on some machines."""

    name: str
    positions: Rows  # of the machines that the claim is on
    room: Ints  # what is left under the ceiling, laid out like `Machines.room`
    counts: Callable[[Rows], Mask]  # given occupants' places, says which of them count towards the ceiling


class _ClaimedRoom(NamedTuple):
    """The room that a claim holds, summed by machine."""

    rows: Rows  # ascending
    amounts: Ints  # (machines, dimensions + devices)
    spots: Ints  # how many tasks' room is claimed on each machine

    def only(self, chosen: Mask) -> "_ClaimedRoom":
        return _ClaimedRoom(*(column[chosen] for column in self))


def ends_in_time(cell: Cell, job: JobState, booking: Booking) -> bool:
    """Return whether a task of the job that was placed now is sure to end before the booking starts."""
    stay_s = job.spec.longest_stay_s()
    return stay_s is not None and booking.start_s is not None and cell.now_s + stay_s <= booking.start_s


def is_behind(job: JobState, holder: JobState, booking: Booking) -> bool:
    """Return whether the job must respect the holder's booking.

    Between two bookings of the same priority, the later gives way, so that they cannot keep each other waiting.
    """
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
    """Yield the claims that bind the job on these machines, once the occupants in `gone` have left."""
    ceiling_of = partial(_ceiling, cell, job.need, machines, gone)
    if job.spec.purchase is Purchase.RESERVED:
        namespace = job.key.namespace
        own = _of_tier(cell, lambda tier: tier.purchase is Purchase.RESERVED and tier.namespace == namespace)
        yield from ceiling_of(OWN_RESERVED, _reserved_room(cell, namespace), own, inside=True)
    elif cell.reserving and job.spec.purchase is not Purchase.SPOT:
        unreserved = _of_tier(cell, lambda tier: not _may_use_reserved(tier))
        yield from ceiling_of(RESERVED, _reserved_room(cell, None), unreserved)
    for holder in cell.booked.values():
        if (booking := holder.job.booking) and is_behind(job, holder, booking):
            allowance = PreemptionAllowance(cell, holder.spec)
            if not (ends_in_time(cell, job, booking) or allowance.covers_all(Tier.of(job, job.job.version))):
                booked = _booked_room(cell, holder, booking)
                if given_up := own_rows(cell, job):
                    booked = booked.only(~np.isin(booked.rows, given_up))
                if cell.reserving and job.spec.purchase is Purchase.SPOT and holder.spec.purchase is not Purchase.SPOT:
                    # Reserved room is no use to the holder, so spot work may still borrow that.
                    lent, borrowers = _reserved_room(cell, None), _of_tier(cell, _may_use_reserved)
                    yield from ceiling_of(BOOKED, lent.only(np.isin(lent.rows, booked.rows)), borrowers, inside=True)
                    booked = booked.only(~np.isin(booked.rows, lent.rows))
                staying = partial(_staying, cell, allowance, booking)
                newcomer = job if booking.start_s is None else None
                yield from ceiling_of(BOOKED, booked, staying, holder.need, newcomer=newcomer)


def under_claims(cell: Cell, job: JobState, machines: Machines, gone: Mask | None) -> Iterator[tuple[str, Machines]]:
    """Apply the claims one after another. Yield each claim's name, and the machines with the room that is left."""
    for ceiling in claim_ceilings(cell, job, machines, gone):
        room = machines.room()
        room[ceiling.positions] = np.minimum(room[ceiling.positions], ceiling.room)
        yield ceiling.name, (machines := machines.with_room(room))


def usable(cell: Cell, job: JobState, machines: Machines, gone: Mask | None = None) -> Machines:
    """Return the machines with only the room that no claim keeps from the job."""
    if not (cell.booked or cell.reserving):
        return machines
    return [("", machines), *under_claims(cell, job, machines, gone)][-1][1]


def has_reserved_room(cell: Cell, namespace: str) -> Mask:
    """Return a mask of the machines on which the namespace has reserved room."""
    return np.isin(np.arange(len(cell.columns)), _reserved_room(cell, namespace).rows)


def _ceiling(
    cell: Cell,
    need: Need,
    machines: Machines,
    gone: Mask | None,
    name: str,
    claim: _ClaimedRoom,
    counts: Callable[[Rows], Mask],
    holders_need: Need | None = None,
    *,
    inside: bool = False,
    newcomer: JobState | None = None,
) -> Iterator[ClaimCeiling]:
    """Yield the ceiling that a claim puts on these machines, unless the claim is on none of them.

    The occupants that `counts` selects must stay outside the claimed room, or within it if `inside` is set. For a
    booking whose start time is unknown, `newcomer` is the job that wants to be placed.
    """
    if not len(claim.rows):
        return
    # Match the machines with the claim's sorted rows. `positions` indexes the machines, and `at` the claim.
    nearest = claim.rows.searchsorted(machines.rows).clip(max=len(claim.rows) - 1)
    if not len(positions := (claim.rows.take(nearest) == machines.rows).nonzero()[0]):
        return
    claimed, at = machines[positions], nearest.take(positions)
    ceiling, amounts = claimed.emptied(cell.columns, need).room(), claim.amounts.take(at, 0)
    if newcomer and holders_need and holders_need.devices:
        _claim_emptiest_devices(amounts[:, len(Dimension) :], cell.columns.gpu_free.take(claimed.rows, 0))
    if inside:  # only CPU, memory and devices are ever reserved
        amounts[:, Dimension.DISK : len(Dimension)] = ceiling[:, Dimension.DISK : len(Dimension)]
        ceiling[:, : amounts.shape[1]] = amounts
    else:
        ceiling[:, : amounts.shape[1]] -= amounts
    if holders_need and need.extras:
        ceiling[:, amounts.shape[1] :] -= claim.spots.take(at)[:, None] * need.extras_of(holders_need)
    places, groups = cell.occupants.on(claimed.rows)
    counted = counts(places) if gone is None else counts(places) & ~gone.take(places)
    places, groups = places[counted], groups[counted]
    room = ceiling - cell.occupants.held(places, groups, len(at), need)
    if newcomer:
        room[:, : len(Dimension)] += _sure_to_be_freed(cell, newcomer, places, groups, ceiling)
    if need.fits_by_peak:  # the claim's holder may need firm room
        np.minimum(room[:, : Dimension.DISK], room[:, FIRM], out=room[:, : Dimension.DISK])
    yield ClaimCeiling(name, positions, room, counts)


def _claim_emptiest_devices(claimed: Ints, free: Ints) -> None:
    """Move each machine's claim to its emptiest GPUs, since it is not known which GPUs will come free first."""
    np.put_along_axis(claimed, np.argsort(-free, axis=1, kind="stable"), -np.sort(-claimed, axis=1), axis=1)


def _sure_to_be_freed(cell: Cell, job: JobState, places: Rows, groups: Rows, ceiling: Ints) -> Ints:
    """Return the least that these occupants will have freed when a booked job can start, as (machines, Dimension).

    A newcomer may take that much without delaying the booked job. The booked job starts once the remaining occupants
    fit under the ceiling in every resource. So an occupant that does not fit there alone is certain to have gone. For
    the rest, the ceiling of one resource bounds how much of another can stay. If each holds at most 2 cores per GPU,
    and 4 GPUs are left to them, then they keep at most 8 cores.
    """
    occupants, width, machines = cell.occupants, len(Dimension), len(ceiling)
    devices = slice(width, width + cell.columns.gpu_free.shape[1])

    def with_total_gpu(room: Ints) -> Ints:
        return np.column_stack((room[:, :width], room[:, devices].clip(0).sum(axis=1)))

    # Occupants that the job might evict get no discount, because the victim search adds up what each one frees.
    lower = occupants.among(places, lambda tier: tier.priority < job.spec.priority or takes_back(job.spec, tier))
    settled = ~lower & ~occupants.stopping().take(places)
    ends = occupants.table[ENDS_S].take(places) < NEVER
    lasting = occupants.held(places[settled & ~ends], groups[settled & ~ends], machines, job.need)
    # (machines, Dimension + 1): the room under the ceiling that is left for the occupants that will end.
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
        # For each machine, the most of every dimension that any occupant holds per unit of this resource.
        bounded, ratios = may_stay & (held[:, resource] > 0), np.zeros((machines, width))
        np.maximum.at(ratios, groups[bounded], held[bounded, :width] / held[bounded, resource, None])
        most = summed(may_stay & ~bounded) + np.ceil(ratios * left[:, resource, None])
        staying = np.minimum(staying, most).astype(np.int64)
    freed: Ints = summed(np.ones(len(places), np.bool_)) - staying
    return freed


def own_rows(cell: Cell, job: JobState) -> list[int]:
    """Return the machines that the job is vacating only to start again. No booking or offer takes that room from it."""
    if job.spec.gang:
        members = job.members()
        own = [] if any(each.stop and not each.stop.keeps_its_place for each in members) else members
        return [cell.row(each) for each in own + job.giving_way((), cell.now_s)]
    return [cell.row(each) for each in job.giving_way(job.by_task, cell.now_s)]


def _may_use_reserved(tier: Tier) -> bool:
    return tier.purchase in (Purchase.SPOT, Purchase.RESERVED)


def _of_tier(cell: Cell, test: Callable[[Tier], bool]) -> Callable[[Rows], Mask]:
    return partial(cell.occupants.among, test=test)


def _staying(cell: Cell, allowance: PreemptionAllowance, booking: Booking, places: Rows) -> Mask:
    """Return which of these occupants may still be in the way when the booking starts."""
    ended: Mask = cell.occupants.table[ENDS_S].take(places) <= (booking.start_s or 0)
    return ~(ended | _of_tier(cell, allowance.covers_all)(places))


def _sum_by_machine(cell: Cell, spots: Iterable[tuple[BookedRoom, Need]]) -> _ClaimedRoom:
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
    return _ClaimedRoom(np.array(rows, np.intp), table, np.array([count[row] for row in rows], np.int64))


def _reserved_room(cell: Cell, namespace: str | None) -> _ClaimedRoom:
    """Return one namespace's reserved room, or that of all namespaces if `namespace` is None."""

    def spots(tenant: Tenant) -> Iterator[tuple[BookedRoom, Need]]:
        for reservation, slots in zip(tenant.spec.reserved, tenant.record.reserved_room, strict=False):
            need = Need.of_resources(reservation.resources, production=True)
            yield from ((slot, need) for slot in slots)

    tenants = (tenant for name, tenant in cell.reserving.items() if namespace in (None, name))
    return cell.columns.derived(
        ("slots", namespace), lambda: _sum_by_machine(cell, (s for each in tenants for s in spots(each)))
    )


def _booked_room(cell: Cell, holder: JobState, booking: Booking) -> _ClaimedRoom:
    spots = ((spot, holder.need) for spot in booking.spots)
    return cell.columns.derived(("booked", holder.need, booking.spots), lambda: _sum_by_machine(cell, spots))
