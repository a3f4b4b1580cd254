"""Makes offers, as in Mesos: frameworks are shown free room in dominant-resource-fair order, and answer with tasks.

An offer keeps equal and lower priorities off its machine. It lasts only seconds, and consists only of room that the
queue has passed over. It is rescinded when a higher priority takes some of that room.
"""

from collections.abc import Callable, Collection
from itertools import islice
from operator import add
from typing import NamedTuple

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.columns import Ints
from packhorse.cell.fit import UNBOUNDED, Machines, firm_room
from packhorse.cell.job_state import JobState
from packhorse.cell.need import WHOLE_DEVICE, Dimension
from packhorse.control.admission import job_requests, quota
from packhorse.control.admission.grants import check_permitted, with_defaults
from packhorse.control.external.proposals import Proposals
from packhorse.control.transaction.context import RuleContext
from packhorse.model.event import NotFoundError, RefusedError, Submit
from packhorse.model.external import Accept, AskForWork, Decline, Propose, Register, WaitingTasks
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.offer import OFFER_POLICY, Offer, OfferedRoom, OfferEnded
from packhorse.model.plan import MOST_PLACEMENTS, Placement, Plan, PlanVerdict
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.scheduler.claims import usable
from packhorse.scheduler.fair_share import dominant, tasks_until
from packhorse.scheduler.queue import JobQueue
from packhorse.scheduler.sampling import filter_rows

LASTS_S = 10.0
MOST_OPEN = 16  # for each framework
_IGNORED_S = 30.0  # a machine whose offer went unanswered counts as declined for this long
_PAUSE_S = 1.0  # between two offers of a machine, so that a scheduler with its own copy of the cell has a chance at it
_MILLI = WHOLE_DEVICE // WHOLE_GPU_MILLI


class _Filter(NamedTuple):
    """A framework's refusal of offers until a time, except offers that have at least the room in `unless`."""

    until_s: float
    unless: OfferedRoom | None = None


class _Framework:
    """A registered framework: a job that stands for its typical task, and its filters."""

    def __init__(self, task: JobSpec) -> None:
        self.task = JobState(Job(spec=task, version=1, created_revision=0, submitted_at=0, arrival=UNBOUNDED))
        self.filters: dict[int | None, _Filter] = {}  # by row; None is for every machine


class Offers:
    """Keeps the frameworks and their offers. Only the leader knows them, so they register again after a failover."""

    def __init__(self, ctx: RuleContext, queue: JobQueue, proposals: Proposals) -> None:
        self._ctx = ctx
        self._cell = ctx.cell
        self._queue = queue
        self._proposals = proposals
        self._frameworks: dict[str, _Framework] = {}
        self._paused: dict[int, float] = {}  # by row, the time until which the machine is not offered
        self._made = 0
        self.due = False

    def register(self, request: Register) -> None:
        namespace = self._cell.tenant(request.task.namespace).spec
        check_permitted(namespace, task := with_defaults(namespace, request.task))
        self._proposals.attend(AskForWork(request.scheduler, ""))
        self.deregister(request.scheduler)
        self._frameworks[request.scheduler], self.due = _Framework(task), True

    def deregister(self, scheduler: str) -> None:
        self._frameworks.pop(scheduler, None)
        for offer in self._open_to(scheduler):
            self._end(offer)

    def attend(self, scheduler: str) -> tuple[list[Offer], list[WaitingTasks]]:
        """Note that the framework is present. Return its open offers, and its jobs that wait for an offer."""
        self._framework(scheduler)
        return self._open_to(scheduler), self._proposals.attend(AskForWork(scheduler, ""))

    def accept(
        self, request: Accept, policies: Collection[str], settle: Callable[[], None]
    ) -> list[tuple[JobKey, PlanVerdict]]:
        """Submit the new jobs, call `settle` so that their tasks are waiting, and place them in the offer's room."""
        offer, cell = self._offer(request.scheduler, request.offer), self._cell
        for asked in request.jobs:
            known = cell.job(asked) if isinstance(asked, JobKey) else cell.jobs.get(asked.key)
            if known and known.spec.scheduler != request.scheduler:
                raise RefusedError(f"{known.key} is placed by the scheduler {known.spec.scheduler}; use another name")
        job_requests.submit(self._ctx, Submit([each for each in request.jobs if isinstance(each, JobSpec)]), policies)
        settle()
        verdicts, left = [], offer.room
        for job in (cell.jobs[each if isinstance(each, JobKey) else each.key] for each in request.jobs):
            verdict = self._launch(job, offer, left)
            verdicts.append((job.key, verdict))
            left = left.less(taken_by(job), len(verdict.accepted))
        if any(verdict.accepted for _, verdict in verdicts):
            self._end(offer)
        return verdicts

    def decline(self, request: Decline) -> None:
        offer = self._offer(request.scheduler, request.offer)
        row = None if request.everywhere else self._cell.machines[offer.machine].number
        self._frameworks[offer.scheduler].filters[row] = _Filter(self._cell.now_s + request.for_s, request.unless)
        self._end(offer)

    def mark_due(self) -> None:
        """Have the next step try to make offers, if any framework is registered."""
        self.due = bool(self._frameworks)

    def tick(self) -> None:
        """Drop silent frameworks, and expire offers and filters."""
        cell = self._cell
        for name in [name for name in self._frameworks if name not in cell.external.heard]:
            self.deregister(name)
        for offer in [each for each in cell.external.offers.values() if each.expires_s <= cell.now_s]:
            if framework := self._frameworks.get(offer.scheduler):
                framework.filters[cell.machines[offer.machine].number] = _Filter(cell.now_s + _IGNORED_S)
            self._end(offer)
        for framework in self._frameworks.values():
            framework.filters = {row: each for row, each in framework.filters.items() if each.until_s > cell.now_s}
        self._paused = {row: until_s for row, until_s in self._paused.items() if until_s > cell.now_s}
        self.mark_due()

    def rescind(self) -> None:
        """End the offers whose machine has been given another task since, or is not ready."""
        columns = self._cell.columns
        for offer in list(self._cell.external.offers.values()):
            row = self._cell.machines[offer.machine].number
            if columns.last_assignment[row] > offer.since or not columns.ready[row]:
                self._end(offer)

    def make(self) -> None:
        """Make offers one machine at a time, by priority and then to the framework with the lowest dominant share."""
        turn = self._queue.next_job()
        self.due = turn is not None
        candidates = [
            name for name, each in self._frameworks.items() if self._may_get_offer(name, each.task, turn and turn.job)
        ]
        while candidates:
            ranks = sorted((-self._frameworks[name].task.spec.priority, self._share(name), name) for name in candidates)
            (level, share, name), *rivals = ranks
            task, most = self._frameworks[name].task, UNBOUNDED
            if rivals and rivals[0][0] == level:
                most = tasks_until(self._cell, task, share, rivals[0][1])
            if len(self._open_to(name)) >= MOST_OPEN or not self._make_one(name, most):
                candidates.remove(name)

    def _may_get_offer(self, name: str, task: JobState, next_in_queue: JobState | None) -> bool:
        """Return whether the framework outranks the next job in the queue, and has waiting jobs or quota for a task."""
        if task.key.namespace not in self._cell.tenants or (
            next_in_queue and next_in_queue.spec.priority >= task.spec.priority
        ):
            return False
        one_more = quota.QuotaRequest(task.job, None, restarts=True)
        return any(self._queue.handed_out(name)) or not any(
            quota.refusals(self._cell, [one_more], self._ctx.clock.now.wall_s)
        )

    def _share(self, name: str) -> float:
        """Return the framework's dominant share, in which its open offers count as held."""
        held = self._cell.external.held.get(name, [0, 0, 0, 0])
        for *amounts, gpu_milli in (each.room for each in self._open_to(name)):
            held = list(map(add, held, (*amounts, gpu_milli * _MILLI)))
        return dominant(self._cell, held)

    def _make_one(self, name: str, most: int) -> bool:
        """Offer room for up to `most` tasks, and return whether there was any.

        The fullest machine that fits a task is chosen, which keeps the emptier machines whole.
        """
        cell, task = self._cell, self._frameworks[name].task
        machines, room, _ = filter_rows(cell, task)
        amounts = free_amounts(cell, task, machines)
        if self._open_to(name):  # only a framework's first offer may displace the offer of a lower priority
            room[[cell.machines[each.machine].number for each in cell.external.offers.values()]] = 0
        room[list(self._paused)] = 0
        for row, (_, unless) in self._frameworks[name].filters.items():
            part = slice(None) if row is None else slice(row, row + 1)
            room[part] *= (amounts[part] >= np.array(unless)).all(axis=1) if unless else 0
        if not room.any():
            return False
        row = int(np.where(room > 0, room, UNBOUNDED + 1).argmin())
        machine, offered = cell.columns.machines[row].name, OfferedRoom(*amounts[row].tolist())
        if most < room[row]:
            offered = OfferedRoom(*(min(free, each * most) for free, each in zip(offered, taken_by(task), strict=True)))
        for lower in [each for each in cell.external.offers.values() if each.machine == machine]:
            self._end(lower)
        self._made += 1
        number, since = f"{cell.counters.epoch}-{self._made}", cell.counters.assignment
        self._ctx.log.record(Offer(number, name, machine, task.spec.priority, offered, cell.now_s + LASTS_S, since))
        return True

    def _launch(self, job: JobState, offer: Offer, left: OfferedRoom) -> PlanVerdict:
        """Place as many of the job's waiting tasks as fit in what is left of the offer."""
        rows, waiting = np.array([self._cell.machines[offer.machine].number], np.intp), job.waiting_by_version()
        job = job.fallback() if job.scheduling.on_fallback else job
        fits = filter_rows(self._cell, job, rows, whole=False).room.item()
        # If the machine has no room, one task is still proposed, so that the verifier says why.
        tasks = islice(waiting[0], left.holds(taken_by(job), min(max(fits, 1), job.placeable, MOST_PLACEMENTS)))
        placements = [Placement(task, offer.machine, feasible_count=1) for task in tasks]
        plan = Plan(
            job=job.key, version=job.job.version, scheduler=offer.scheduler, policy=OFFER_POLICY, placements=placements
        )
        return self._proposals.take(Propose(plan)) if placements else PlanVerdict([], [])

    def _end(self, offer: Offer) -> None:
        cell, row = self._cell, self._cell.machines[offer.machine].number
        self._ctx.log.record(OfferEnded(offer.id))
        self._ctx.wakeups.note_freed_room(row)
        if cell.external.heard.keys() - self._frameworks.keys():
            self._paused[row] = cell.now_s + _PAUSE_S
        self.mark_due()

    def _open_to(self, scheduler: str) -> list[Offer]:
        return [each for each in self._cell.external.offers.values() if each.scheduler == scheduler]

    def _framework(self, scheduler: str) -> _Framework:
        if scheduler not in self._frameworks:
            raise NotFoundError(f"no framework named {scheduler} is registered with this leader; register it again")
        return self._frameworks[scheduler]

    def _offer(self, scheduler: str, number: str) -> Offer:
        self.rescind()
        if (offer := self._cell.external.offers.get(number)) is None or offer.scheduler != scheduler:
            raise NotFoundError(f"the offer {number[:40]} is not open: it was answered, expired or was rescinded")
        return offer


def taken_by(job: JobState) -> OfferedRoom:
    """Return how much of an offer one task of the job takes."""
    return OfferedRoom.of(job.spec.resources.resized(job.need.charge))


def free_amounts(cell: Cell, task: JobState, machines: Machines) -> Ints:
    """Return the room that the task may use, with a row for each machine and the fields of `OfferedRoom` as columns.

    Devices count only for a task that needs one.
    """
    machines = usable(cell, task, machines)
    free = machines.free[:, : Dimension.NETWORK].copy()
    for dimension in (Dimension.CPU, Dimension.MEMORY) if task.need.production else ():
        free[:, dimension] = firm_room(cell.columns, machines, task.need, dimension)
    devices = machines.gpu_free.clip(0).sum(axis=1) // _MILLI * bool(task.need.devices)
    return np.column_stack((free.clip(0), devices))
