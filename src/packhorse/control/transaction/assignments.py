"""The life of an assignment: it is made from a verified plan, follows its agent's reports, is stopped, and ends."""

from collections.abc import Iterable

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Tier
from packhorse.control.transaction import attempts
from packhorse.control.transaction.change_log import ChangeLog
from packhorse.control.transaction.clock import Clock
from packhorse.control.transaction.decisions import DecisionRecorder
from packhorse.control.transaction.dispatch import Dispatch, has_clients
from packhorse.control.transaction.wakeups import Wakeups
from packhorse.model.attempt import Assignment, End, Exit, Orphan, OrphansGone, Phase, Progress, StopCause
from packhorse.model.change import AssignmentDropped
from packhorse.model.decision import Decision
from packhorse.model.hosting import Lease
from packhorse.model.inventory import Volume
from packhorse.model.move import Move
from packhorse.model.namespace import Eviction
from packhorse.model.plan import Placement, Plan
from packhorse.scheduler.affinity import in_conflict
from packhorse.scheduler.allowance import protection, takes_back
from packhorse.scheduler.filters import domain_rules

_NOT_STARTED = Progress()
_LEASED = Progress(phase=Phase.RUNNING, healthy=True)


class Assignments:
    """Takes assignments from one state to the next, with the decision, the order and the wake-ups that each calls for.

    Every plan that is passed in must have been accepted by the verifier.
    """

    def __init__(
        self,
        cell: Cell,
        log: ChangeLog,
        clock: Clock,
        wakeups: Wakeups,
        decisions: DecisionRecorder,
        dispatch: Dispatch,
    ) -> None:
        self._cell, self._log, self._clock = cell, log, clock
        self._wakeups, self._decisions, self._dispatch = wakeups, decisions, dispatch

    def place(self, job: JobState, plan: Plan, placements: list[Placement], start: Progress | None) -> None:
        """Assign the tasks, and stop their victims. `start` is the progress that all tasks of a gang begin with."""
        gang_waits = job.spec.gang and (job.live_count > 0 or any(each.awaits for each in placements))
        withheld = bool(gang_waits or plan.replaces is not None)
        # Victims are stopped in turn, so that their decisions follow that of the task that preempts them.
        for some in ([each] for each in placements) if any(each.victims for each in placements) else [placements]:
            decisions = self._decisions.placed(job, plan, some, self._assign(job, some, start, withheld=withheld))
            for victim in some[0].victims:
                self._preempt(victim, job, decisions[0])
        self._wakeups.note_tasks_came(job.key)

    def lease(self, function: JobState, plan: Plan, lease: Lease) -> Assignment:
        """Assign one slot of a function. No agent runs it, so it counts as running at once."""
        placement, counters, now_s = plan.placements[0], self._cell.counters, self._cell.now_s
        counters.assignment += 1
        where = function.key, function.job.version, placement.task, placement.machine, placement.gpus, ()
        slot = Assignment(counters.assignment, *where, now_s, _LEASED, started_at=now_s, lease=lease)
        self._log.record(slot)
        self._decisions.placed(function, plan, [placement], [slot])
        self._wakeups.note_tasks_came(function.key)
        return slot

    def migrate(self, job: JobState, plan: Plan, move: Move, *, overlap: bool) -> None:
        """Move a task. With `overlap` both run for a while. Without it, the new one starts once the old has ended."""
        old = job.assignments[move.assignment]
        (new,) = self._assign(job, plan.placements[:1], None, withheld=not overlap)
        decision = self._decisions.migrated(job, plan, move, old, new)
        for victim in plan.placements[0].victims:
            self._preempt(victim, job, decision)
        if overlap:
            self._log.record(structs.replace(old, moving_since=self._cell.now_s))
        else:
            self.stop(old, StopCause.MIGRATED)
        self._wakeups.note_tasks_came(job.key)

    def advance(self, assignment: Assignment, progress: Progress) -> None:
        """Record the assignment's new progress, and release its room if it has ended."""
        cell = self._cell
        job, advanced = cell.jobs[assignment.job], attempts.advanced(cell, assignment, progress)
        if advanced.stop and advanced.result and job.spec.kind.runs_to_completion and not job.spec.gang:
            self._call_off_successor(job, advanced)
        self._log.record(advanced)
        self._wakeups.note_progress(job.key)
        if progress.phase is Phase.ENDED:
            self._release(job, advanced)
        elif job.scheduling.in_transition:
            self._wakeups.revisit(job.key)
        if cell.booked and progress.failures > assignment.progress.failures:  # with a retry spent, it will end sooner
            self._wakeups.note_freed_room(cell.row(advanced))

    def stop(self, assignment: Assignment, cause: StopCause) -> None:
        """Ask for an assignment to end. On a lost machine nobody will answer, so there it ends at once."""
        cell = self._cell
        job = cell.jobs[assignment.job]
        spec = job.settings(assignment.version)
        gone_by = cell.now_s + job.grace_s(assignment.version, cause)
        gone_by += spec.stop_delay_s if has_clients(spec, assignment, cause) else 0
        stopping = structs.replace(assignment, stop=cause, last_failure=assignment.progress.last_exit, gone_by=gone_by)
        if lease := assignment.lease:  # its holder hears of the stop only when it next renews
            gone_by = max(gone_by, lease.until_s)
            stopping = structs.replace(stopping, gone_by=gone_by, lease=structs.replace(lease, until_s=gone_by))
        if cell.written_off(assignment):
            if not (assignment.withheld or cell.machines[assignment.machine].removed):
                self._log.record(Orphan(assignment.id, assignment.machine))
            self.advance(stopping, assignment.progress.ended(End.LOST))
        else:
            self._log.record(stopping)
            self._dispatch.stop(stopping)
            self._wakeups.note_freed_room(cell.row(stopping))

    def vacate(self, assignment: Assignment, cause: StopCause | None) -> None:
        """End a slot or a virtual machine that has left its machine. No agent runs it, so none will report that."""
        spec = self._cell.jobs[assignment.job].specs[assignment.version]
        progress = assignment.progress.ended(End.STOPPED)
        if spec.vm and assignment.gone_by and assignment.stop and assignment.stop.gets_notice:
            given_s = self._cell.now_s - (assignment.gone_by - spec.notice_s)
            progress = structs.replace(progress, last_exit=Exit(progress.attempt, End.STOPPED, notice_s=given_s))
        self.advance(structs.replace(assignment, stop=cause), progress)

    def confirm_gone(self, machine: str, assignment_ids: Iterable[int]) -> None:
        """Note that these assignments do not run on the machine.

        That changes something only for those that are orphans.
        """
        if gone := sorted(self._cell.orphans.get(machine, set()).intersection(assignment_ids)):
            self._log.record(OrphansGone(machine, gone, self._clock.now.wall_s))

    def _assign(
        self, job: JobState, placements: list[Placement], start: Progress | None, *, withheld: bool
    ) -> list[Assignment]:
        """Make and record the assignments of one plan, which are all of one version."""
        cell, waiting, after_exit = self._cell, job.scheduling.waiting, job.scheduling.after_exit
        job = job.fallback() if placements[0].task in job.scheduling.on_fallback else job
        key, version, now_s, progress = job.key, job.job.version, cell.now_s, start or _NOT_STARTED
        made, predecessors = [], list[Assignment]()
        for number, placement in enumerate(placements, cell.counters.assignment + 1):
            task = placement.task
            new = Assignment(
                number,
                key,
                version,
                task,
                placement.machine,
                placement.gpus,
                placement.ports,
                now_s,
                progress,
                awaits=placement.awaits,
                withheld=withheld
                or task in after_exit
                or (bool(placement.awaits) and self._must_withhold(job, placement)),
                queued_s=now_s - waiting.get(task, now_s),
            )
            if task in job.by_task and (earlier := job.of_task(task)):
                new = attempts.succeeding(job, earlier, new, start)
                is_a_retry = task not in waiting and any(each.stop is StopCause.RETRIED for each in earlier)
                predecessors += [each for each in earlier if not (each.live and is_a_retry)]
            made.append(new)
        cell.counters.assignment += len(made)
        self._claim_machines(job, made)
        self._log.record_assignments(made)
        self._dispatch.run(*made)
        for new in made:
            if new.awaits or new.withheld:
                self._wakeups.note_successor(new)
        for predecessor in predecessors:
            self._wakeups.revisit(key) if predecessor.live else self._log.record(AssignmentDropped(key, predecessor.id))
        return made

    def _must_withhold(self, job: JobState, placement: Placement) -> bool:
        """An agent waits only for room, and only for what it runs itself."""
        here, row = self._cell.residents[placement.machine], self._cell.machines[placement.machine].number
        return bool(in_conflict(self._cell, job, row)) or any(here[each].lease for each in placement.awaits)

    def _claim_machines(self, job: JobState, made: list[Assignment]) -> None:
        cell = self._cell
        # A task that stays for good may settle which batch work a booking waits for.
        may_end_a_wait = cell.booked and not job.spec.kind.runs_to_completion
        for assignment in made:
            if job.job.spec.volumes:
                self._give_volumes(job, assignment)
            if (machine := cell.machines[assignment.machine]).spec.one_namespace and not machine.only_for:
                self._log.record(structs.replace(machine, bound_to=job.key.namespace))
                self._wakeups.note_machines_changed()
            if may_end_a_wait:
                self._wakeups.note_freed_room(machine.number)

    def _give_volumes(self, job: JobState, assignment: Assignment) -> None:
        task = assignment.task
        volume = job.volumes.get(task) or Volume(assignment.id, job.key, task, assignment.machine)
        if added := [name for name in job.spec.volumes if name not in volume.names]:
            self._log.record(structs.replace(volume, names=(*volume.names, *added)))

    def _preempt(self, victim_id: int, preemptor: JobState, placed: Decision) -> None:
        cell = self._cell
        job, victim = cell.occupants.at(cell.occupants.place_of[victim_id])
        tier = Tier.of(job, victim.version)
        if not (taken_back := takes_back(preemptor.spec, tier)):  # taking reserved room back spends no budget
            window_s = protection(cell, tier).window_s
            self._log.record(Eviction(victim.id, job.key.namespace, cell.now_s, cell.now_s + window_s))
        self._decisions.preempted(job, victim, preemptor.key, placed, taken_back=taken_back)
        self.stop(victim, StopCause.PREEMPTED)
        self._wakeups.revisit(job.key)

    def _call_off_successor(self, job: JobState, ended: Assignment) -> None:
        """The task has reached its result before it could be stopped, so it must not run again."""
        successor = job.of_task(ended.task)[-1]
        if successor.withheld and successor.live and {ended.version, successor.version} <= job.current:
            self.advance(structs.replace(successor, stop=StopCause.NOT_NEEDED), successor.progress.ended(End.STOPPED))
            self._log.record(AssignmentDropped(job.key, successor.id))

    def _release(self, job: JobState, ended: Assignment) -> None:
        self._wakeups.note_freed_room(self._cell.row(ended))
        self._wakeups.note_departure(ended.id)
        self._wakeups.note_task_left(job.key)
        self._decisions.released(job, ended)
        if ended.lease or job.by_task[ended.task][-1] != ended.id:
            self._update_successors(job, ended)
            self._log.record(AssignmentDropped(job.key, ended.id))
        if ended.lease and job.live_count:
            return
        if self._must_reconcile(job, ended):
            self._wakeups.revisit(job.key)
        elif job.spec.parallelism:
            self._wakeups.note_unthrottled(job.key)

    def _update_successors(self, job: JobState, ended: Assignment) -> None:
        """Pass on how an attempt ended to the successors that were placed while it was still stopping."""
        last_exit = ended.progress.last_exit
        whole_gang = job.spec.gang and last_exit is not None and last_exit.end in (End.LOST, End.EVICTED)
        for successor in job.members() if whole_gang else job.of_task(ended.task)[-1:]:
            is_waiting = successor.withheld and successor.active and successor.id > ended.id
            if is_waiting and (resumed := attempts.resumed(job, successor, ended)) != successor:
                self._log.record(resumed)

    def _must_reconcile(self, job: JobState, ended: Assignment) -> bool:
        """A job need not be reconciled for a batch task that is done, or has its retry placed."""
        did_its_part = job.spec.gang and attempts.did_its_part(job, ended) and job.live_count > 0
        is_done = (ended.task in job.results or did_its_part) and not ended.stop and not job.complete
        has_its_retry = ended.stop is StopCause.RETRIED and any(each.active for each in job.of_task(ended.task))
        # If the job's own spread holds its other tasks back, then more machines than this one may have opened up.
        return not (is_done or has_its_retry) or bool(job.scheduling.waiting and domain_rules(self._cell, job))
