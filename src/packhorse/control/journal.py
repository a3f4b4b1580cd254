"""The one door through which control changes a cell. It notes what to commit, to send and to look at again."""

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.dispatch import Dispatch
from packhorse.model.attempt import Assignment, End, Phase, Progress, StopCause
from packhorse.model.change import AssignmentDropped, Change
from packhorse.model.decision import Decision, Funnel, Grounds, Outcome, decision_id
from packhorse.model.event import Now
from packhorse.model.job import JobKey, Kind, Resources
from packhorse.model.machine import Machine, MachineState
from packhorse.model.plan import Placement, Plan
from packhorse.scheduler.filters import domain_rules


class Journal:
    def __init__(self, cell: Cell, now: Now) -> None:
        self.cell, self.now = cell, now
        self.changes: list[Change] = []
        self.dispatch = Dispatch(cell)
        # Dicts serve as ordered sets.
        self.unsettled: dict[JobKey, None] = dict.fromkeys(cell.jobs)  # jobs to reconcile
        self.arrivals: list[tuple[Resources, int]] = []  # how many more tasks ask for each request
        self.freed_rows: dict[int, None] = {}
        self.machines_changed = self.neighbours_changed = False

    def record(self, change: Change) -> None:
        self.cell.apply(change)
        self.changes.append(change)

    def revisit(self, key: JobKey) -> None:
        self.unsettled[key] = None

    def put_machine(self, machine: Machine) -> None:
        if self.cell.machines.get(machine.name) != machine:
            self.record(machine)
            self.machines_changed = True
            for assignment in self.cell.residents[machine.name].values():
                self.revisit(assignment.job)

    def assign(self, job: JobState, plan: Plan, placement: Placement) -> None:
        """Carry out a placement that the verifier has accepted."""
        counters, earlier = self.cell.counters, job.of_task(placement.task)
        counters.assignment += 1
        assignment = Assignment(
            counters.assignment,
            job.key,
            plan.version,
            placement.task,
            placement.machine,
            placement.gpus,
            placement.ports,
            self.now.wall_s,
            _continued(job, earlier) if earlier else _FIRST,
        )
        self.record(assignment)
        self.dispatch.run(assignment)
        self.neighbours_changed |= job.key in self.cell.labelled
        seq, identity = self._next_decision()
        self.record(
            Decision(
                seq,
                identity,
                self.now.wall_s,
                counters.revision + 1,
                job.key,
                plan.version,
                placement.task,
                Outcome.PLACED,
                "",
                Grounds(plan.funnel, plan.part_names, placement.ranking, plan.ranked_by, placement.narrowed_to),
                assignment.id,
                placement.machine,
                plan.scheduler,
                plan.policy,
                placement.feasible_count,
                sum(placement.ranking[0].parts) if placement.ranking else None,
            )
        )
        for each in earlier:
            if each.live:
                self.revisit(job.key)
            else:
                self.record(AssignmentDropped(job.key, each.id))

    def keep_waiting(self, job: JobState, tasks: list[int], funnel: Funnel, scheduler: str) -> None:
        """Record why these tasks are pending, for those to which it is news."""
        cause, grounds = funnel.cause, Grounds(funnel)
        for task in tasks:
            if job.causes.get(task) != cause:
                head = self._decision(job.key, job.job.version, task, Outcome.PENDING, cause, grounds)
                self.record(structs.replace(head, scheduler=scheduler, feasible_count=0))
                if job.by_task.get(task):  # a surge that cannot be placed changes the rollout
                    self.revisit(job.key)

    def stop(self, assignment: Assignment, cause: StopCause) -> None:
        """Ask for an assignment to end. On a lost machine nobody will answer, so it ends here."""
        stopping = structs.replace(assignment, stop=cause, last_failure=assignment.progress.last_exit)
        if self.cell.machines[assignment.machine].state is MachineState.LOST:
            self.advance(stopping, assignment.progress.ended(End.LOST))
        else:
            self.record(stopping)
            self.dispatch.stop(assignment)

    def advance(self, assignment: Assignment, progress: Progress) -> None:
        job, advanced = self.cell.jobs[assignment.job], structs.replace(assignment, progress=progress)
        self.record(advanced)
        if progress.phase is Phase.ENDED:
            self._release(job, advanced)
        elif job.in_transition:
            self.revisit(job.key)

    def _release(self, job: JobState, ended: Assignment) -> None:
        self.freed_rows[self.cell.row(ended)] = None
        self.neighbours_changed |= job.key in self.cell.labelled
        last_exit = ended.progress.last_exit
        grounds = Grounds(left=ended.machine, stop=ended.stop, exit=last_exit)
        cause = ended.stop or (last_exit.end if last_exit else End.STOPPED)
        head = self._decision(job.key, ended.version, ended.task, Outcome.RELEASED, cause, grounds)
        self.record(structs.replace(head, assignment=ended.id))
        if job.by_task[ended.task][-1] != ended.id:
            self.record(AssignmentDropped(job.key, ended.id))
        # A batch task that ran to its end needs nothing more, and reconciling costs a pass over the job.
        done = job.spec.kind is Kind.BATCH and ended.result and not ended.stop and ended.version in job.current
        # Unless its own tasks are what holds the rest back: then more than this machine may have opened up.
        if not done or (job.waiting and domain_rules(self.cell, job)):
            self.revisit(job.key)

    def _decision(
        self, key: JobKey, version: int, task: int, outcome: Outcome, cause: str, grounds: Grounds
    ) -> Decision:
        revision = self.cell.counters.revision + 1
        return Decision(*self._next_decision(), self.now.wall_s, revision, key, version, task, outcome, cause, grounds)

    def _next_decision(self) -> tuple[int, str]:
        counters = self.cell.counters
        counters.decision += 1
        return counters.decision, decision_id(self.now.wall_s, counters.salt, counters.decision)


_FIRST = Progress()


def _continued(job: JobState, earlier: list[Assignment]) -> Progress:
    """Attempt numbers go on rising wherever the task runs, and a move renews neither retries nor patience."""
    attempt, last = max(each.progress.attempt for each in earlier) + 1, earlier[-1]
    if last.version not in job.current:
        return Progress(attempt)
    in_trouble = last.stop is StopCause.KEEPS_FAILING or not (last.stop or last.live)
    streak, last_exit = (
        (last.progress.streak, last.last_failure or last.progress.last_exit) if in_trouble else (0, None)
    )
    return Progress(attempt, failures=last.progress.failures, streak=streak, last_exit=last_exit)
