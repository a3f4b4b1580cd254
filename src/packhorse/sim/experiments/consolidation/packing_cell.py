"""A cell whose machines stay cordoned until they are needed, and can be copied when they run out."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints, Mask, Rows
from packhorse.cell.fit import UNBOUNDED, Machines, filled
from packhorse.cell.job_state import JobState
from packhorse.cell.loads import profile_of
from packhorse.control.placement.placing import batches_of
from packhorse.control.placement.verify import verify
from packhorse.control.transaction.attempts import next_gang_run
from packhorse.control.transaction.context import RuleContext
from packhorse.model.change import Snapshot
from packhorse.model.event import Now
from packhorse.model.plan import Placement
from packhorse.model.settings import Settings
from packhorse.model.sizing import HOURS, CpuMemory
from packhorse.model.usage import Loans
from packhorse.scheduler.engine import Engine
from packhorse.scheduler.fair_share import level
from packhorse.scheduler.filters import all_bounds
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.static_filters import eligible
from packhorse.scheduler.workload import Workload
from packhorse.sim.experiments.pack import SchedulerFailedError
from packhorse.supervisor.meter import settled_reservation

_PLAN_TASKS = 256


class PackingCell:
    """The real engine chooses every placement, and the verifier checks it. The caller chooses the order of jobs."""

    def __init__(self, records: Snapshot, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self.cell = cell = Cell(records, settings, 0.0)
        self.used: set[int] = set()  # the machines that run more than system tasks
        self.origins: dict[int, int] = {}  # the row of each copy, mapped to the row of its original
        self._ctx, self._engine = RuleContext(cell, Now(0.0, 0.0)), Engine(settings, policies)
        self._workload = Workload(cell)
        self.system_jobs = sorted((job for job in cell.jobs.values() if job.spec.kind.one_per_machine), key=level)
        self._learn(cell.jobs.values())

    def _learn(self, arrived: Iterable[JobState] = ()) -> None:
        arrivals = ((job.spec.resources.resized(job.need.charge), job.spec.replicas) for job in arrived)
        if mix := self._workload.revise(arrivals):
            self.cell.apply(mix)

    def want(self, job: JobState) -> None:
        """Mark the job's unplaced tasks as waiting."""
        is_system = job.spec.kind.one_per_machine
        tasks = eligible(self.cell, job).nonzero()[0].tolist() if is_system else job.indexes()
        job.scheduling.waiting = OrderedDict((task, 0.0) for task in tasks if task not in job.by_task)

    def place_some(self, job: JobState) -> bool:
        """Place some of the job's waiting tasks on open machines, and return whether any found room."""
        if not job.scheduling.waiting:
            return False
        try:
            plan = self._engine.plan(self.cell, job, next(batches_of(job, _PLAN_TASKS)))
        except Exception as error:
            raise SchedulerFailedError(f"the policy failed on {job.key}: {error!r}") from error
        if not plan.placements:
            return False
        if conflicts := verify(self.cell, plan).conflicts:
            raise SchedulerFailedError(f"the plan for {job.key} is wrong: {conflicts[0].reason}")
        self._ctx.assignments.place(job, plan, plan.placements, next_gang_run(job) if job.spec.gang else None)
        self._ctx.log.take()
        if job.need.fits_by_peak:
            self._lend(job, plan.placements)
        if not job.spec.kind.one_per_machine:
            self.used.update(self.cell.machines[each.machine].number for each in plan.placements)
            self._learn()
        return True

    def _lend(self, job: JobState, placements: list[Placement]) -> None:
        """Let measured tasks keep only what their mean use calls for, so that they share machines as in a real cell."""
        mean = CpuMemory(*profile_of(job.need)[:, :HOURS].mean(axis=1).round().astype(int).tolist())
        for name, task in ((each.machine, job.of_task(each.task)[-1]) for each in placements):
            earlier = self.cell.loans.get(name, Loans(name)).reservations
            self.cell.apply(Loans(name, earlier | {task.id: settled_reservation(mean, job.need.charge)}))

    def settle(self, system_job: JobState) -> None:
        """Place a system job on every open machine that suits it and has room."""
        self.want(system_job)
        self.place_some(system_job)

    def is_closed(self, rows: Rows) -> Mask:
        return self.cell.columns.cordoned.take(rows)

    def set_open(self, rows: Iterable[int], is_open: bool = True) -> None:
        for machine in map(self.cell.columns.machines.__getitem__, rows):
            self.cell.apply(structs.replace(machine, cordoned=not is_open))

    def room_if_open(self, job: JobState, rows: Rows) -> Ints:
        room = filled(len(rows), UNBOUNDED)
        for bound in all_bounds(self.cell, job, Machines.of(self.cell.columns, rows, job.need)):
            if bound.name != "cordoned":
                room = room * bound.room if bound.room.dtype == np.bool_ else np.minimum(room, bound.room)
        return room.clip(0)

    def copy(self, rows: list[int]) -> None:
        """Add a closed copy of each machine, with its system tasks already placed."""
        machines = self.cell.columns.machines
        first = len(machines)
        for number, row in enumerate(rows, first):
            spec = structs.replace(machines[row].spec, name=f"{machines[row].name}+{len(self.origins) + 1}")
            self.cell.apply(structs.replace(machines[row], spec=spec, number=number, cordoned=False))
            self.origins[number] = row
        for job in self.system_jobs:
            self.settle(job)
        self.set_open(range(first, len(machines)), False)
