"""Describes jobs and their tasks for the API."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.cell.memo import Memo
from packhorse.control.admission.dependencies import first_unmet
from packhorse.control.admission.secrets import outdated_secrets
from packhorse.control.decision_text import STOP_TEXT, exit_text
from packhorse.control.jobs.rollouts import canaries_are_healthy, outdated
from packhorse.formats.jobfile.reading import write_job
from packhorse.master.views.charge_text import charge_text
from packhorse.master.views.job_notes import job_notes
from packhorse.master.views.rollout_text import rollout_text
from packhorse.master.views.routes import routes_of
from packhorse.master.views.task_states import TaskStates, Trouble
from packhorse.master.views.waiting import handover_text, held_text, schedule_text, silence_text, volume_text
from packhorse.model.attempt import Assignment, End, StopCause
from packhorse.model.decision import DECLINED, ERROR, Funnel
from packhorse.model.event import NotFoundError, RefusedError
from packhorse.model.job import Awaiting, JobSpec
from packhorse.model.machine import MachineState
from packhorse.model.parts import MAIN
from packhorse.model.rollout import Promotion
from packhorse.model.viewer import Viewer
from packhorse.scheduler import headroom
from packhorse.scheduler.advice import advice_text, smallest_changes
from packhorse.scheduler.engine import explain
from packhorse.scheduler.reasons import funnel_text
from packhorse.wire import api

_BY_CHARGE = ("cpu", "memory", headroom.NAME)  # the filters that use a task's charge


def require_part(spec: JobSpec, part: str) -> None:
    """Raise unless the job's tasks have this part: the main command, an init step or a sidecar."""
    if spec.placed_only:
        raise RefusedError(f"{spec.key} is only placed by Packhorse, not run; its output is with whoever runs it")
    if part not in (names := [*(each.name for each in spec.init + spec.sidecars), MAIN]):
        raise NotFoundError(f"{spec.key} has no part {part[:70]}; it has {', '.join(names)}")


class JobView:
    """Describes one job at one moment. It caches what it computes, so do not keep it while the cell changes."""

    def __init__(self, cell: Cell, job: JobState, viewer: Viewer) -> None:
        self.cell = cell
        self.job = job
        self.viewer = viewer
        self.states = TaskStates(cell, job)
        self._memo = Memo()

    @cached_property
    def _held_text(self) -> str:
        return held_text(self.cell, self.job, self.viewer)

    def require(self, task: int) -> None:
        """Raise NotFoundError unless the job has this task."""
        if not (self.job.by_task.get(task) or (task >= 0 and self.states.is_listed(task))):
            tasks = list(self.states.tasks())
            known = f"its tasks run from {tasks[0]} to {tasks[-1]}" if tasks else "it has none"
            raise NotFoundError(f"{self.job.key} has no task {task}; {known}")

    def assignment(self, task: int) -> Assignment | None:
        return self.states.assignment(task)

    def funnel(self, task: int) -> Funnel | None:
        """Return what blocks a task now, if the scheduler has tried to place it and failed."""
        if self.job.scheduling.causes.get(task, ERROR) in (ERROR, DECLINED) or self._held_text:
            return None
        return self._memo(
            ("funnel", self._reason_key(task), task in self.job.scheduling.on_fallback),
            lambda: explain(self.cell, self.job, task),
        )

    def advice(self, task: int) -> str:
        key = "advice", self._reason_key(task), task in self.job.scheduling.on_fallback
        return self._memo(key, lambda: advice_text(smallest_changes(self.cell, self.job, task, self.viewer)))

    def _reason_key(self, task: int) -> int | None:
        """Return a key that is equal for tasks which wait for the same reason.

        All of a job's waiting tasks do, unless each is tied to its own machine.
        """
        return None if self.cell.own_row(self.job, task) is None else task

    def _waiting_text(self, task: int) -> str:
        if funnel := self.funnel(task):
            sized = any(each.filter in _BY_CHARGE for each in funnel.refusals)
            charge = self._memo("charge", lambda: charge_text(self.cell, self.job)) if sized else ""
            return "; ".join(filter(None, (funnel_text(funnel, self.viewer), charge)))
        if self.job.scheduling.causes.get(task) == ERROR:
            return "the scheduler failed on this job"
        # Only as many tasks as its parallelism allows are tried, and the rest wait for the same reason.
        first = next(iter(self.job.scheduling.waiting), task) if self.job.spec.parallelism else task
        return self._held_text or (self._waiting_text(first) if first != task else "it is waiting for its turn")

    def _reason(self, task: int, state: api.TaskState, shown: Assignment | None) -> str:
        notes = []
        if shown and shown.live and self.cell.machines[shown.machine].state is not MachineState.READY:
            notes.append(silence_text(self.cell, shown, self.viewer))
        if state == "pending" and (volume := self.job.volume(task)):
            notes.insert(0, volume_text(volume, self.viewer))
        if shown and (old := self.states.moving(task)) and old.id < shown.id and shown.active:
            until = ", where it runs until this attempt is healthy" * old.active
            notes.append(f"it is being moved here from {self.viewer.name(old.machine, 'another machine')}{until}")
        if state == "pending" and not (shown and shown.live and self._reason_key(task) is not None):
            if shown and not shown.live and (last := shown.progress.last_exit) and last.end is End.EVICTED:
                notes.append(f"attempt {last.attempt} {exit_text(last)}")
            preempted = shown and shown.stop is StopCause.PREEMPTED and shown.version in self.job.current
            notes += [STOP_TEXT[StopCause.PREEMPTED]] * bool(preempted) + [self._waiting_text(task)]
        elif shown and shown.active and (text := handover_text(self.cell, shown)):
            notes.append(text)
        elif shown and shown.stop:
            if shown.stop.follows_a_failure and (last := shown.last_failure):
                notes.append(f"attempt {last.attempt} {exit_text(last)}")
            notes.append(STOP_TEXT[shown.stop])
        elif shown and shown.progress.new_check_fault:
            notes.append(f"its new check has yet to pass: {shown.progress.new_check_fault}")
        elif shown and shown.progress.health_fault and not shown.progress.healthy:
            notes.append(f"its health check fails: {shown.progress.health_fault}")
        elif shown and shown.live and (preparation := shown.progress.preparation) and not shown.progress.last_exit:
            notes.append(preparation.doing)
        elif task in self.job.scheduling.causes:
            notes.append(f"its replacement is pending: {self._waiting_text(task)}")
        elif shown and (last := shown.progress.last_exit) and state != "succeeded":
            notes.append(f"attempt {last.attempt} {exit_text(last)}" + ("; restarting" if state == "starting" else ""))
        if shown and (names := outdated_secrets(self.cell, shown)):
            notes.append(f"it has an old value of {', '.join(names)}")
        return "; ".join(notes)

    def task(self, task: int) -> api.TaskStatus:
        state = self.states.state(task)
        shown = self.assignment(task)
        reason = self._reason(task, state, shown)
        if shown is None or state == "pending":
            return api.TaskStatus(
                index=task, state=state, attempt=shown.progress.attempt if shown else 0, reason=reason
            )
        progress, viewer = shown.progress, self.viewer
        spec = self.job.specs[shown.version]
        return api.TaskStatus(
            index=task,
            state=state,
            attempt=progress.attempt,
            machine=viewer.field(shown.machine),
            address=viewer.address(self.cell.machines[shown.machine].spec.address, shown.machine),
            ports=dict(zip(sorted(spec.ports), shown.ports, strict=True)),
            gpus=list(shown.gpus),
            exit_code=progress.last_exit.code if progress.last_exit else None,
            reason=reason,
            healthy=progress.healthy,
            failures=progress.failures,
            pid=progress.pid,
            version=shown.version,
            assignment=shown.id,
            image=spec.assets.pin_of(spec.image) if spec.image else None,
            startup=api.StartupTimes(round(shown.queued_s, 3), *structs.astuple(progress.startup))
            if progress.startup
            else None,
            moving_from=viewer.field(old.machine) if (old := self.states.moving(task)) else None,
            outdated_secrets=outdated_secrets(self.cell, shown),
        )

    def summary(self) -> api.JobSummary:
        job = self.job
        counts, healthy = self.states.counts(), self.states.total(attrgetter("healthy"))
        unmet = first_unmet(self.cell, job) if job.job.awaiting is Awaiting.DEPENDENCY and not job.job.stopped else None
        next_at = job.job.cron.next_at if job.job.cron and not job.job.stopped else None
        return api.JobSummary(
            name=job.key.name,
            namespace=job.key.namespace,
            version=job.job.version,
            kind=job.spec.kind.value,
            state=self._overall(counts, healthy),
            counts={str(state): number for state, number in counts.items()},
            healthy=healthy,
            failing=self.states.total(lambda each: each.trouble is Trouble.FAILING),
            note=self._note(self._most_troubled()),
            submitted_at=datetime.fromtimestamp(job.job.submitted_at, UTC),
            priority=job.spec.priority,
            blocked=bool(unmet and unmet.fate),
            next_run_at=datetime.fromtimestamp(next_at, UTC) if next_at else None,
            rollout=self._rollout(),
        )

    def _most_troubled(self) -> int | None:
        if not (worst := self.states.worst_trouble()):
            return None
        tasks = self.states.tasks(lambda each: each.trouble is worst)
        return min(tasks, key=self._is_a_bystander) if self.job.spec.gang else next(tasks)

    def _is_a_bystander(self, task: int) -> bool:
        """Return whether a gang's task was merely stopped, or had succeeded, when the gang failed."""
        return (shown := self.assignment(task)) is not None and bool(shown.stop or shown.result is End.SUCCEEDED)

    def _rollout(self) -> api.RolloutState | None:
        record = self.job.job
        if record.stopped or not record.rollout:
            return "reverted" if record.reversion and not record.stopped else None
        manual = record.spec.update.promote is Promotion.MANUAL and canaries_are_healthy(self.cell, self.job)
        return "halted" if record.rollout.halted else "awaiting_promotion" if manual else "rolling"

    def _note(self, troubled: int | None) -> str:
        if error := self.job.scheduling.error:
            return f"the master hit an internal error{self.viewer.aside(f' while {error}')}; it keeps trying"
        if not self.job.spec.kind.runs_to_completion and (text := rollout_text(self.cell, self.job, self.viewer)):
            ailing = troubled is not None and (self.job.job.reversion or self.states.waits_for_approval)
            return f"{text}; task {troubled}: {self.task(troubled or 0).reason}" if ailing else text
        if troubled is None or self.job.job.awaiting is Awaiting.SCHEDULE:
            return self._job_note()
        return "; ".join(filter(None, (f"task {troubled}: {self.task(troubled).reason}", schedule_text(self.job))))

    def _job_note(self) -> str:
        spec = self.job.spec
        named = [step.spread for step in spec.policy or () if not isinstance(step, str) and step.spread]
        named += [spec.together.within] if spec.together.within != "rack" else []
        if self.cell.machines and (
            absent := [key for key in named if len(self.cell.columns.attribute(key).values) < 2]
        ):
            return f"no machine has the attribute {absent[0]}, so it has no effect"
        has_no_machine = self.job.spec.kind.one_per_machine and not self.states.counts() and not self.job.job.stopped
        return (
            f"no machine is eligible: {funnel_text(explain(self.cell, self.job, None), self.viewer)}"
            if has_no_machine
            else schedule_text(self.job)
        )

    def _overall(self, counts: Counter[api.TaskState], healthy: int) -> api.JobState:
        job = self.job
        total = counts.total()
        # Stopping a job does not change its result.
        has_a_result = job.results and job.complete and not job.spec.schedule
        if job.job.stopped and not has_a_result:
            return "stopping" if job.live_count else "stopped"
        if job.job.awaiting:
            return "scheduled" if job.job.awaiting is Awaiting.SCHEDULE else "pending"
        if job.spec.slots:
            return "running"
        if job.spec.kind.runs_to_completion and counts["succeeded"] + counts["failed"] == total:
            return "failed" if counts["failed"] else "succeeded"
        if (outdated(self.cell, job) and not self.states.waits_for_approval) or self.states.total(
            attrgetter("is_replaced")
        ):
            return "updating"
        if counts["pending"] == total and (total or job.spec.kind.one_per_machine):
            return "pending"
        behind = 0 if self.states.waits_for_approval else job.behind
        return "running" if healthy + behind == total or job.spec.kind.runs_to_completion else "starting"

    def status(self, tasks: Iterable[int]) -> api.JobStatus:
        summary = self.summary()
        fields = {name: getattr(summary, name) for name in summary.__struct_fields__}
        return api.JobStatus(
            **fields,
            tasks=[self.task(task) for task in tasks],
            spec=write_job(self.job.spec),
            charge_note=charge_text(self.cell, self.job),
            notes=job_notes(self.cell, self.job, self.viewer),
            routes=routes_of(self.cell, self.job),
        )
