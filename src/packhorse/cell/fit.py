"""Decides whether a task fits in a machine's free room. The filters and the verifier share this one definition."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.need import DIMENSION_NAMES, FIRM, WHOLE_DEVICE, Dimension, Need
from packhorse.model.machine import Machine

UNBOUNDED = 2**31  # a number of tasks that stands for no limit


class Machines(Struct):
    """Some rows of the columns, as they look to tasks with one `Need`. Every array has one entry for each machine.

    The arrays from `of` are copies, so placements can be tried on them without changing the cell.
    """

    rows: Rows  # each machine's row in the columns
    capacity: Ints  # (machines, Dimension)
    free: Ints  # (machines, Dimension)
    gpus: Ints  # how many devices each has
    gpu_free: Ints  # (machines, devices), in millionths of a device
    extras: Ints  # (machines, Need.extras): what is free of the task's custom resources and fixed ports
    share: Ints  # the millionths that the task would take of each of its devices
    last_assignment: Ints  # the id of each machine's latest assignment
    tasks: Ints  # how many tasks each has, apart from system tasks

    @classmethod
    def of(cls, columns: Columns, rows: Rows, need: Need) -> "Machines":
        return cls(
            rows,
            columns.capacity.take(rows, 0),
            _free(columns, need).take(rows, 0),
            columns.gpus.take(rows),
            columns.gpu_free.take(rows, 0),
            _extras(columns, rows, need),
            _shares(columns, rows, need),
            columns.last_assignment.take(rows),
            columns.tasks.take(rows),
        )

    @classmethod
    def all(cls, columns: Columns, need: Need) -> "Machines":
        """Return every machine, as views of the columns.

        They must not be modified, but indexing by rows copies them.
        """
        rows = columns.derived("rows", lambda: np.arange(len(columns)))
        whole = cls(
            rows,
            columns.capacity,
            _free(columns, need),
            columns.gpus,
            columns.gpu_free,
            _extras(columns, rows, need),
            _shares(columns, rows, need),
            columns.last_assignment,
            columns.tasks,
        )
        return whole[: len(rows)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice | Rows) -> "Machines":
        if isinstance(part, slice):
            return Machines(*[column[part] for column in structs.astuple(self)])
        return Machines(*[column.take(part, 0) for column in structs.astuple(self)])

    def room(self) -> Ints:
        """Return all that is free as one array, with columns for the dimensions, then the devices, then the extras."""
        return np.concatenate((self.free, self.gpu_free, self.extras), axis=1)

    def with_room(self, room: Ints) -> "Machines":
        """Return these machines with other free room, which is laid out as `room` returns it."""
        devices, extras = len(Dimension), len(Dimension) + self.gpu_free.shape[1]
        free, gpu_free = room[:, :devices].copy(), room[:, devices:extras].copy()
        return structs.replace(self, free=free, gpu_free=gpu_free, extras=room[:, extras:].copy())

    def firm_up(self) -> None:
        """Stop counting lent CPU and memory as free. Production is scored that way, unless it `fits_by_peak`."""
        np.minimum(self.free[:, : Dimension.DISK], self.free[:, FIRM], out=self.free[:, : Dimension.DISK])

    def emptied(self, columns: Columns, need: Need) -> "Machines":
        """Return these machines as they would be with no tasks on them."""
        present = np.arange(self.gpu_free.shape[1]) < self.gpus[:, None]
        extras = _extras(columns, self.rows, need, empty=True)
        return structs.replace(self, free=self.capacity, gpu_free=present * np.int64(WHOLE_DEVICE), extras=extras)


def filled(length: int, value: int) -> Ints:
    """Return the same as `np.full`, at a third of the cost."""
    array = np.empty(length, np.int64)
    array.fill(value)
    return array


def _free(columns: Columns, need: Need) -> Ints:
    """Return the free room as this task sees it.

    Reserved room is guaranteed, so for reserved work, what other tasks are charged above their requests counts as free.
    """
    if not need.reserved:
        return columns.free
    free = columns.free.copy()
    free[:, : Dimension.DISK] += columns.above_requests
    free[:, FIRM] += columns.above_requests
    return free


def _shares(columns: Columns, rows: Rows, need: Need) -> Ints:
    if not need.device_memory_bytes:
        return filled(len(rows), need.device_share)
    key = "share", need.device_share, need.device_memory_bytes
    return columns.numbers(key, lambda machine: need.share_of(machine.spec.gpu_memory_bytes)).take(rows)


class FitLimit(NamedTuple):
    """How many more such tasks one resource or rule lets each machine take."""

    name: str  # the filter's name, as a decision records it
    room: Ints | Mask  # a mask allows either any number of tasks or none
    detail: str = ""  # which rule or custom resource it is
    needs: int | None = None  # for a resource, how much one task needs
    offered: Ints | None = None  # for a resource, how much each machine has free


def bounds(columns: Columns, machines: Machines, need: Need) -> Iterator[FitLimit]:
    """Yield one limit for each resource that the task needs. The task fits on a machine where all of them have room."""
    for dimension, amount in enumerate(need.amounts[: Dimension.PORTS]):
        if amount:
            free = machines.free[:, dimension]
            # The firm amount can be the smaller only while something is lent.
            if columns.lending and dimension < Dimension.DISK and need.amounts[Dimension.FIRM_CPU + dimension]:
                free = firm_room(columns, machines, need, dimension)
            yield FitLimit(DIMENSION_NAMES[dimension], free // amount, needs=amount, offered=free)
    if need.devices:
        yield _devices(columns, machines, need)
    for at, (name, amount) in enumerate(need.custom):
        yield FitLimit("custom", machines.extras[:, at] // amount, name, amount, machines.extras[:, at])
    for at, port in enumerate(need.host_ports, len(need.custom)):
        yield FitLimit("host_port", machines.extras[:, at], str(port))
    if wanted := need.amounts[Dimension.PORTS]:
        free = machines.free[:, Dimension.PORTS] - _fixed_ports_in_range(columns, machines.rows, need)
        yield FitLimit("ports", free // wanted, needs=wanted, offered=free)


def firm_room(columns: Columns, machines: Machines, need: Need, dimension: int) -> Ints:
    """Return the free CPU or memory for a task that must not rely on what other tasks may take back.

    Production may also have the room that measured tasks save by not peaking together. For a task that `fits_by_peak`,
    the headroom filter decides instead, since its own peaks may come at other hours. That filter knows only production,
    so it does not suffice on a machine where a task of a lower band cannot move.
    """
    free, firm, rows = machines.free[:, dimension], machines.free[:, Dimension.FIRM_CPU + dimension], machines.rows
    if need.fits_by_peak:
        firm = np.where(columns.firm_below_production.take(rows), firm, free)
    if need.production and columns.profiled_tasks:
        short = np.flatnonzero((firm < free) & (columns.profiled.take(rows) > 0))
        firm = firm.copy()
        firm[short] += columns.shared(rows.take(short))[:, dimension]
    usable: Ints = np.minimum(free, firm)
    return usable


def room_for(columns: Columns, machines: Machines, need: Need) -> Ints:
    """Return how many such tasks each machine's free resources would hold."""
    room = filled(len(machines), UNBOUNDED)
    for bound in bounds(columns, machines, need):
        np.minimum(room, bound.room, out=room)
    return np.maximum(room, 0)


@compiled
def _count_shares(gpu_free: Ints, share: Ints, shares: Ints, largest: Ints) -> None:
    """For each machine, write how many shares its devices hold, and the most that is free on one device.

    A share cannot be split over two devices.
    """
    for m in range(len(gpu_free)):
        shares[m] = largest[m] = 0
        for gap in gpu_free[m]:
            if gap >= share[m]:
                shares[m] += np.uint32(gap) // np.uint32(share[m])
            largest[m] = max(largest[m], gap)


def _devices(columns: Columns, machines: Machines, need: Need) -> FitLimit:
    shares, largest = np.empty((2, len(machines)), np.int64)
    _count_shares(machines.gpu_free, machines.share, shares, largest)
    if need.device_share == WHOLE_DEVICE:
        return FitLimit("gpu", shares // need.devices, needs=need.devices * WHOLE_DEVICE, offered=shares * WHOLE_DEVICE)
    if need.device_memory_bytes:
        sizes = columns.numbers("device sizes", lambda machine: machine.spec.gpu_memory_bytes)
        offered = (largest / WHOLE_DEVICE * sizes.take(machines.rows)).astype(np.int64)
        if (offered[shares == 0] < need.device_memory_bytes).all():  # otherwise it is the share that does not fit
            return FitLimit("gpu_memory", shares, needs=need.device_memory_bytes, offered=offered)
    return FitLimit("gpu", shares, needs=need.device_share, offered=largest)


def _fixed_ports_in_range(columns: Columns, rows: Rows, need: Need) -> Ints | int:
    def in_range(machine: Machine) -> int:
        return sum(port in machine.spec.port_range for port in need.host_ports)

    return columns.numbers(("fixed ports", need.host_ports), in_range).take(rows) if need.host_ports else 0


def _extras(columns: Columns, rows: Rows, need: Need, *, empty: bool = False) -> Ints:
    if not (need.custom or need.host_ports):
        return np.empty((len(rows), 0), np.int64)
    free = np.zeros((len(columns), need.extras), np.int64)
    for at, (name, _) in enumerate(need.custom):
        free[:, at] = columns.custom_declared(name) if empty else columns.custom_column(name)
    for at, port in enumerate(need.host_ports, len(need.custom)):
        holders = {} if empty else columns.port_users.get(port, {})
        free[:, at] = 1
        free[list(holders), at] = [1 - each for each in holders.values()]
    return free.take(rows, 0)


def fits_when_empty(columns: Columns, need: Need) -> Mask:
    """Return a mask of the machines that would hold the task if they were empty.

    The answer is worked out once for each kind of hardware.
    """
    kinds = columns.coded("kinds", _hardware)
    examples = Machines.of(columns, np.array(kinds.first_rows[1:], np.intp), need)
    fits: Mask = room_for(columns, examples.emptied(columns, need), need) > 0
    return fits.take(kinds.codes - 1)


def _hardware(machine: Machine) -> tuple[object, ...]:
    spec = machine.spec
    amounts = spec.cpu_milli, spec.memory_bytes, spec.disk_bytes, spec.network_bps, spec.gpus, spec.gpu_memory_bytes
    return *amounts, spec.first_port, spec.last_port, *spec.custom.items()
