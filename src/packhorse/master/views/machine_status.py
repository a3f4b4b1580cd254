"""Describes machines for the API."""

from collections.abc import Container

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.loads import peaks
from packhorse.cell.memo import Memo
from packhorse.cell.need import FIRM, WHOLE_DEVICE, Dimension
from packhorse.master.views.cell_usage import used_on
from packhorse.master.views.rollout_text import drain_blockers
from packhorse.model.instants import as_datetime, format_instant
from packhorse.model.machine import Machine, MachineState
from packhorse.model.names import some
from packhorse.model.quantities import WHOLE_GPU_MILLI, count
from packhorse.model.viewer import Viewer
from packhorse.scheduler.rebalance.load_factor import TOLERANCE
from packhorse.scheduler.stranding import stranded
from packhorse.wire import api

_OLD_AGENT = "it cannot keep namespaces apart, so its tasks can reach every namespace: its agent needs an upgrade"
_MIXED = "it still runs tasks of several namespaces, and each can reach whatever the others can; drain it"
_OVERFULL = (
    "its tasks are charged more than it has, since their use has grown or it offers less; "
    "see `packhorse rebalance`, or drain it"
)
_SUSPECT = "it has quickly failed several jobs in a row, so it gets new tasks only when no other machine fits"
_FLAPPING = "it keeps going away, so it gets new tasks only when no other machine fits"


def _amounts(row: list[int], gpu_milli: int) -> api.Amounts:
    return api.Amounts(
        cpu_milli=row[0], memory_bytes=row[1], disk_bytes=row[2], network_bps=row[3], gpu_milli=gpu_milli
    )


def is_overfull(cell: Cell, machine: Machine) -> bool:
    """Return whether a machine's tasks are charged more than it has, and none of them is leaving.

    On a machine with loans, CPU and memory do not count. The lower bands are expected to be short there when lenders
    take their room back. Measured production may use lent room too, so there it is the expected peak that must fit.
    """
    free = cell.columns.free[machine.number].tolist()
    free[Dimension.DISK] += cell.columns.disk_held.item(machine.number)
    if cell.columns.profiled[row := machine.number] and machine.name in cell.loans:
        expected = peaks(cell.columns.profiles[row], cell.columns.headroom) + cell.columns.unprofiled[row]
        free[FIRM] = np.maximum(free[FIRM], TOLERANCE * cell.columns.capacity[row, FIRM] - expected).tolist()
    promised = free[Dimension.DISK :] if machine.name in cell.loans else free
    return min(promised) < 0 and all(each.active for each in cell.residents[machine.name].values())


def fault_texts(cell: Cell, machine: Machine) -> list[str]:
    if not (quarantine := machine.quarantine):
        return list(machine.spec.faults)
    until = format_instant(round(cell.wall_time(quarantine.until_s)))
    why = f"it quickly failed {count(quarantine.failures, 'attempt')} of work that does well on other machines"
    return [*machine.spec.faults, f"{why}; it is tried again at {until}"]


def _unrecorded_volumes(cell: Cell, machine: Machine) -> list[str]:
    known = cell.volumes.get(machine.name, {})
    if not (ids := [str(each) for each in cell.locality.of(machine.number).volumes if each not in known]):
        return []
    return [f"its agent's `volumes` folder has data that no task can be given, and that is never deleted: {some(ids)}"]


def _has_tasks_from_before_binding(cell: Cell, machine: Machine) -> bool:
    tasks = cell.residents[machine.name].values() if machine.spec.one_namespace else ()
    return any(each.job.namespace != machine.only_for and not each.lease for each in tasks)


def _status(
    cell: Cell, machine: Machine, connected: Container[str], unusable: list[int], viewer: Viewer, memo: Memo
) -> api.MachineStatus:
    spec = machine.spec
    row = machine.number
    columns = cell.columns
    room = columns.free[row].clip(0).tolist()
    firm = columns.free[row, FIRM] + (columns.shared(np.array([row]))[0] if columns.profiled[row] else 0)
    devices = [max(free, 0) * WHOLE_GPU_MILLI // WHOLE_DEVICE for free in columns.gpu_free[row, : spec.gpus].tolist()]
    is_quiet = machine.unresponsive and machine.state is MachineState.READY
    spared = cell.observed.mass_silence is not None and machine.state is MachineState.UNREACHABLE
    return api.MachineStatus(
        name=spec.name,
        state=machine.state.value,
        connected=spec.name in connected,
        address=spec.address,
        region=spec.region,
        zone=spec.zone,
        rack=spec.rack,
        arch=spec.arch,
        os=spec.os,
        labels=spec.labels,
        capacity=_amounts(columns.capacity[row].tolist(), spec.gpus * WHOLE_GPU_MILLI),
        free=_amounts(room, sum(devices)),
        free_for_production=api.Size(*map(min, room, firm.clip(0).tolist())),
        lent=api.Size(*columns.lent[row].tolist()),
        used=api.Size(*used_on(cell, machine)),
        stranded=_amounts(unusable, unusable[-1] * WHOLE_GPU_MILLI // WHOLE_DEVICE),
        custom_free={name: max(columns.custom_free[name][row], 0) for name in spec.custom},
        draining=machine.draining,
        taints=list(map(str, machine.all_taints)),
        dedicated_to=machine.only_for if not machine.only_for or viewer.sees(machine.only_for) else "another namespace",
        cordoned=machine.cordoned,
        drain_deadline=None if machine.drain_by is None else as_datetime(cell.wall_time(machine.drain_by)),
        drain_waits_for=drain_blockers(cell, machine, viewer, memo),
        gpu_model=spec.gpu_model,
        gpu_free_milli=devices,
        tasks=len(cell.residents[spec.name]),
        drivers=list(spec.drivers),
        runtimes=list(spec.runtimes),
        cached=len(cell.locality.of(row).cached),
        disk_held_bytes=cell.locality.of(row).disk_bytes,
        agent_version="" if machine.agentless else machine.agent.release,
        agent_protocol=None if machine.agentless else machine.agent.protocol,
        limits_enforced=spec.limits_enforced,
        isolated=spec.isolates,
        faults=(faults := fault_texts(cell, machine)),
        warnings=[
            *(f"it takes no tasks, as {each}" for each in faults),
            *spec.warnings,
            *[_OLD_AGENT] * (machine.agent.protocol < 2 and not machine.agentless),
            *[_MIXED] * _has_tasks_from_before_binding(cell, machine),
            *_unrecorded_volumes(cell, machine),
            *[_OVERFULL] * is_overfull(cell, machine),
            *[_FLAPPING] * machine.flapping,
            *[_SUSPECT] * machine.suspect,
            *[str(cell.observed.mass_silence)] * spared,
            *["it does not answer, so clients are sent to other machines"] * is_quiet,
        ],
    )


def machine_statuses(
    cell: Cell, names: list[str], connected: Container[str], viewer: Viewer
) -> list[api.MachineStatus]:
    machines = list(map(cell.machine, names))
    unusable = stranded(cell, np.array([each.number for each in machines], np.intp)).astype(int).tolist()
    memo = Memo()
    return [_status(cell, each, connected, lost, viewer, memo) for each, lost in zip(machines, unusable, strict=True)]
