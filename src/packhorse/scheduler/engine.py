"""The built-in scheduler: filter, score and pick for one job at a time."""

from collections.abc import Mapping

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Rows
from packhorse.cell.fit import Machines
from packhorse.cell.job_state import JobState
from packhorse.model.decision import Funnel
from packhorse.model.job import Kind
from packhorse.model.plan import Placement, Plan
from packhorse.model.settings import Settings
from packhorse.scheduler.filters import all_rows, eligible, narrow
from packhorse.scheduler.pick import Picker
from packhorse.scheduler.policy import Policy, Task

NAME = "default"


class Engine:
    def __init__(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self._settings, self._policies = settings, policies

    def plan(self, cell: Cell, job: JobState, tasks: list[int]) -> Plan:
        """Propose machines for as many of `tasks` as fit. The cell is left as it is."""
        name = job.spec.policy or self._settings.policy
        policy, pinned = self._policies[name], job.spec.kind is Kind.SYSTEM
        machines = Machines.of(cell.columns, np.array(tasks, np.intp) if pinned else all_rows(cell), job.need)
        room, refusals = narrow(cell, job, machines)
        placements: list[Placement] = []
        if len(feasible := np.flatnonzero(room)):
            candidates = machines[feasible]
            picker = _picker(Task(job.spec, job.need, cell), policy, candidates, room.take(feasible))
            placements = _pinned(picker, candidates.rows) if pinned else _best(picker, tasks)
        return Plan(
            job=job.key,
            version=job.job.version,
            scheduler=NAME,
            policy=f"{name}@{policy.version}",
            part_names=policy.parts,
            placements=placements,
            funnel=Funnel(len(cell.columns), len(machines), refusals),
        )


def _picker(task: Task, policy: Policy, machines: Machines, room: Ints) -> Picker:
    return Picker(task, policy, machines, room, policy.score(machines, task))


def _best(picker: Picker, tasks: list[int]) -> list[Placement]:
    placements = []
    for index in tasks:
        if (placement := picker.pick(index)) is None:
            break
        placements.append(placement)
    return placements


def _pinned(picker: Picker, rows: Rows) -> list[Placement]:
    """A system job's task N belongs on machine N."""
    return [picker.place(row, position, []) for position, row in enumerate(rows.tolist())]


def explain(cell: Cell, job: JobState, task: int | None) -> Funnel:
    """What stands between a waiting task, or the job as a whole, and each machine that it might use."""
    pinned = job.spec.kind is Kind.SYSTEM and task is not None
    machines = Machines.of(cell.columns, np.array([task], np.intp) if pinned else all_rows(cell), job.need)
    refusals = narrow(cell, job, machines)[1]
    return Funnel(len(cell.columns), len(machines), refusals, hopeless=not (pinned or eligible(cell, job).any()))
