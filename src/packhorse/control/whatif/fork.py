"""Runs a controller on a copy of the cell, with simulated machines that obey every order at once.

A *capture* is the state of the cell at one moment. A *fork* is a private controller that starts from a capture, so that
events can be tried on it without affecting the real cell.

A fork's clock stands still. So no batch task finishes, no budget's window reopens, and no silent machine is lost.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from packhorse.control.controller import Controller, Step
from packhorse.control.jobs.rollouts import canaries_are_healthy
from packhorse.model import event as events
from packhorse.model.attempt import Assignment, End, Phase, Progress
from packhorse.model.capture import Capture
from packhorse.model.inventory import CachedAsset
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import MachineState
from packhorse.model.order import Report
from packhorse.model.recording import LastAssignments
from packhorse.model.rollout import Promotion
from packhorse.scheduler.policy import Policy

MOST_STEPS = 50_000
_LATER_S = 2.0  # the question comes this long after the capture, so that work done once a second is due


class ForkContext(NamedTuple):
    """What all forks for one question share: the policies, the time limit, and where to report progress."""

    policies: Mapping[str, Policy]  # policies keep state, so no other thread may use these
    in_time: Callable[[], bool]  # returns False once the question has run out of time
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None  # a total of 0 is unknown
    stage: str = "placing tasks in a copy of the cell"
    tasks: int = 0  # the number of tasks that this stage should place

    def report_progress(self, placed: int) -> None:
        self.progress(self.stage, placed, self.tasks)


class Placed(NamedTuple):
    """An assignment that a fork has made, with the spec of its version."""

    assignment: Assignment
    spec: JobSpec


class Fork:
    """A private controller that starts from a capture of the cell.

    It first finishes what the cell had under way, so that `placed` and `stopped` hold only the effects of `play`.
    """

    def __init__(self, capture: Capture, context: ForkContext) -> None:
        self._report_progress = context.report_progress
        self._report_progress(0)
        self._now = events.Now(capture.wall_s, 0.0)
        self._in_time = context.in_time
        self._steps_left = MOST_STEPS
        records = structs.replace(
            capture.records, assignments=sorted(capture.records.assignments, key=attrgetter("id")), offers=[]
        )
        self._controller = Controller(records, capture.settings, context.policies, self._now)
        self.cell = cell = self._controller.cell
        cell.external.stood_in_for = True
        cell.apply(LastAssignments(capture.last_assignments))
        self.placed: dict[int, Placed] = {}  # this and `stopped` are by assignment, in the order of events
        self.stopped: dict[int, Assignment] = {}
        self.complete = True  # False once it has run out of steps or time
        self._since = cell.counters.assignment
        self._orders = {each.id: each for each in records.assignments if self._next_report(each)}
        self._prefetches: list[tuple[str, list[str]]] = []  # a machine, and the names of what it is to fetch
        self._canaries = {job.key: None for job in records.jobs if _promotes_itself(job)}
        self._run_until_idle()
        # Resume the workload's counts only now, or the first step could revise the mix earlier than the leader will.
        self._controller.resume(capture.arrivals)
        self._now = events.Now(capture.wall_s + _LATER_S, _LATER_S)
        self.placed.clear()
        self.stopped.clear()
        self._waited = self._waiting()

    def capture(self) -> Capture:
        return self._controller.capture()

    def play(self, batch: Iterable[events.Event[object]]) -> None:
        """Apply the events together, and run until nothing more follows. Raise RefusedError if the cell would."""
        for event in batch:
            self._controller.handle(event, self._now)
        self._run_until_idle()

    def affected(self) -> set[JobKey]:
        """Return the jobs that have had a task placed or stopped, or whose number of waiting tasks has changed."""
        moved = (*(each.assignment for each in self.placed.values()), *self.stopped.values())
        return {each.job for each in moved} | {key for key, _ in self._waited.items() ^ self._waiting().items()}

    def _waiting(self) -> dict[JobKey, int]:
        return {key: len(job.scheduling.waiting) for key, job in self.cell.jobs.items() if job.scheduling.waiting}

    def _run_until_idle(self) -> None:
        while self._controller.busy or self._obey_orders() or self._promote():
            if not (self._steps_left and self._in_time()):
                self.complete = False
                return
            self._steps_left -= 1
            self._note(self._controller.step(self._now))
            self._report_progress(len(self.placed))

    def _note(self, step: Step) -> None:
        for change in step.batch.changes:
            if type(change) is Assignment:
                self._orders[change.id] = change
                if change.id > self._since and change.id not in self.placed and _is_new(change):
                    self.placed[change.id] = Placed(change, self.cell.jobs[change.job].specs[change.version])
                if change.stop:
                    self.stopped.setdefault(change.id, change)
            elif type(change) is Job and _promotes_itself(change):
                self._canaries[change.key] = None
        for machine, desired in step.messages.items():
            self._prefetches += [(machine, each.names()) for each in desired.fetch]

    def _next_report(self, assignment: Assignment) -> Progress | None:
        """Return what the assignment's machine will report next, if anything.

        A task that was unhealthy before the capture stays unhealthy.
        """
        progress = assignment.progress
        if not assignment.live or self.cell.machines[assignment.machine].state is not MachineState.READY:
            return None
        if assignment.stop:
            return progress.ended(End.STOPPED)
        unhealthy = assignment.id <= self._since and (progress.streak or progress.relapses or progress.health_fault)
        if progress.healthy or assignment.withheld or unhealthy:
            return None
        return structs.replace(progress, phase=Phase.RUNNING, healthy=True, preparation=None)

    def _obey_orders(self) -> bool:
        """Act as the machines: fetch, start and stop as ordered. Return whether the controller then has work."""
        cell, orders, prefetches = self.cell, self._orders, self._prefetches
        self._orders, self._prefetches = {}, []
        for machine, names in prefetches:
            self._fetch(machine, names)
        for assignment in sorted(orders.values(), key=lambda each: (cell.row(each), each.id)):
            if progress := self._next_report(assignment):
                if progress.healthy and (
                    (spec := cell.jobs[assignment.job].specs[assignment.version]).image or spec.artifacts
                ):
                    self._fetch(assignment.machine, spec.assets.names())
                self._controller.handle(
                    events.StatusReported(assignment.machine, [Report(assignment.id, progress)]), self._now
                )
        return self._controller.busy

    def _fetch(self, name: str, wanted: list[str]) -> None:
        """Add assets to a machine's inventory.

        Later placements prefer the machines that have an image, and the update of a task with a volume waits for a
        receipt.
        """
        machine, locality = self.cell.machines[name], self.cell.locality
        inventory = locality.of(machine.number)
        has = {known for each in inventory.cached for known in each.names}
        fetched = [CachedAsset((each,), locality.meaning(each)) for each in wanted if each not in has]
        if fetched and machine.state is MachineState.READY:
            inventory = structs.replace(inventory, cached=(*inventory.cached, *fetched))
            self._controller.handle(events.InventoryReported(inventory), self._now)

    def _promote(self) -> bool:
        """Promote at once the canaries that would be promoted after their soak. Return whether there is work to do."""
        for key in list(self._canaries):
            if not _promotes_itself((job := self.cell.jobs[key]).job):
                del self._canaries[key]
            elif canaries_are_healthy(self.cell, job):
                self._controller.handle(events.Promote(key), self._now)
        return self._controller.busy

    def spec_of(self, key: JobKey) -> JobSpec | None:
        return self.cell.jobs[key].spec if key in self.cell.jobs else None


def _is_new(assignment: Assignment) -> bool:
    return assignment.stop is None and assignment.progress.phase is Phase.STARTING


def _promotes_itself(job: Job) -> bool:
    waits = job.rollout is not None and not (job.rollout.promoted or job.rollout.halted or job.stopped)
    return waits and job.spec.update.promote is Promotion.AUTO
