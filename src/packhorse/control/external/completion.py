"""Fills in what an outside plan may leave out: ports, devices, and the tasks that each placement waits for."""

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.machine import Machine
from packhorse.model.plan import Placement
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.allocation import choose_devices, choose_ports
from packhorse.scheduler.claims import usable


def completed(cell: Cell, job: JobState, placements: list[Placement]) -> list[Placement]:
    """Return the placements with their details filled in.

    What cannot be found is left out, and the verifier then says what is lacking. Ports are always chosen here, or two
    schedulers would often choose the same one.
    """
    done, leaving = [], set[int]()
    for placement in placements:
        leaving.update(placement.victims, placement.awaits)
        here = leaving.intersection(cell.residents.get(placement.machine, ()))
        if leaving and placement.machine in cell.machines:
            here |= leaving.intersection(in_conflict(cell, job, cell.machines[placement.machine].number))
        done.append(structs.replace(placement, awaits=tuple(sorted(here))))
    if job.need.devices or job.spec.ports:
        positions: dict[str, list[int]] = {}
        for position, placement in enumerate(done):
            positions.setdefault(placement.machine, []).append(position)
        for name in filter(cell.machines.__contains__, positions):
            fitted = _fitted(cell, job, cell.machines[name], [done[at] for at in positions[name]])
            for position, placement in zip(positions[name], fitted, strict=True):
                done[position] = placement
    return done


def _fitted(cell: Cell, job: JobState, machine: Machine, placements: list[Placement]) -> list[Placement]:
    """Choose devices and ports for the placements on one machine."""
    occupants, need, leaving = cell.occupants, job.need, placements[-1].awaits
    leaving = tuple(each for each in leaving if each in cell.residents[machine.name])
    gone = occupants.these(leaving)
    vacated = occupants.vacated(Machines.of(cell.columns, np.array([machine.number], np.intp), need), gone, need)
    gpu_free: list[int] = usable(cell, job, vacated, gone).gpu_free[0].tolist()
    share, ports_taken = vacated.share.item(), set(cell.columns.ports_taken[machine.number])
    if leaving:
        ports_taken = set(occupants.ports_kept(machine.number, {occupants.place_of[each] for each in leaving}))
    fitted = []
    for turn, placement in enumerate(placements, cell.counters.salt + cell.counters.assignment):
        gpus = placement.gpus or choose_devices(gpu_free, need, share)
        for device in (device for device in gpus if 0 <= device < len(gpu_free)):
            gpu_free[device] -= share
        try:
            ports = choose_ports(job.spec, machine.spec.port_range, ports_taken, turn)
        except StopIteration:
            ports = ()
        ports_taken.update(ports)
        fitted.append(structs.replace(placement, gpus=gpus, ports=ports))
    return fitted
