"""Keeps one machine's attempts in line with its assignments, whether or not a master can be reached."""

from collections.abc import Iterable

from msgspec import structs

from packhorse.model.attempt import End, Phase, Preparation, Progress, Startup
from packhorse.model.job import TASK_SETTINGS
from packhorse.model.machine import MachineSpec
from packhorse.model.order import AssignmentInfo, Desired, Report, Template
from packhorse.model.quantities import format_duration
from packhorse.supervisor.checks import Checks, CheckVerdict
from packhorse.supervisor.local_assignment import (
    Action,
    Broken,
    Checked,
    Exited,
    LocalAssignment,
    Observation,
    Preparing,
    Ready,
    Started,
    SupervisorStep,
    Verb,
)
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.resource_monitor import ResourceMonitor
from packhorse.supervisor.restarts import RESTART_BACKOFF, after_exit
from packhorse.supervisor.room import fits_beside
from packhorse.supervisor.shortage import NO_SHORTFALL, HostShortfall

# A service counts as healthy only after it has stayed up this long, so a service that crashes at once is never healthy.
SETTLING_S = 1.0

# The master may have a better machine for a batch task's retry. If it says nothing for this long, the retry runs here.
_RETRY_HERE_AFTER_S = 10.0

_NEVER_ARRIVED = Progress(attempt=0).ended(End.STOPPED)


class StaleOrderError(Exception):
    """The order comes from a deposed master, or is older than an order that has already been applied."""


class Supervisor:
    """The state machine that decides when one machine's attempts start, restart, are checked and stop.

    It does no I/O and reads no clock, so the real agent and the simulator run the same code. Its inputs are the
    master's orders (`apply_order`), the drivers' observations (`observe`) and usage readings (`measure`). After any
    input, and at the time that `next_step_s` returns, the caller calls `step` and carries out the result.
    `take_reports` returns what to tell the master.

    - An assignment has at most one attempt at a time. Observations about any other attempt are ignored.
    - Orders are idempotent, and an order that is older than `fence` is refused.
    - Restarts, checks and deadlines need no master. The exception is a reboot, after which nothing starts until the
      master has sent the whole set of assignments.
    - An ended assignment is kept until the master says to forget it, so its result can always be reported again.
    """

    def __init__(
        self,
        machine: MachineSpec,
        saved: Iterable[LocalAssignment] = (),
        fence: tuple[int, int] = (0, 0),
        now_s: float = 0.0,
        *,
        rebooted: bool = False,
    ) -> None:
        self.assignments = {
            assignment.id: assignment for assignment in sorted(saved, key=lambda assignment: assignment.id)
        }
        self.fence = fence  # the highest (epoch, revision) of any order that has been applied
        self._machine = machine
        self._checks = Checks()
        self.monitor = ResourceMonitor(machine, self.assignments)
        self._changed: dict[int, LocalAssignment] = {}
        # With the changed ones, these include all that wait to start or have a timer. The others cost a step nothing.
        self._watched = set(self.assignments)
        self._new: list[LocalAssignment] = []
        self._unreported: dict[int, Progress] = {}
        self._actions: list[Action] = []
        # An attempt may have ended in time while the agent was down, so no deadline applies until its driver has
        # reported on it.
        self._unconfirmed: set[int] = set()
        # After a reboot the tasks may have been replaced elsewhere, so none starts until the master has sent an order.
        self.awaits_master = rebooted
        for assignment in self.assignments.values():
            if assignment.launched and rebooted:
                assignment.started_s = assignment.notice_began_s = None  # the clock has been set back
                self.observe(
                    Exited(assignment.id, assignment.progress.attempt, None, detail="its machine restarted"), now_s
                )
            elif assignment.launched:
                self._unconfirmed.add(assignment.id)
                self._actions.append(Action(Verb.START, assignment))
            assignment.start_at_s = min(assignment.start_at_s, now_s + (0 if rebooted else RESTART_BACKOFF.longest_s))

    def apply_order(self, desired: Desired, now_s: float) -> None:
        """Add, update, stop and forget assignments as the master says. A whole order stops every one that it omits."""
        if (desired.epoch, desired.revision) < self.fence:
            raise StaleOrderError(
                f"it was deposed, or has an older database: its epoch and revision are "
                f"{desired.epoch, desired.revision}, and this machine has seen {self.fence}"
            )
        self.fence = desired.epoch, desired.revision
        self.monitor.metering = desired.metering or self.monitor.metering
        for order in desired.run:
            for info in order.assignments:
                if info.id not in self.assignments:
                    progress = Progress(
                        info.attempt, failures=info.failures, streak=info.streak, last_exit=info.last_exit
                    )
                    self.assignments[info.id] = assignment = LocalAssignment(
                        template=order.template, info=info, progress=progress
                    )
                    assignment.start_at_s = now_s + RESTART_BACKOFF.pause_s(info.streak)
                    self._changed[info.id] = assignment
                    self._new.append(assignment)
                else:
                    self._revise(self.assignments[info.id], order.template, info, now_s)
        unwanted = list(desired.stop)
        if desired.whole:
            self.awaits_master = False
            wanted = {info.id for order in desired.run for info in order.assignments}
            unwanted += [each for each in self.assignments if each not in wanted]
        for assignment_id in unwanted:
            if assignment_id in self.assignments:
                self.request_stop(
                    self.assignments[assignment_id],
                    now_s,
                    evicted=assignment_id in desired.evicted,
                    withdrawn=assignment_id in desired.withdrawn,
                )
            else:
                self._unreported[assignment_id] = _NEVER_ARRIVED
        for assignment_id in desired.forget:
            if assignment_id in self.assignments and self.assignments[assignment_id].progress.phase is Phase.ENDED:
                self._changed.pop(assignment_id, None)
                self._actions.append(Action(Verb.FORGET, self.assignments.pop(assignment_id)))

    def adopt(self, assignment: LocalAssignment) -> None:
        """Take over an assignment whose attempt was found on the machine, though the agent has no record of it."""
        self.assignments[assignment.id] = assignment
        self._watched.add(assignment.id)

    def _revise(self, assignment: LocalAssignment, template: Template, info: AssignmentInfo, now_s: float) -> None:
        """Update the fields that may change during an assignment."""
        if assignment.progress.phase is Phase.ENDED:
            return
        self._take_pins(assignment, template)
        self._take_priority(assignment, template, now_s)
        self._take_secrets(assignment, template)
        if template.sets_settings:
            self._take_settings(assignment, template, now_s)
        if assignment.retry_at_s is not None and info.failures >= assignment.progress.failures:
            assignment.start_at_s, assignment.retry_at_s = assignment.retry_at_s, None

    def _take_secrets(self, assignment: LocalAssignment, template: Template) -> None:
        """Keep new secret values for the next attempt. A running attempt keeps the values that it started with."""
        if template.secrets_revision != assignment.template.secrets_revision:
            fields = {name: getattr(template, name) for name in ("secret_values", "secrets_revision", "assets")}
            assignment.template = structs.replace(assignment.template, **fields)
            self._changed[assignment.id] = assignment

    def _take_settings(self, assignment: LocalAssignment, template: Template, now_s: float) -> None:
        before = assignment.template
        fields = {name: getattr(template, name) for name in (*TASK_SETTINGS, "at_most_once")}
        if all(getattr(before, name) == value for name, value in fields.items()):
            return
        assignment.template = structs.replace(before, **fields)
        self._changed[assignment.id] = assignment
        checks_changed = (before.health, before.liveness) != (template.health, template.liveness)
        if checks_changed and assignment.progress.phase is Phase.RUNNING:
            self._checks.forget(assignment)
            assignment.checks_changed_s = now_s
            assignment.ready |= bool(before.health and not template.health)
            self._report_new_check(assignment, "")

    def _report_new_check(self, assignment: LocalAssignment, fault: str) -> None:
        if bool(fault) != bool((progress := assignment.progress).new_check_fault):
            reports = progress.new_check_reports + 1
            self._advance(assignment, structs.replace(progress, new_check_fault=fault, new_check_reports=reports))

    def _take_pins(self, assignment: LocalAssignment, template: Template) -> None:
        if (known := assignment.template.assets) and template.assets and known.pins != template.assets.pins:
            assignment.template = structs.replace(
                assignment.template, assets=structs.replace(known, pins=template.assets.pins)
            )
            self._changed[assignment.id] = assignment
            self._actions.append(Action(Verb.PROCEED, assignment))

    def _take_priority(self, assignment: LocalAssignment, template: Template, now_s: float) -> None:
        if template.charged.memory_bytes > assignment.template.charged.memory_bytes:
            assignment.memory_growth = assignment.settled_memory_bytes(now_s), now_s
        fields = {name: getattr(template, name) for name in ("priority", "charge", "can_move", "declared")}
        if any(getattr(assignment.template, name) != value for name, value in fields.items()):
            assignment.template = structs.replace(assignment.template, **fields)
            self._priority_changed(assignment)

    def _priority_changed(self, assignment: LocalAssignment) -> None:
        self._changed[assignment.id] = assignment
        self._actions.append(Action(Verb.APPLY_PRIORITY, assignment))

    def measure(self, readings: Iterable[Reading], now_s: float, shortfall: HostShortfall = NO_SHORTFALL) -> None:
        """Take the readings of all attempts that can be read. If resources are short, throttle or evict attempts."""
        self.monitor.take(readings, now_s)
        for assignment, ceiling_milli in self.monitor.new_ceilings():
            assignment.cpu_ceiling_milli = ceiling_milli
            self._priority_changed(assignment)
        for assignment, reason, for_excess in self.monitor.victims(shortfall):
            assignment.evicted_for_excess = for_excess
            if assignment.progress.phase is not Phase.STOPPING:
                self._begin_stopping(assignment, now_s)
            assignment.eviction_reason = reason
            assignment.terminate_at_s = None
            assignment.kill_at_s = now_s

    def request_stop(
        self, assignment: LocalAssignment, now_s: float, *, evicted: bool = False, withdrawn: bool = False
    ) -> None:
        """Stop the assignment for good.

        An `evicted` task gets its eviction notice in place of its grace period. If its endpoint was `withdrawn`, the
        signal waits for the job's `stop_delay`.
        """
        if assignment.stop_requested or assignment.progress.phase is Phase.ENDED:
            return
        assignment.stop_requested = True
        self._changed[assignment.id] = assignment
        if not assignment.launched:
            self._advance(assignment, assignment.progress.ended(End.STOPPED, started=False))
        elif assignment.progress.phase is not Phase.STOPPING:
            signal_s = now_s + (assignment.template.stop_delay_s if withdrawn else 0)
            assignment.notice_began_s = signal_s if evicted else None
            self._begin_stopping(assignment, signal_s)

    def observe(self, seen: Observation, now_s: float) -> None:
        assignment = self.assignments.get(seen.id)
        if assignment is None or not assignment.launched or assignment.progress.attempt != seen.attempt:
            return
        self._unconfirmed.discard(assignment.id)
        match seen:
            case Preparing() if assignment.progress.phase is Phase.STARTING:
                step = assignment.progress.preparation.step + 1 if assignment.progress.preparation else 1
                preparation = Preparation(step, seen.doing, seen.resolved)
                self._advance(assignment, structs.replace(assignment.progress, preparation=preparation))
            case Started() if assignment.progress.phase is Phase.STARTING:
                self._take_start(assignment, seen, now_s)
            case Broken() if assignment.progress.phase is not Phase.STOPPING:
                assignment.failure_reason = seen.reason
                self._begin_stopping(assignment, now_s)
            case Started() | Preparing() | Broken() if (
                assignment.progress.phase is Phase.STOPPING and assignment.terminate_at_s is None
            ):
                # The stop was requested while the attempt was starting, or while the agent was down.
                self._actions.append(
                    Action(Verb.TERMINATE if assignment.kill_at_s is not None else Verb.KILL, assignment)
                )
            case Ready() if seen.health_fault:
                if assignment.progress.phase is Phase.RUNNING:
                    self._set_ready(assignment, False, seen.health_fault)
            case Ready() if not assignment.template.health:
                self._set_ready(assignment, seen.ready)
            case Checked() if (check := assignment.check(seen.verb)) and assignment.progress.phase is Phase.RUNNING:
                self._take_verdict(assignment, seen, self._checks.judge(assignment, check, seen, now_s), now_s)
            case Exited():
                progress = after_exit(assignment, seen, now_s)
                self._checks.forget(assignment)
                assignment.launched = False
                assignment.failure_reason = ""
                assignment.checks_changed_s = None
                assignment.started_s = assignment.terminate_at_s = assignment.kill_at_s = None
                assignment.cpu_ceiling_milli = None
                self.monitor.forget(assignment)
                assignment.start_at_s = now_s + RESTART_BACKOFF.pause_s(progress.streak)
                assignment.retry_at_s = None
                if assignment.template.kind.runs_to_completion and progress.failures > assignment.progress.failures:
                    assignment.retry_at_s = assignment.start_at_s
                    assignment.start_at_s = max(assignment.start_at_s, now_s + _RETRY_HERE_AFTER_S)
                self._advance(assignment, progress)

    def step(self, now_s: float) -> SupervisorStep:
        """Do what is due, and return everything that has been decided since the last step."""
        for assignment in (watched := self._to_watch()):
            if assignment.launched and assignment.id not in self._unconfirmed:
                self._run_timers(assignment, now_s)
        waiting = self._waiting(watched)
        launched = [each for each in self.assignments.values() if each.launched] if waiting else []
        for assignment in waiting:
            if assignment.start_at_s <= now_s and fits_beside(assignment, launched, self._machine, self.monitor.kept):
                assignment.launched = True
                assignment.launched_s = now_s
                assignment.retry_at_s = None
                assignment.progress = structs.replace(
                    assignment.progress, secrets_revision=assignment.template.secrets_revision
                )
                launched.append(assignment)
                self._changed[assignment.id] = assignment
                self._actions.append(Action(Verb.START, assignment))
        step = SupervisorStep(self._new, list(self._changed.values()), self._actions)
        self._new = []
        self._watched = {each.id for each in watched}.union(self._changed)
        self._changed = {}
        self._actions = []
        return step

    def next_step_s(self, now_s: float) -> float | None:
        """Return when `step` will next have something to do, unless an input comes first."""
        watched = self._to_watch()
        times = [assignment.start_at_s for assignment in self._waiting(watched)] + self._checks.times_s()
        for assignment in watched:
            times += [
                each
                for each in (
                    assignment.terminate_at_s,
                    assignment.kill_at_s,
                    _healthy_at_s(assignment),
                    _overrun_at_s(assignment),
                )
                if each is not None
            ]
        return min((each for each in times if each > now_s), default=None)

    def take_reports(self, *, everything: bool = False) -> list[Report]:
        """Return the progress that has not been reported yet, or with `everything`, that of every assignment."""
        if everything:
            self._unreported |= {each: assignment.progress for each, assignment in self.assignments.items()}
        reports = [Report(each, progress) for each, progress in self._unreported.items()]
        self._unreported.clear()
        return reports

    @property
    def has_reports(self) -> bool:
        return bool(self._unreported)

    def _to_watch(self) -> list[LocalAssignment]:
        """Return the assignments that may wait to start or have a timer, oldest first."""
        known = filter(None, map(self.assignments.get, sorted(self._watched.union(self._changed))))
        return [each for each in known if not _has_no_timers(each)]

    def _waiting(self, watched: list[LocalAssignment]) -> list[LocalAssignment]:
        if self.awaits_master:
            return []
        return [each for each in watched if not each.launched and each.progress.phase is Phase.STARTING]

    def _take_start(self, assignment: LocalAssignment, seen: Started, now_s: float) -> None:
        assignment.started_s = now_s
        assignment.ready = seen.ready and not assignment.template.health
        healthy = assignment.ready and assignment.template.kind.runs_to_completion
        startup = Startup(seen.pull_s, _since(assignment.launched_s + seen.pull_s, now_s), 0.0 if healthy else None)
        running = {"phase": Phase.RUNNING, "pid": seen.pid, "preparation": None}
        self._advance(assignment, structs.replace(assignment.progress, healthy=healthy, startup=startup, **running))

    def _set_ready(self, assignment: LocalAssignment, ready: bool, health_fault: str = "") -> None:
        progress, assignment.ready = assignment.progress, ready
        if progress.healthy and not ready:
            self._advance(
                assignment,
                structs.replace(progress, healthy=False, relapses=progress.relapses + 1, health_fault=health_fault),
            )
        elif health_fault and not progress.health_fault:
            self._advance(assignment, structs.replace(progress, health_fault=health_fault))

    def _take_verdict(self, assignment: LocalAssignment, result: Checked, verdict: CheckVerdict, now_s: float) -> None:
        if verdict is CheckVerdict.PASSING and self._checks.all_have_passed(assignment):
            self._report_new_check(assignment, "")
        if verdict is CheckVerdict.UNPROVEN:
            self._report_new_check(assignment, result.fault)
        elif result.verb is Verb.CHECK_HEALTH and verdict is not CheckVerdict.UNCHANGED:
            self._set_ready(assignment, verdict is CheckVerdict.PASSING, result.fault)
        elif result.verb is Verb.CHECK_LIVENESS and verdict is CheckVerdict.FAILING:
            assignment.failure_reason = f"its liveness check failed ({result.fault})"
            self._begin_stopping(assignment, now_s)

    def _run_timers(self, assignment: LocalAssignment, now_s: float) -> None:
        if _due(_healthy_at_s(assignment), now_s):
            if (startup := assignment.progress.startup) and startup.healthy_s is None:
                startup = structs.replace(startup, healthy_s=_since(assignment.started_s or 0, now_s))
            self._advance(
                assignment, structs.replace(assignment.progress, healthy=True, health_fault="", startup=startup)
            )
        if _due(_overrun_at_s(assignment), now_s):
            assignment.failure_reason = (
                f"ran longer than its max_runtime of {format_duration(assignment.template.max_runtime_s or 0)}"
            )
            self._begin_stopping(assignment, now_s)
        if assignment.template.health or assignment.template.liveness:
            self._actions += [Action(verb, assignment) for verb in self._checks.due(assignment, now_s)]
        if _due(assignment.terminate_at_s, now_s):
            assignment.terminate_at_s = None
            self._changed[assignment.id] = assignment
            self._actions.append(Action(Verb.TERMINATE, assignment))
        if _due(assignment.kill_at_s, now_s):
            assignment.kill_at_s = None
            self._changed[assignment.id] = assignment
            self._actions.append(Action(Verb.KILL, assignment))

    def _begin_stopping(self, assignment: LocalAssignment, signal_s: float) -> None:
        assignment.terminate_at_s = (
            signal_s if assignment.progress.phase is Phase.RUNNING or assignment.progress.preparation else None
        )
        assignment.kill_at_s = signal_s + (
            assignment.template.stop_grace_s if assignment.notice_began_s is None else assignment.template.notice_s
        )
        self._checks.forget(assignment)
        self._advance(
            assignment, structs.replace(assignment.progress, phase=Phase.STOPPING, healthy=False, preparation=None)
        )

    def _advance(self, assignment: LocalAssignment, progress: Progress) -> None:
        assignment.progress = self._unreported[assignment.id] = progress
        self._changed[assignment.id] = assignment
        if progress.phase is Phase.ENDED:
            assignment.template = structs.replace(assignment.template, secret_values={}, assets=None)
            self._actions.append(Action(Verb.CLEAN_UP, assignment))


def _since(then_s: float, now_s: float) -> float:
    return round(max(now_s - then_s, 0), 3)


def _due(at_s: float | None, now_s: float) -> bool:
    return at_s is not None and at_s <= now_s


def _has_no_timers(assignment: LocalAssignment) -> bool:
    """Return whether the assignment has no check or deadline to wait for. That is the usual case."""
    template = assignment.template
    return assignment.progress.healthy and template.max_runtime_s is None and not (template.health or template.liveness)


def _healthy_at_s(assignment: LocalAssignment) -> float | None:
    if assignment.progress.phase is not Phase.RUNNING or assignment.progress.healthy or assignment.started_s is None:
        return None
    return assignment.started_s + SETTLING_S if assignment.ready else None


def _overrun_at_s(assignment: LocalAssignment) -> float | None:
    if (
        assignment.progress.phase is not Phase.RUNNING
        or assignment.template.max_runtime_s is None
        or assignment.started_s is None
    ):
        return None
    return assignment.started_s + assignment.template.max_runtime_s
