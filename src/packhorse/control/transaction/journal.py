"""The one door through which control changes a cell. It notes what to commit, to send and to look at again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.cell.occupants import Tier
from packhorse.cell.tenant import RESERVED
from packhorse.control.transaction import attempts
from packhorse.control.transaction.decision_context import demand_of, site_of, site_wanted
from packhorse.control.transaction.dispatch import Dispatch, has_clients
from packhorse.control.transaction.guard import CellDamagedError, Guard
from packhorse.model.attempt import Assignment, End, Exit, Orphan, OrphansGone, Phase, Progress, StopCause
from packhorse.model.change import AssignmentDropped, Change, ClockStepped, Pinned
from packhorse.model.decision import DECLINED, ERROR, Decision, Grounds, Outcome, decision_id
from packhorse.model.event import Now
from packhorse.model.hosting import Lease
from packhorse.model.inventory import Volume
from packhorse.model.job import TASK_SETTINGS, Awaiting, Job, JobKey, Kind, Resources
from packhorse.model.machine import Machine
from packhorse.model.move import REQUESTED, Move
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.plan import Placement, Plan
from packhorse.model.recording import CallPurpose, SchedulerCall
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.allowance import protection, takes_back
from packhorse.scheduler.filters import domain_rules
from packhorse.scheduler.queue import RETOLD

CLOCK_STEP_S = 2.0  # a smaller one goes unrecorded, so cell time can jump by this much at a takeover
_PLACING = (Outcome.PLACED, Outcome.MIGRATED)
_UNTRIED = (None, ERROR, DECLINED, *Awaiting)


class Journal:
    def __init__(self, cell: Cell, now: Now) -> None:
        self.cell, self.now = cell, now
        self._time_origin_s = cell.now_s - now.monotonic_s
        self.changes: list[Change] = []
        self.guard = Guard(cell)
        self.dispatch = Dispatch(cell, self.guard)
        self.arrivals: list[tuple[Resources, int]] = []  # how many more tasks ask for each request
        self.successors: dict[int, JobKey] = {}  # assignments that wait for others to leave
        self.withheld: dict[int, JobKey] = {}  # those of them whose way may be clear
        self.departed: list[int] = []  # assignments that have left their machines
        self.exits: list[tuple[Assignment, Progress]] = []  # each as it was before an attempt ended, with that report
        self.out_of_memory: list[Assignment] = []  # whose attempts were killed for it
        # Dicts serve as ordered sets.
        self.unsettled: dict[JobKey, None] = dict.fromkeys(cell.jobs)  # jobs to reconcile
        self.watched: dict[JobKey, None] = {}  # jobs that others come after
        self.progressed: dict[JobKey, None] = {}  # those of them that have news
        self.settled()

    def settled(self) -> None:
        """What follows has been acted on."""
        self.freed_rows: dict[int, None] = {}  # machines where a task has ended, or has been told to
        self.unthrottled: dict[JobKey, None] = {}  # jobs whose parallelism allows another task
        self.machines_changed = self.neighbours_changed = self.ranks_changed = False

    def set_time(self, now: Now) -> None:
        self.now, self.cell.now_s = now, self._time_origin_s + now.monotonic_s

    def note_clock_step(self) -> bool:
        skew_s, counters = self.cell.now_s - self.now.wall_s, self.cell.counters
        if stepped := abs(skew_s - counters.clock_skew_s) > CLOCK_STEP_S:
            counters.clock_skew_s = skew_s
            self.record(ClockStepped())
        return stepped

    def record(self, change: Change) -> None:
        cell = self.cell
        try:
            cell.apply(change)
        except Exception as error:
            raise CellDamagedError(f"applying a change of the kind {type(change).__name__} failed") from error
        if type(change) is Machine:
            cell.machines_revision = cell.counters.revision + 1
        elif (
            type(change) is Assignment or type(change) is Pinned or (type(change) is Volume and change.job in cell.jobs)
        ):
            cell.jobs[change.job].revision = cell.counters.revision + 1
        elif type(change) is Job:
            cell.jobs[change.key].revision = cell.counters.revision + 1
        self.changes.append(change)

    @contextmanager
    def answering(
        self,
        question: CallPurpose,
        job: JobState,
        tasks: list[int],
        replaces: int | None = None,
        move: Move | None = None,
    ) -> Iterator[None]:
        """Around the acting on the scheduler's answer, so that a replay can ask again. The cell is as it was asked."""
        counters, at, first = self.cell.counters, len(self.changes), self.cell.counters.decision + 1
        asked = question, job.key, tasks, len(job.scheduling.waiting), self.cell.now_s, counters.assignment
        on_fallback = replaces is None and tasks[0] in job.scheduling.on_fallback
        yield
        if counters.decision >= first:
            self.changes.insert(at, SchedulerCall(*asked, (first, counters.decision), replaces, move, on_fallback))

    def revisit(self, key: JobKey) -> None:
        self.unsettled[key] = None

    def put_job(self, record: Job) -> None:
        """For a change that may alter what its running tasks count for, or what their agents must know of them."""
        cell, job = self.cell, self.cell.jobs.get(record.key)
        before = (job.needs, _for_agents(job)) if job and job.live_count else None
        self.record(record)
        self.revisit(record.key)
        if job and before:
            needs, told = before
            retold = {version for version, facts in _for_agents(job).items() if told.get(version, facts) != facts}
            changed = {version: need for version, need in job.needs.items() if needs.get(version, need) != need}
            for each in job.live() if changed or retold else ():
                need = changed.get(each.version)
                if need or (each.version in retold and cell.booked):  # it may end at another time
                    self.freed_rows[cell.row(each)] = None
                if each.active and (each.version in retold or (need and need.charge != needs[each.version].charge)):
                    self.dispatch.run(each)

    def put_machine(self, machine: Machine) -> None:
        if (before := self.cell.machines.get(machine.name)) != machine:
            self.record(machine)
            self.machines_changed = True
            # Whether it is ready or unreachable changes nothing for the tasks that it has.
            harmless = {"state": machine.state, "flapping": machine.flapping, "suspect": machine.suspect}
            same = before and structs.replace(before, **harmless) == machine
            for assignment in () if same else self.cell.residents[machine.name].values():
                self.revisit(assignment.job)

    def put_namespace(self, namespace: Namespace) -> None:
        self.record(namespace)
        self.machines_changed = True  # who may use which room has changed, which comes to the same

    def carry_out(self, job: JobState, plan: Plan, placements: list[Placement], start: Progress | None) -> None:
        """Of placements that the verifier has accepted. `start` is for a gang, whose tasks share their progress."""
        gang_waits = job.spec.gang and (job.live_count > 0 or any(each.awaits for each in placements))
        for placement in placements:
            withheld = gang_waits or plan.replaces is not None or placement.task in job.scheduling.after_exit
            decision = self._placed(job, plan, placement, self._assign(job, placement, start, withheld=withheld))
            for victim in placement.victims:
                self._preempt(victim, job, decision)
        self.neighbours_changed |= job.key in self.cell.labelled

    def lease(self, function: JobState, plan: Plan, lease: Lease) -> Assignment:
        """Of a plan for one slot that the verifier has accepted. It counts as running at once."""
        placement, counters, now_s = plan.placements[0], self.cell.counters, self.cell.now_s
        counters.assignment += 1
        where = function.key, function.job.version, placement.task, placement.machine, placement.gpus, ()
        self.record(slot := Assignment(counters.assignment, *where, now_s, _LEASED, started_at=now_s, lease=lease))
        self._placed(function, plan, placement, slot)
        self.neighbours_changed |= function.key in self.cell.labelled
        return slot

    def migrate(self, job: JobState, plan: Plan, move: Move, *, overlap: bool) -> None:
        """Of a plan that the verifier has accepted. Without `overlap`, the new place is held until the old is left."""
        old, victims = job.assignments[move.assignment], plan.placements[0].victims
        new = self._assign(job, plan.placements[0], None, withheld=not overlap)
        grounds, choice = Grounds(left=old.machine, by=move.for_job, victims=len(victims)), (plan.policy, None, None)
        cause = move.goal or REQUESTED
        decision = self._decide(job.job, old.task, Outcome.MIGRATED, cause, grounds, new, plan.scheduler, choice)
        for victim in victims:
            self._preempt(victim, job, decision)
        if overlap:
            self.record(structs.replace(old, moving_since=self.cell.now_s))
        else:
            self.stop(old, StopCause.MIGRATED)
        self.neighbours_changed |= job.key in self.cell.labelled

    def _assign(self, job: JobState, placement: Placement, start: Progress | None, *, withheld: bool) -> Assignment:
        counters, earlier = self.cell.counters, job.of_task(placement.task)
        counters.assignment += 1
        is_a_retry = placement.task not in job.scheduling.waiting and any(
            each.stop is StopCause.RETRIED for each in earlier
        )
        job = job.fallback() if placement.task in job.scheduling.on_fallback else job
        if placement.awaits:  # an agent waits only for the room of what it runs itself
            here, row = self.cell.residents[placement.machine], self.cell.machines[placement.machine].number
            withheld |= bool(in_conflict(self.cell, job, row)) or any(here[each].lease for each in placement.awaits)
        assignment = Assignment(
            counters.assignment,
            job.key,
            job.job.version,
            placement.task,
            placement.machine,
            placement.gpus,
            placement.ports,
            self.cell.now_s,
            start or (attempts.continued(job, earlier) if earlier else _FIRST),
            troubled_at=earlier[-1].troubled_at if earlier else None,
            awaits=placement.awaits,
            withheld=withheld,
            queued_s=self.cell.now_s - job.scheduling.waiting.get(placement.task, self.cell.now_s),
            failed_on=attempts.failed_on(job, earlier[-1]) if earlier else (),
            served_before=any(each.has_served and each.version in job.current for each in earlier),
        )
        if job.spec.volumes:
            volume = job.volumes.get(placement.task) or Volume(
                assignment.id, job.key, placement.task, placement.machine
            )
            if added := [name for name in job.spec.volumes if name not in volume.names]:
                self.record(structs.replace(volume, names=(*volume.names, *added)))
        if self.cell.booked and job.spec.kind is not Kind.BATCH:  # it may settle which batch work a booking waits for
            self.freed_rows[self.cell.row(assignment)] = None
        self.record(assignment)
        self.dispatch.run(assignment)
        if placement.awaits or withheld:
            self.successors[assignment.id] = job.key
        if withheld:
            self.withheld[assignment.id] = job.key
        for each in earlier:
            if not each.live:
                self.record(AssignmentDropped(job.key, each.id))
            elif not is_a_retry:
                self.revisit(job.key)
        return assignment

    def _placed(self, job: JobState, plan: Plan, placement: Placement, assignment: Assignment) -> Decision:
        ranking, victims = placement.ranking, len(placement.victims)
        return self._decide(
            job.job,
            placement.task,
            Outcome.PLACED,
            "",
            Grounds(plan.funnel, plan.part_names, ranking, plan.ranked_by, placement.narrowed_to, victims=victims),
            assignment,
            plan.scheduler,
            (plan.policy, placement.feasible_count, sum(ranking[0].parts) if ranking else None),
        )

    def _preempt(self, victim_id: int, preemptor: JobState, placed: Decision) -> None:
        cell = self.cell
        job, victim = cell.occupants.at(cell.occupants.place_of[victim_id])
        tier = Tier.of(job, victim.version)
        if not (taken_back := takes_back(preemptor.spec, tier)):
            window_s = protection(cell, tier).window_s
            self.record(Eviction(victim.id, job.key.namespace, cell.now_s, cell.now_s + window_s))
        grounds = Grounds(left=victim.machine, by=preemptor.key, notice_s=job.specs[victim.version].notice_s)
        cause = RESERVED if taken_back else "priority"
        self._decide(job.job, victim.task, Outcome.PREEMPTED, cause, grounds, victim, placed.scheduler, by=placed.id)
        self.stop(victim, StopCause.PREEMPTED)
        self.revisit(job.key)

    def keep_waiting(
        self, job: JobState, tasks: list[int], cause: str, grounds: Grounds, scheduler: str | None = None
    ) -> None:
        """Record why these tasks are pending, for those to which it is news.

        On a busy cell the reason can change at every turn, so only the first few in line hear of each change.
        """
        for place, task in enumerate(tasks):
            known = job.scheduling.causes.get(task)
            if known != cause and (place < RETOLD or known in _UNTRIED or cause in _UNTRIED):
                self._decide(job.job, task, Outcome.PENDING, cause, grounds, None, scheduler, (None, 0, None))
                is_surge = job.spec.kind is not Kind.BATCH and any(each.active for each in job.of_task(task))
                if is_surge or task in job.scheduling.on_fallback:  # that it cannot be placed changes the rollout
                    self.revisit(job.key)

    def reject(self, job: Job, outcome: Outcome, cause: str, grounds: Grounds) -> None:
        """A version that was never on record. The decision is filed under its first task."""
        self._decide(job, 0, outcome, cause, structs.replace(grounds, tasks=job.spec.replicas))

    def stop(self, assignment: Assignment, cause: StopCause) -> None:
        """Ask for an assignment to end. On a lost machine nobody will answer, so it ends here."""
        job = self.cell.jobs[assignment.job]
        spec, gone_by = job.settings(assignment.version), self.cell.now_s + job.grace_s(assignment.version, cause)
        gone_by += spec.stop_delay_s if has_clients(spec, assignment, cause) else 0
        stopping = structs.replace(assignment, stop=cause, last_failure=assignment.progress.last_exit, gone_by=gone_by)
        if lease := assignment.lease:  # its holder hears of this only on renewing
            gone_by = max(gone_by, lease.until_s)
            stopping = structs.replace(stopping, gone_by=gone_by, lease=structs.replace(lease, until_s=gone_by))
        if self.cell.written_off(assignment):
            if not (assignment.withheld or self.cell.machines[assignment.machine].removed):
                self.record(Orphan(assignment.id, assignment.machine))
            self.advance(stopping, assignment.progress.ended(End.LOST))
        else:
            self.record(stopping)
            self.dispatch.stop(stopping)
            self.freed_rows[self.cell.row(stopping)] = None

    def vacate(self, assignment: Assignment, cause: StopCause | None) -> None:
        """For what no agent runs: it has left its machine."""
        progress, spec = (
            assignment.progress.ended(End.STOPPED),
            self.cell.jobs[assignment.job].specs[assignment.version],
        )
        if spec.vm and assignment.gone_by and assignment.stop and assignment.stop.gets_notice:
            given_s = self.cell.now_s - (assignment.gone_by - spec.notice_s)
            progress = structs.replace(progress, last_exit=Exit(progress.attempt, End.STOPPED, notice_s=given_s))
        self.advance(structs.replace(assignment, stop=cause), progress)

    def confirm_gone(self, machine: str, assignments: Iterable[int]) -> None:
        """For those of them that had been written off."""
        if gone := sorted(self.cell.orphans.get(machine, set()).intersection(assignments)):
            self.record(OrphansGone(machine, gone, self.now.wall_s))

    def advance(self, assignment: Assignment, progress: Progress) -> None:
        job, advanced = self.cell.jobs[assignment.job], attempts.advanced(self.cell, assignment, progress)
        if advanced.stop and advanced.result and job.spec.kind is Kind.BATCH and not job.spec.gang:
            self._call_off_successor(job, advanced)
        self.record(advanced)
        if job.key in self.watched:
            self.progressed[job.key] = None
        if progress.phase is Phase.ENDED:
            self._release(job, advanced)
        elif job.scheduling.in_transition:
            self.revisit(job.key)
        if self.cell.booked and progress.failures > assignment.progress.failures:  # with a retry spent, it ends sooner
            self.freed_rows[self.cell.row(advanced)] = None

    def _call_off_successor(self, job: JobState, ended: Assignment) -> None:
        """The task has reached its result before it could be stopped, so it must not run again."""
        successor = job.of_task(ended.task)[-1]
        if successor.withheld and successor.live and {ended.version, successor.version} <= job.current:
            self.advance(structs.replace(successor, stop=StopCause.NOT_NEEDED), successor.progress.ended(End.STOPPED))
            self.record(AssignmentDropped(job.key, successor.id))

    def _release(self, job: JobState, ended: Assignment) -> None:
        self.freed_rows[self.cell.row(ended)] = None
        self.departed.append(ended.id)
        self.neighbours_changed |= job.key in self.cell.labelled
        last_exit = ended.progress.last_exit
        notice_s = job.specs[ended.version].notice_s if ended.stop and ended.stop.gets_notice else None
        grounds = Grounds(left=ended.machine, stop=ended.stop, exit=last_exit, notice_s=notice_s)
        cause = ended.stop or (last_exit.end if last_exit else End.STOPPED)
        self._decide(job.job, ended.task, Outcome.RELEASED, cause, grounds, ended)
        if ended.lease or job.by_task[ended.task][-1] != ended.id:
            whole_gang = job.spec.gang and last_exit is not None and last_exit.end in (End.LOST, End.EVICTED)
            for successor in job.members() if whole_gang else job.of_task(ended.task)[-1:]:
                if successor.withheld and successor.active and successor.id > ended.id:
                    self._put_if_changed(attempts.resumed(job, successor, ended))
            self.record(AssignmentDropped(job.key, ended.id))
        if ended.lease and job.live_count:
            return
        # Reconciling costs a pass over the job. A batch task needs none if it ran to its end, or has its retry placed.
        is_batch = job.spec.kind is Kind.BATCH
        did_its_part = job.spec.gang and is_batch and ended.result is End.SUCCEEDED and job.live_count > 0
        done = (ended.task in job.results or did_its_part) and not ended.stop and not job.complete
        done |= ended.stop is StopCause.RETRIED and any(each.active for each in job.of_task(ended.task))
        # Unless its own tasks are what holds the rest back: then more than this machine may have opened up.
        if not done or (job.scheduling.waiting and domain_rules(self.cell, job)):
            self.revisit(job.key)
        elif job.spec.parallelism:
            self.unthrottled[job.key] = None

    def _put_if_changed(self, assignment: Assignment) -> None:
        if self.cell.jobs[assignment.job].assignments[assignment.id] != assignment:
            self.record(assignment)

    def _decide(
        self,
        job: Job,
        task: int,
        outcome: Outcome,
        cause: str,
        grounds: Grounds,
        assignment: Assignment | None = None,
        scheduler: str | None = None,
        choice: tuple[str | None, int | None, float | None] = (None, None, None),  # policy, feasible count, score
        *,
        by: str | None = None,
    ) -> Decision:
        counters, wall_s = self.cell.counters, self.now.wall_s
        counters.decision += 1
        if assignment:
            state, machine = self.cell.jobs[job.key], self.cell.machines[assignment.machine].spec
            spec, need, site = state.specs[assignment.version], state.needs[assignment.version], site_of(machine)
        else:
            need = Need.of(job.spec) if outcome.is_refusal else self.cell.jobs[job.key].need
            spec, machine, site = job.spec, None, site_wanted(job.spec.constraints)
        decision = Decision(
            counters.decision,
            decision_id(wall_s, counters.salt, counters.decision),
            wall_s,
            counters.revision + 1,
            assignment.job if assignment else job.key,
            assignment.version if assignment else job.version,
            task,
            outcome,
            cause,
            grounds,
            assignment.id if assignment else None,
            assignment.machine if assignment and outcome in _PLACING else None,
            scheduler,
            *choice,
            job.spec.priority,
            spec.purchase.value,
            by,
            site,
            demand_of(spec, need, machine),
        )
        self.record(decision)
        return decision


_FIRST, _LEASED = Progress(), Progress(phase=Phase.RUNNING, healthy=True)


def _for_agents(job: JobState) -> dict[int, tuple[object, ...]]:
    """By version, what agents must be told again if it changes, apart from the charge."""
    of_the_job = job.spec.priority, job.spec.can_move, job.spec.at_most_once, job.job.estimate is None
    return {
        version: (*of_the_job, *(getattr(job.settings(version), name) for name in TASK_SETTINGS))
        for version in job.current | job.approved
    } | dict.fromkeys(job.specs.keys() - job.current - job.approved, of_the_job)
