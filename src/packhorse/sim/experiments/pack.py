"""The basic packing experiment: tasks arrive one by one, never leave, and are dropped if they fit nowhere."""

from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.control.controller import Controller
from packhorse.formats.trace import TraceTask
from packhorse.model import event as events
from packhorse.model.attempt import Assignment
from packhorse.model.change import Counters, Snapshot
from packhorse.model.decision import Decision
from packhorse.model.job import BookedRoom, Job, JobSpec, Kind, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.settings import Settings
from packhorse.model.sizing import CpuMemory
from packhorse.model.usage import Loans
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.static_filters import eligible
from packhorse.supervisor.meter import settled_reservation

_NOW = events.Now(0.0, 0.0)


class PackingSummary(Struct, frozen=True, kw_only=True):
    """How many tasks a packing placed, and how full it left the cell."""

    policy: str
    tasks: int
    placed: int
    dropped: int
    machines: int
    machines_used: int
    allocated_percent: dict[str, float]  # for each resource that the cell has


class SchedulerFailedError(Exception):
    """The policy raised an exception or made an invalid plan."""


class PackingRun:
    """Packs tasks through a real controller. Each task is its own job, and passes admission, queue and verifier."""

    def __init__(
        self, machines: Iterable[MachineSpec], settings: Settings, policies: Mapping[str, Policy], seed: int
    ) -> None:
        self._controller = Controller(Snapshot(counters=Counters(salt=seed)), settings, policies, _NOW)
        self._arrived = 0
        for machine in machines:
            self._controller.handle(events.Connected(machine), _NOW)
        self._controller.step(_NOW)

    def place(self, task: TraceTask) -> BookedRoom | None:
        """Place a task, or drop it and return None.

        A task whose use is known immediately lends all the room that it would eventually lend.
        """
        controller = self._controller
        self._arrived += 1
        spec = JobSpec(name=f"task-{self._arrived}", kind=Kind.BATCH, retries=0, resources=task.resources)
        if task.production:
            spec = structs.replace(spec, priority=PRODUCTION_PRIORITY)
        controller.handle(events.Submit([spec]), _NOW)
        changes = controller.step(_NOW).batch.changes
        for assignment in controller.cell.jobs[spec.key].live():
            if task.use:
                self._lend(assignment, settled_reservation(task.use, task.resources.sized))
            return BookedRoom(assignment.machine, assignment.gpus)
        for change in changes:
            if isinstance(change, Decision) and change.grounds.funnel and change.grounds.funnel.error:
                raise SchedulerFailedError(change.grounds.funnel.error)
        controller.handle(events.Stop(spec.key), _NOW)
        controller.handle(events.Remove(spec.key), _NOW)
        return None

    def _lend(self, assignment: Assignment, kept: CpuMemory) -> None:
        earlier = self._controller.cell.loans.get(name := assignment.machine, Loans(name)).reservations
        self._controller.handle(events.UsageReported(name, loans=Loans(name, earlier | {assignment.id: kept})), _NOW)

    def would_fit(self, resources: Resources) -> bool:
        spec = JobSpec(name="probe", resources=resources)
        job = JobState(Job(spec=spec, version=1, created_revision=0, submitted_at=0, arrival=0))
        return bool(eligible(self._controller.cell, job).any())

    def summary(self) -> PackingSummary:
        cell = self._controller.cell
        capacity, free = (
            cell.columns.capacity.sum(axis=0, dtype=float),
            cell.columns.free.sum(axis=0, dtype=float),
        )
        totals = {each.name.lower(): (capacity[each], free[each]) for each in (Dimension.CPU, Dimension.MEMORY)}
        totals["gpu"] = cell.columns.gpus.sum() * WHOLE_DEVICE, cell.columns.gpu_free.sum()
        return PackingSummary(
            policy=self._controller.settings.policy_name,
            tasks=self._arrived,
            placed=len(cell.jobs),
            dropped=self._arrived - len(cell.jobs),
            machines=len(cell.machines),
            machines_used=sum(map(bool, cell.residents.values())),
            allocated_percent={
                name: round(float(100 * (whole - left) / whole), 2) for name, (whole, left) in totals.items() if whole
            },
        )
