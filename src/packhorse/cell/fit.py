"""The one definition of "fits", shared by the filters and the verifier."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from packhorse.cell.columns import Columns, Ints, Mask, Rows
from packhorse.cell.compiled import compiled
from packhorse.cell.need import DIMENSION_NAMES, WHOLE_DEVICE, Dimension, Need


class Machines(Struct):
    """A copy of some rows of the columns, as one kind of task sees them. Safe to try placements on."""

    rows: Rows
    capacity: Ints  # (machines, Dimension)
    free: Ints
    gpus: Ints
    gpu_free: Ints  # (machines, devices), in millionths of a device
    share: Ints  # what the task would take of each of its devices
    production_cpu: Ints  # the part of the used CPU that production holds
    last_assignment: Ints

    @classmethod
    def of(cls, columns: Columns, rows: Rows, need: Need) -> "Machines":
        return cls(
            rows,
            columns.capacity.take(rows, 0),
            columns.free.take(rows, 0),
            columns.gpus.take(rows),
            columns.gpu_free.take(rows, 0),
            _shares(columns, rows, need),
            columns.production_cpu.take(rows),
            columns.last_assignment.take(rows),
        )

    @classmethod
    def all(cls, columns: Columns, need: Need) -> "Machines":
        """Every machine, as views of the columns: for reading only, until rows are taken from it."""
        rows = columns.derived("rows", lambda: np.arange(len(columns)))
        whole = cls(
            rows,
            columns.capacity,
            columns.free,
            columns.gpus,
            columns.gpu_free,
            _shares(columns, rows, need),
            columns.production_cpu,
            columns.last_assignment,
        )
        return whole[: len(rows)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice | Rows) -> "Machines":
        if isinstance(part, slice):
            return Machines(*[column[part] for column in structs.astuple(self)])
        return Machines(*[column.take(part, 0) for column in structs.astuple(self)])


def filled(length: int, value: int) -> Ints:
    """`np.full`, at a third of its cost."""
    array = np.empty(length, np.int64)
    array.fill(value)
    return array


def _shares(columns: Columns, rows: Rows, need: Need) -> Ints:
    if not need.device_memory_bytes:
        return filled(len(rows), need.device_share)

    def on_each_machine() -> Ints:
        return np.array([need.share_of(machine.spec.gpu_memory_bytes) for machine in columns.machines], np.int64)

    return columns.derived(("share", need.device_share, need.device_memory_bytes), on_each_machine).take(rows)


class Bound(NamedTuple):
    """How many more such tasks one resource or rule lets each machine take."""

    name: str
    room: Ints | Mask  # a mask admits any number of tasks, or none
    detail: str = ""
    needs: int | None = None
    offered: Ints | None = None


def bounds(columns: Columns, machines: Machines, need: Need, *, empty: bool = False) -> Iterator[Bound]:
    """One bound for each resource that the task needs. It fits where all have room.

    With `empty`, the bounds are those that the machines would have with nothing on them.
    """
    if empty:
        present = np.arange(machines.gpu_free.shape[1]) < machines.gpus[:, None]
        machines = structs.replace(machines, free=machines.capacity, gpu_free=present * np.int64(WHOLE_DEVICE))
    for dimension, amount in enumerate(need.amounts[: Dimension.PORTS]):
        if amount:
            free = machines.free[:, dimension]
            yield Bound(DIMENSION_NAMES[dimension], free // amount, needs=amount, offered=free)
    if need.devices:
        yield _devices(columns, machines, need)
    for name, amount in need.custom:
        free = _custom(columns, machines.rows, name, empty=empty)
        yield Bound("custom", free // amount, name, amount, free)
    for port in () if empty else need.host_ports:
        unused = np.isin(machines.rows, list(columns.port_users.get(port, ())), invert=True)
        yield Bound("host_port", unused.astype(np.int64), str(port))
    if wanted := need.amounts[Dimension.PORTS]:
        free = machines.free[:, Dimension.PORTS] - _fixed_ports_in_range(columns, machines.rows, need)
        yield Bound("ports", free // wanted, needs=wanted, offered=free)


@compiled
def _count_shares(gpu_free: Ints, share: Ints, shares: Ints, largest: Ints) -> None:
    """For each machine: how many shares its devices hold, none split over two, and its largest gap."""
    for m in range(len(gpu_free)):
        shares[m] = largest[m] = 0
        for gap in gpu_free[m]:
            if gap >= share[m]:
                shares[m] += np.uint32(gap) // np.uint32(share[m])
            largest[m] = max(largest[m], gap)


def _devices(columns: Columns, machines: Machines, need: Need) -> Bound:
    shares, largest = np.empty((2, len(machines)), np.int64)
    _count_shares(machines.gpu_free, machines.share, shares, largest)
    if need.device_share == WHOLE_DEVICE:
        return Bound("gpu", shares // need.devices, needs=need.devices * WHOLE_DEVICE, offered=shares * WHOLE_DEVICE)
    if need.device_memory_bytes:
        sizes = columns.derived(
            "device sizes", lambda: np.array([each.spec.gpu_memory_bytes for each in columns.machines])
        )
        offered = (largest / WHOLE_DEVICE * sizes.take(machines.rows)).astype(np.int64)
        if (offered[shares == 0] < need.device_memory_bytes).all():  # otherwise the share is what is short
            return Bound("gpu_memory", shares, needs=need.device_memory_bytes, offered=offered)
    return Bound("gpu", shares, needs=need.device_share, offered=largest)


def _fixed_ports_in_range(columns: Columns, rows: Rows, need: Need) -> Ints | int:
    def on_each_machine() -> Ints:
        ranges = (machine.spec.port_range for machine in columns.machines)
        return np.array([sum(port in each for port in need.host_ports) for each in ranges], np.int64)

    return columns.derived(("fixed ports", need.host_ports), on_each_machine).take(rows) if need.host_ports else 0


def _custom(columns: Columns, rows: Rows, name: str, *, empty: bool) -> Ints:
    amounts, by_row = np.zeros(len(columns), np.int64), columns.custom_free.get(name, {})
    amounts[list(by_row)] = (
        [columns.machines[row].spec.custom.get(name, 0) for row in by_row] if empty else list(by_row.values())
    )
    return amounts.take(rows)


def fits_when_empty(columns: Columns, need: Need) -> Mask:
    """For every machine. It is worked out once for each kind of hardware."""

    def kinds() -> tuple[Rows, Rows]:
        specs = [machine.spec for machine in columns.machines]
        rest = [(each.gpus, each.gpu_memory_bytes, each.first_port, *each.custom.items()) for each in specs]
        first_of_kind: dict[object, int] = {}
        examples = [
            first_of_kind.setdefault((*amounts, *others), row)
            for row, (amounts, others) in enumerate(zip(columns.capacity.tolist(), rest, strict=False))
        ]
        return np.unique(np.array(examples, np.intp), return_inverse=True)

    examples, kind_of_row = columns.derived("kinds", kinds)
    fits = np.ones(len(examples), np.bool_)
    for bound in bounds(columns, Machines.of(columns, examples, need), need, empty=True):
        fits &= bound.room > 0
    return fits.take(kind_of_row)
