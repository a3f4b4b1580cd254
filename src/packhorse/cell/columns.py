"""Holds the machines as NumPy arrays, so that the scheduler can filter and score all of them at once."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from packhorse.cell.attributes import Attribute, Coded
from packhorse.cell.compiled import compiled
from packhorse.cell.loads import WIDTH, peaks, profile_of
from packhorse.cell.memo import Memo
from packhorse.cell.need import FIRM, WHOLE_DEVICE, Dimension, Need
from packhorse.model.attempt import Assignment
from packhorse.model.machine import Machine, MachineState

Ints = NDArray[np.int64]
Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

_Value = TypeVar("_Value", bound=Hashable)
_PORTS = int(Dimension.PORTS)
_MOST_CUSTOM_COLUMNS = 32  # bounds the memory that `custom_column` uses for its cache


class Columns:
    """The capacity, free room and state of every machine, as arrays that are indexed by `Machine.number`.

    That index is called the machine's *row*. A row is never deleted or given to another machine. The arrays are derived
    from the records, and `Cell.apply` keeps them in step. They are longer than `len(self)` so that they grow cheaply,
    and the spare rows are zero.

    Free room can be negative. That happens while a preempting task and its victims are both counted, and when charges
    have grown.
    """

    def __init__(self) -> None:
        self.machines: list[Machine] = []
        self.capacity: Ints = np.zeros((0, len(Dimension)), np.int64)  # by row and `Dimension`, as is `free`
        self.free: Ints = np.zeros((0, len(Dimension)), np.int64)
        self.disk_held: Ints = np.zeros(0, np.int64)  # taken by images, logs and idle volumes, and so not free
        self.memory_held: Ints = np.zeros(0, np.int64)  # a machine's `Loans.excess_bytes`, which is not free
        self.lent: Ints = np.zeros((0, 2), np.int64)  # CPU and memory: the tasks' charges minus their reservations
        self.above_requests: Ints = np.zeros((0, 2), np.int64)  # CPU and memory: how far charges exceed requests
        self.lending = False  # whether any task keeps less than its charge
        # The expected load of the active production tasks. See `loads.py`.
        self.profiles: Ints = np.zeros((0, 2, WIDTH), np.int64)  # the sum of the profiles of the tasks that have one
        self.profiled: Ints = np.zeros(0, np.int64)  # how many tasks have a profile
        self.peaks_apart: Ints = np.zeros((0, 2), np.int64)  # the sum of their own peaks, each up to its charge
        self.unprofiled: Ints = np.zeros((0, 2), np.int64)  # the sum of the other tasks' charges
        self.growth: Ints = np.zeros(0, np.int64)  # the sum of every task's `Need.growth_bytes`
        self.profiled_tasks = 0  # in the whole cell
        self.headroom = 1.0, 1.0  # for CPU and memory, the factor on the room that is kept above the hourly means
        self.tasks: Ints = np.zeros(0, np.int64)  # how many are live, apart from system tasks; 0 is an empty machine
        self.firm_below_production: Ints = np.zeros(0, np.int64)  # how many tasks of the lower bands cannot move
        self.gpus: Ints = np.zeros(0, np.int64)  # how many devices
        self.gpu_free: Ints = np.zeros((0, 0), np.int64)  # millionths, by row and device; 0 if there is no such device
        self.custom_free: dict[str, dict[int, int]] = {}  # by resource name and row; few machines have any
        self._custom_columns: dict[str, Ints] = {}  # the same as arrays, for the first few names that are asked for
        self.tasks_by_band = [0, 0]  # how many live tasks are below production, and how many are not
        self.ready: Mask = np.zeros(0, np.bool_)
        self.draining: Mask = np.zeros(0, np.bool_)
        self.cordoned: Mask = np.zeros(0, np.bool_)
        self.faulty: Mask = np.zeros(0, np.bool_)
        self.removed: Mask = np.zeros(0, np.bool_)
        self.lost: Mask = np.zeros(0, np.bool_)
        self.stamp: Ints = np.zeros(0, np.int64)  # the value of `changes` when the row last changed
        self.last_assignment: Ints = np.zeros(0, np.int64)  # the id of the latest assignment
        # A port's holders are counted, since a preempting task may be given a port that its victim still has.
        self.ports_taken: list[dict[int, int]] = []  # the number of holders, by row and port
        self.port_users: dict[int, dict[int, int]] = {}  # the same numbers, by port and row
        self._attributes: list[dict[str, str]] = []
        self.changes = 0  # rises whenever any row changes
        self.derived = Memo()  # caches what depends only on the machines' specs and taints, and on reserved room
        self._coded = Memo()  # unlike `derived`, it outlasts the arrival of a machine
        self.derived_from_state = Memo()  # caches what also depends on their state, such as which are ready or draining

    def __len__(self) -> int:
        return len(self.machines)

    def takes_work(self) -> Mask:
        """Return a mask of the machines that are ready, and neither draining, cordoned nor faulty."""
        return (self.ready & ~(self.draining | self.cordoned | self.faulty))[: len(self)]

    def shared(self, rows: Rows) -> Ints:
        """Return (rows, 2): the CPU and memory that each machine's profiled tasks save by not peaking together."""
        together = np.ceil(peaks(self.profiles.take(rows, 0), self.headroom)).astype(np.int64)
        saved: Ints = np.maximum(self.peaks_apart.take(rows, 0) - together, 0)
        return saved

    def copy(self) -> "Columns":
        """Return a copy on which tasks can be added and removed. It shares the machines and both caches."""
        twin = copy(self)
        for name, column in vars(self).items():
            if isinstance(column, np.ndarray):
                setattr(twin, name, column.copy())
        twin.tasks_by_band = self.tasks_by_band.copy()
        twin.ports_taken = [each.copy() for each in self.ports_taken]
        twin.port_users = {port: users.copy() for port, users in self.port_users.items()}
        twin.custom_free = {name: amounts.copy() for name, amounts in self.custom_free.items()}
        twin._custom_columns = {}
        return twin

    def put(self, machine: Machine) -> None:
        """Add or replace a machine.

        If its spec changes, the caller must `release` its assignments first, and `take` them again afterwards.
        """
        row, spec = machine.number, machine.spec
        if row == len(self.machines):
            self.machines.append(machine)
            self.ports_taken.append({})
            self._attributes.append({})
        elif self.machines[row].spec == spec:
            if (self.machines[row].all_taints, self.machines[row].bound_to) != (machine.all_taints, machine.bound_to):
                self.derived.clear()
                self._coded.clear()
            self._set_state(machine)
            return
        else:
            self._coded.clear()
        self._make_room(row + 1, spec.gpus)
        amounts = (spec.cpu_milli, spec.memory_bytes, spec.disk_bytes, spec.network_bps, len(spec.port_range))
        self.capacity[row] = self.free[row] = *amounts, spec.cpu_milli, spec.memory_bytes
        self.free[row, Dimension.MEMORY] -= self.memory_held[row]
        self.free[row, Dimension.DISK] -= self.disk_held[row]
        self.gpus[row] = spec.gpus
        self.gpu_free[row] = 0
        self.gpu_free[row, : spec.gpus] = WHOLE_DEVICE
        self._attributes[row] = spec.attributes()
        for amounts_by_row in self.custom_free.values():
            amounts_by_row.pop(row, None)
        for name, amount in spec.custom.items():
            self.custom_free.setdefault(name, {})[row] = amount
        self._custom_columns.clear()
        self.derived.clear()
        self._set_state(machine)

    def _set_state(self, machine: Machine) -> None:
        self.machines[machine.number] = machine
        self.ready[machine.number] = machine.state is MachineState.READY
        self.lost[machine.number] = machine.state is MachineState.LOST
        self.draining[machine.number] = machine.draining
        self.cordoned[machine.number] = machine.cordoned
        self.faulty[machine.number] = machine.is_faulty
        self.removed[machine.number] = machine.removed
        self.derived_from_state.clear()
        self._touch(machine.number)

    def set_disk_held(self, row: int, size_bytes: int) -> None:
        self.free[row, Dimension.DISK] -= size_bytes - self.disk_held[row]
        self.disk_held[row] = size_bytes
        self._touch(row)

    def set_memory_held(self, row: int, size_bytes: int) -> None:
        self.free[row, Dimension.MEMORY] -= size_bytes - self.memory_held[row]
        self.memory_held[row] = size_bytes
        self._touch(row)

    def set_headroom(self, cpu: float, memory: float) -> None:
        """Set the headroom in whole percents, since each change discards every cached score."""
        if (headroom := (round(cpu, 2), round(memory, 2))) != self.headroom:
            self.headroom = headroom
            self.changes += 1
            self.derived.clear()

    def hold(self, row: int, dimension: Dimension, more: int) -> None:
        """Take more room, or give some back, on behalf of no particular task."""
        self.free.data[row, dimension] -= more
        self._touch(row)

    def count_load(self, rows: Rows, need: Need, sign: int) -> None:
        """Add a task to each of these machines' expected load with a `sign` of +1, or remove it with -1."""
        if need.growth_bytes:
            np.add.at(self.growth, rows, sign * need.growth_bytes)
        firm = need.amounts[FIRM]
        if need.profiles:
            profile = sign * profile_of(need)
            for row in rows.tolist():
                self.profiles[row] += profile
            np.add.at(self.profiled, rows, sign)
            _add_to_rows(self.peaks_apart, rows, np.minimum([each.peak for each in need.profiles], firm), sign)
            self.profiled_tasks += sign * len(rows)
        elif need.production:
            _add_to_rows(self.unprofiled, rows, _as_array(firm), sign)
        if need.growth_bytes or need.profiles:
            self._touch(rows)

    def lend(self, row: int, held: Need, kept: Need) -> None:
        """Change the CPU and memory that a task counts for from `held` to `kept`, which may be more or less."""
        free, lent = self.free.data, self.lent.data
        for at in (0, 1):
            free[row, at] += (more := held.amounts[at] - kept.amounts[at])
            lent[row, at] += more
        self._touch(row)

    def _touch(self, rows: int | Rows) -> None:
        self.stamp[rows] = self.changes = self.changes + 1

    def take(self, rows: Rows, assignments: Sequence[Assignment], need: Need) -> None:
        """Subtract some assignments' resources, ports and devices from their machines' free room."""
        self._count(rows, assignments, need, -1)
        last = self.last_assignment.data
        for row, assignment in zip(rows.tolist(), assignments, strict=True):
            if assignment.id > last[row]:
                last[row] = assignment.id

    def release(self, rows: Rows, assignments: Sequence[Assignment], need: Need) -> None:
        """Give back what `take` subtracted."""
        self._count(rows, assignments, need, +1)

    def _count(self, rows: Rows, assignments: Sequence[Assignment], need: Need, sign: int) -> None:
        self.changes += 1
        is_firm = bool(need.amounts[Dimension.FIRM_MEMORY]) and not need.production
        counted = _as_array(need.amounts), sign, not need.system, is_firm
        _count_tasks(rows, *counted, self.free, self.tasks, self.firm_below_production, self.stamp, self.changes)
        self.tasks_by_band[need.production] -= sign * len(rows)
        if need.above_request:
            _add_to_rows(self.above_requests, rows, _as_array(tuple(need.above_request)), -sign)
        if need.custom or assignments[0].ports or assignments[0].gpus:
            for row, assignment in zip(rows.tolist(), assignments, strict=True):
                self._count_extras(row, assignment, need, sign)

    def _count_extras(self, row: int, assignment: Assignment, need: Need, sign: int) -> None:
        spec = self.machines[row].spec
        for name, amount in need.custom:
            by_row = self.custom_free.setdefault(name, {})
            by_row[row] = left = by_row.get(row, 0) + sign * amount
            if name in self._custom_columns:
                self._custom_columns[name].data[row] = left
        for port in assignment.ports:
            if spec.first_port <= port <= spec.last_port:  # a fixed port can also use up one of the dynamic range
                self.free.data[row, Dimension.PORTS] += sign
            taken, users = self.ports_taken[row], self.port_users.setdefault(port, {})
            taken[port] = users[row] = taken.get(port, 0) - sign
            if not taken[port]:
                del taken[port], users[row]
        for device in assignment.gpus:
            if device < spec.gpus:
                self.gpu_free[row, device] += sign * need.share_of(spec.gpu_memory_bytes)

    def custom_column(self, name: str) -> Ints:
        """Return how much of a custom resource each machine has free. Callers must not modify the array."""
        if (column := self._custom_columns.get(name)) is None:
            column, by_row = np.zeros(len(self), np.int64), self.custom_free.get(name, {})
            column[list(by_row)] = list(by_row.values())
            if len(self._custom_columns) < _MOST_CUSTOM_COLUMNS:
                self._custom_columns[name] = column
        return column

    def coded(self, key: Hashable, value_of: Callable[[Machine], _Value | None]) -> Coded[_Value]:
        """Return a value that follows from each machine's spec and taints. A new machine adds only its own row."""
        coded = self._coded(key, Coded[_Value])
        if len(coded.codes) < len(self):
            coded.extend(map(value_of, self.machines[len(coded.codes) :]))
        return coded

    def numbers(self, key: Hashable, number_of: Callable[[Machine], int]) -> Ints:
        """Return the same as `coded`, as an array. Callers must not modify it."""

        def compute() -> Ints:
            coded = self.coded(key, number_of)
            return np.array([0, *coded.values[1:]], np.int64).take(coded.codes)

        return self.derived(key, compute)

    def custom_declared(self, name: str) -> Ints:
        """Return each machine's capacity of a custom resource."""
        return self.numbers(("declared", name), lambda machine: machine.spec.custom.get(name, 0))

    def attribute(self, key: str) -> Attribute:
        return self.coded(("attribute", key), lambda machine: self._attributes[machine.number].get(key))

    def domains(self, key: str) -> Attribute:
        """Return `attribute(key)`, except that racks in different zones differ even if they share a name."""
        if key != "rack":
            return self.attribute(key)
        return self.coded("racks", lambda each: f"{each.spec.zone}\n{each.spec.rack}" if each.spec.rack else None)

    def _make_room(self, rows: int, devices: int) -> None:
        if devices > self.gpu_free.shape[1]:
            self.gpu_free = np.pad(self.gpu_free, ((0, 0), (0, devices - self.gpu_free.shape[1])))
        if rows > len(self.ready):
            for name, column in vars(self).items():
                if isinstance(column, np.ndarray):
                    setattr(
                        self,
                        name,
                        np.concatenate((column, np.zeros((rows, *column.shape[1:]), column.dtype))),
                    )


def one_row(row: int) -> Rows:
    return np.array([row], np.intp)


@lru_cache(1024)
def _as_array(amounts: tuple[int, ...]) -> Ints:
    return np.array(amounts, np.int64)


@compiled
def _add_to_rows(column: Ints, rows: Rows, amounts: Ints, sign: int) -> None:
    """Compute `np.add.at(column, rows, sign * amounts)`, which is slow for a few rows."""
    for row in rows:
        for at in range(len(amounts)):
            column[row, at] += sign * amounts[at]


@compiled
def _count_tasks(
    rows: Rows,
    amounts: Ints,
    sign: int,
    is_work: bool,
    is_firm: bool,
    free: Ints,
    tasks: Ints,
    firm: Ints,
    stamps: Ints,
    stamp: int,
) -> None:
    """Add a task's amounts to each row's free room, times `sign`, and count it out of the machine's tasks.

    Ports are left out, since not every port is from its machine's range.
    """
    for row in rows:
        for at in range(len(amounts)):
            free[row, at] += sign * amounts[at] * (at != _PORTS)
        tasks[row] -= sign * is_work
        firm[row] -= sign * is_firm
        stamps[row] = stamp
