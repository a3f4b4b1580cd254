"""Writes the decisions that say why each task is where it is, or why it waits."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.cell.tenant import RESERVED
from packhorse.control.transaction.change_log import ChangeLog
from packhorse.control.transaction.clock import Clock
from packhorse.control.transaction.decision_context import demand_of, site_of, site_wanted
from packhorse.control.transaction.wakeups import Wakeups
from packhorse.model.attempt import Assignment, End
from packhorse.model.decision import DECLINED, ERROR, Decision, Grounds, Outcome, decision_id, decision_ids
from packhorse.model.job import Awaiting, Job, JobKey
from packhorse.model.move import REQUESTED, Move
from packhorse.model.plan import Placement, Plan
from packhorse.model.recording import CallPurpose, SchedulerCall
from packhorse.scheduler.queue import MAX_REEXPLAINED

EXPLAINED_AT_ONCE = 500
_PLACING = (Outcome.PLACED, Outcome.MIGRATED)
_UNTRIED = (None, ERROR, DECLINED, *Awaiting)  # the causes that do not come from a search for room


class DecisionRecorder:
    """Makes each `Decision`, and records it in the same commit as the change that it explains."""

    def __init__(self, cell: Cell, log: ChangeLog, clock: Clock, wakeups: Wakeups) -> None:
        self._cell, self._log, self._clock, self._wakeups = cell, log, clock, wakeups

    @contextmanager
    def scheduler_call(
        self,
        purpose: CallPurpose,
        job: JobState,
        tasks: list[int],
        replaces: int | None = None,
        move: Move | None = None,
    ) -> Iterator[None]:
        """Record what the scheduler was asked, so that a replay can ask the same and compare the answers.

        Enter this while the cell is still as the scheduler saw it, and act on the scheduler's answer inside.
        """
        counters, position = self._cell.counters, len(self._log)
        first = counters.decision + 1
        asked = purpose, job.key, tasks, len(job.scheduling.waiting), self._cell.now_s, counters.assignment
        on_fallback = replaces is None and tasks[0] in job.scheduling.on_fallback
        yield
        if counters.decision >= first:
            self._log.insert(position, SchedulerCall(*asked, (first, counters.decision), replaces, move, on_fallback))

    def placed(self, job: JobState, plan: Plan, placements: list[Placement], made: list[Assignment]) -> list[Decision]:
        """Record the placements of one plan. What they share is worked out once."""
        counters, machines = self._cell.counters, self._cell.machines
        shared = self._decision(job.job, 0, Outcome.PLACED, "", Grounds(), made[0], plan.scheduler, plan.policy)
        spec, need = job.specs[shared.version], job.needs[shared.version]
        seqs = range(shared.seq, shared.seq + len(made))
        decisions = []
        ids = decision_ids(shared.at, counters.salt, seqs)
        for seq, identity, placement, assignment in zip(seqs, ids, placements, made, strict=True):
            ranking, machine = placement.ranking, machines[placement.machine].spec
            grounds = Grounds(
                plan.funnel,
                plan.part_names,
                ranking,
                plan.ranked_by,
                placement.narrowed_to,
                victims=len(placement.victims),
            )
            decision = structs.replace(
                shared,
                seq=seq,
                id=identity,
                task=placement.task,
                grounds=grounds,
                assignment=assignment.id,
                machine=placement.machine,
                feasible_count=placement.feasible_count,
                score=sum(ranking[0].parts) if ranking else None,
                site=site_of(machine),
                demand=demand_of(spec, need, machine) if need.device_memory_bytes else shared.demand,
            )
            decisions.append(decision)
        counters.decision = seqs[-1]
        self._log.record_placements(decisions)
        return decisions

    def migrated(self, job: JobState, plan: Plan, move: Move, old: Assignment, new: Assignment) -> Decision:
        grounds = Grounds(left=old.machine, by=move.for_job, victims=len(plan.placements[0].victims))
        cause = move.goal or REQUESTED
        decision = self._decision(job.job, old.task, Outcome.MIGRATED, cause, grounds, new, plan.scheduler, plan.policy)
        self._log.record(decision)
        return decision

    def preempted(self, job: JobState, victim: Assignment, by: JobKey, placed: Decision, *, taken_back: bool) -> None:
        """`placed` is the preemptor's decision. `taken_back` says that the victim was using its reserved room."""
        grounds = Grounds(left=victim.machine, by=by, notice_s=job.specs[victim.version].notice_s)
        cause = RESERVED if taken_back else "priority"
        decision = self._decision(job.job, victim.task, Outcome.PREEMPTED, cause, grounds, victim, placed.scheduler)
        self._log.record(structs.replace(decision, preempted_by=placed.id))

    def released(self, job: JobState, ended: Assignment) -> None:
        last_exit = ended.progress.last_exit
        notice_s = job.specs[ended.version].notice_s if ended.stop and ended.stop.gets_notice else None
        grounds = Grounds(left=ended.machine, stop=ended.stop, exit=last_exit, notice_s=notice_s)
        cause = ended.stop or (last_exit.end if last_exit else End.STOPPED)
        self._log.record(self._decision(job.job, ended.task, Outcome.RELEASED, cause, grounds, ended))

    def all_pending(
        self, job: JobState, most: int | None, cause: str, grounds: Grounds, scheduler: str | None = None
    ) -> None:
        """Record why the job's first `most` waiting tasks wait. A long line is finished in the job's later turns."""
        state, kind = job.scheduling, cause if cause in _UNTRIED else "room"
        if most is not None and most < len(state.waiting):
            state.explained_as, tasks = "", list(islice(state.waiting, most))
        else:
            if state.explained_as != kind:
                state.explained_as, state.unexplained = kind, list(state.waiting)
            first, more = islice(state.waiting, MAX_REEXPLAINED), state.unexplained[:EXPLAINED_AT_ONCE]
            del state.unexplained[:EXPLAINED_AT_ONCE]
            tasks = list(dict.fromkeys([*first, *filter(state.waiting.__contains__, more)]))
            if state.unexplained:
                self._wakeups.revisit(job.key)
        self.pending(job, tasks, cause, grounds, scheduler)

    def pending(
        self, job: JobState, tasks: list[int], cause: str, grounds: Grounds, scheduler: str | None = None
    ) -> None:
        """Record why these tasks wait, for each of them whose cause has changed.

        On a busy cell the cause can change at every turn, so only the first few tasks in line get a decision each time.
        """
        for place, task in enumerate(tasks):
            known = job.scheduling.causes.get(task)
            if known != cause and (place < MAX_REEXPLAINED or known in _UNTRIED or cause in _UNTRIED):
                decision = self._decision(job.job, task, Outcome.PENDING, cause, grounds, None, scheduler)
                self._log.record(structs.replace(decision, feasible_count=0))
                is_surge = not job.spec.kind.runs_to_completion and any(each.active for each in job.of_task(task))
                if is_surge or task in job.scheduling.on_fallback:  # the rollout must now go on in another way
                    self._wakeups.revisit(job.key)

    def rejected(self, job: Job, outcome: Outcome, cause: str, grounds: Grounds) -> None:
        """Record the refusal of a version. It has no tasks, so the decision is filed under task 0."""
        self._log.record(self._decision(job, 0, outcome, cause, structs.replace(grounds, tasks=job.spec.replicas)))

    def _decision(
        self,
        job: Job,
        task: int,
        outcome: Outcome,
        cause: str,
        grounds: Grounds,
        assignment: Assignment | None = None,
        scheduler: str | None = None,
        policy: str | None = None,
    ) -> Decision:
        """Number a new decision, which the caller must record."""
        counters, wall_s = self._cell.counters, self._clock.now.wall_s
        counters.decision += 1
        if assignment:
            state, machine = self._cell.jobs[job.key], self._cell.machines[assignment.machine].spec
            spec, need, site = state.specs[assignment.version], state.needs[assignment.version], site_of(machine)
        else:
            need = Need.of(job.spec) if outcome.is_refusal else self._cell.jobs[job.key].need
            spec, machine, site = job.spec, None, site_wanted(job.spec.constraints)
        return Decision(
            seq=counters.decision,
            id=decision_id(wall_s, counters.salt, counters.decision),
            at=wall_s,
            revision=counters.revision + 1,
            job=assignment.job if assignment else job.key,
            version=assignment.version if assignment else job.version,
            task=task,
            outcome=outcome,
            cause=cause,
            grounds=grounds,
            assignment=assignment.id if assignment else None,
            machine=assignment.machine if assignment and outcome in _PLACING else None,
            scheduler=scheduler,
            policy=policy,
            priority=job.spec.priority,
            purchase=spec.purchase.value,
            site=site,
            demand=demand_of(spec, need, machine),
        )
