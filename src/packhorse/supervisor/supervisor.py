"""Keeps one machine's attempts in line with its assignments, with or without a master."""

from collections.abc import Iterable, Iterator
from itertools import filterfalse

from msgspec import structs

from packhorse.model.attempt import End, Phase, Preparation, Progress, Startup
from packhorse.model.job import TASK_SETTINGS, Kind
from packhorse.model.machine import MachineSpec
from packhorse.model.order import AssignmentInfo, Desired, Report, Template
from packhorse.model.quantities import format_duration
from packhorse.supervisor.checks import Checks, CheckVerdict
from packhorse.supervisor.duty import (
    Action,
    Broken,
    Checked,
    Exited,
    LocalAssignment,
    Observation,
    Orders,
    Preparing,
    Ready,
    Started,
    Verb,
)
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.restarts import LONGEST_PAUSE_S, after_exit, pause_s
from packhorse.supervisor.room import fits_beside
from packhorse.supervisor.shortage import NO_LACK, Lack
from packhorse.supervisor.steward import ResourceMonitor

# A service counts as healthy once it has stayed up this long, so one that dies at once never does.
SETTLING_S = 1.0

# The master may have a better place for a batch task's retry. If it has said nothing by then, the retry is here.
_RETRY_HERE_AFTER_S = 10.0

_NEVER_ARRIVED = Progress(attempt=0).ended(End.STOPPED)


class StaleOrderError(Exception):
    """The order comes from a deposed master, or from before one that was already obeyed."""


class Supervisor:
    def __init__(
        self,
        machine: MachineSpec,
        saved: Iterable[LocalAssignment] = (),
        fence: tuple[int, int] = (0, 0),
        now_s: float = 0.0,
        *,
        rebooted: bool = False,
    ) -> None:
        self.duties = {duty.id: duty for duty in sorted(saved, key=lambda duty: duty.id)}
        self.fence = fence  # the highest (epoch, revision) obeyed
        self._machine, self._checks, self.steward = machine, Checks(), ResourceMonitor(machine, self.duties)
        self._changed: dict[int, LocalAssignment] = {}
        self._new: list[LocalAssignment] = []
        self._unreported: dict[int, Progress] = {}
        self._actions: list[Action] = []
        # An attempt may have ended in good time while the agent was away, so no deadline applies until that is known.
        self._unconfirmed: set[int] = set()
        # After a reboot its tasks may long since have been replaced, so none starts until the master has spoken.
        self.in_doubt = rebooted
        for duty in self.duties.values():
            if duty.launched and rebooted:
                duty.started_s = duty.evicted_s = None  # the clock has been set back
                self.observe(Exited(duty.id, duty.progress.attempt, None, detail="its machine restarted"), now_s)
            elif duty.launched:
                self._unconfirmed.add(duty.id)
                self._actions.append(Action(Verb.START, duty))
            duty.start_at_s = min(duty.start_at_s, now_s + (0 if rebooted else LONGEST_PAUSE_S))

    def obey(self, desired: Desired, now_s: float) -> None:
        if (desired.epoch, desired.revision) < self.fence:
            raise StaleOrderError(
                f"it was deposed, or has an older database: its epoch and revision are "
                f"{desired.epoch, desired.revision}, and this machine has seen {self.fence}"
            )
        self.fence = desired.epoch, desired.revision
        self.steward.metering = desired.metering or self.steward.metering
        for order in desired.run:
            for slot in order.slots:
                if slot.id not in self.duties:
                    progress = Progress(
                        slot.attempt, failures=slot.failures, streak=slot.streak, last_exit=slot.last_exit
                    )
                    self.duties[slot.id] = duty = LocalAssignment(template=order.template, slot=slot, progress=progress)
                    duty.start_at_s = now_s + pause_s(slot.streak)
                    self._changed[slot.id] = duty
                    self._new.append(duty)
                else:
                    self._revise(self.duties[slot.id], order.template, slot, now_s)
        unwanted = list(desired.stop)
        if desired.whole:
            self.in_doubt = False
            wanted = {slot.id for order in desired.run for slot in order.slots}
            unwanted += [each for each in self.duties if each not in wanted]
        for each in unwanted:
            if each in self.duties:
                self.dismiss(
                    self.duties[each], now_s, evicted=each in desired.evicted, withdrawn=each in desired.withdrawn
                )
            else:
                self._unreported[each] = _NEVER_ARRIVED
        for each in desired.forget:
            if each in self.duties and self.duties[each].progress.phase is Phase.ENDED:
                self._changed.pop(each, None)
                self._actions.append(Action(Verb.FORGET, self.duties.pop(each)))

    def _revise(self, duty: LocalAssignment, template: Template, slot: AssignmentInfo, now_s: float) -> None:
        """Take what may change while an assignment lasts."""
        if duty.progress.phase is Phase.ENDED:
            return
        self._take_pins(duty, template)
        self._take_standing(duty, template, now_s)
        self._take_secrets(duty, template)
        if template.sets_settings:
            self._take_settings(duty, template, now_s)
        if duty.retry_at_s is not None and slot.failures >= duty.progress.failures:
            duty.start_at_s, duty.retry_at_s = duty.retry_at_s, None

    def _take_secrets(self, duty: LocalAssignment, template: Template) -> None:
        """The attempt that runs keeps the values that it started with."""
        if template.secrets_revision != duty.template.secrets_revision:
            fields = {name: getattr(template, name) for name in ("secret_values", "secrets_revision", "supplies")}
            duty.template = structs.replace(duty.template, **fields)
            self._changed[duty.id] = duty

    def _take_settings(self, duty: LocalAssignment, template: Template, now_s: float) -> None:
        before = duty.template
        fields = {name: getattr(template, name) for name in (*TASK_SETTINGS, "at_most_once")}
        if all(getattr(before, name) == value for name, value in fields.items()):
            return
        duty.template = structs.replace(before, **fields)
        self._changed[duty.id] = duty
        checks_changed = (before.health, before.liveness) != (template.health, template.liveness)
        if checks_changed and duty.progress.phase is Phase.RUNNING:
            self._checks.forget(duty)
            duty.checks_changed_s = now_s
            duty.ready |= bool(before.health and not template.health)
            self._report_new_check(duty, "")

    def _report_new_check(self, duty: LocalAssignment, fault: str) -> None:
        if bool(fault) != bool((progress := duty.progress).new_check_fault):
            reports = progress.new_check_reports + 1
            self._advance(duty, structs.replace(progress, new_check_fault=fault, new_check_reports=reports))

    def _take_pins(self, duty: LocalAssignment, template: Template) -> None:
        if (known := duty.template.supplies) and template.supplies and known.pins != template.supplies.pins:
            duty.template = structs.replace(duty.template, supplies=structs.replace(known, pins=template.supplies.pins))
            self._changed[duty.id] = duty
            self._actions.append(Action(Verb.PROCEED, duty))

    def _take_standing(self, duty: LocalAssignment, template: Template, now_s: float) -> None:
        if template.charged.memory_bytes > duty.template.charged.memory_bytes:
            duty.grown = duty.settled_memory_bytes(now_s), now_s
        fields = {name: getattr(template, name) for name in ("priority", "charge", "can_move")}
        if any(getattr(duty.template, name) != value for name, value in fields.items()):
            duty.template = structs.replace(duty.template, **fields)
            self._weigh(duty)

    def _weigh(self, duty: LocalAssignment) -> None:
        self._changed[duty.id] = duty
        self._actions.append(Action(Verb.WEIGH, duty))

    def measure(self, readings: Iterable[Reading], now_s: float, lack: Lack = NO_LACK) -> None:
        """Of all the attempts that can be read. When there is too little to go round, this is what acts."""
        self.steward.take(readings, now_s)
        for duty, ceiling_milli in self.steward.new_ceilings():
            duty.cpu_ceiling_milli = ceiling_milli
            self._weigh(duty)
        for duty, reason, for_excess in self.steward.victims(lack):
            duty.ousted_for_excess = for_excess
            if duty.progress.phase is not Phase.STOPPING:
                self._begin_stopping(duty, now_s)
            duty.ousted, duty.terminate_at_s, duty.kill_at_s = reason, None, now_s

    def dismiss(self, duty: LocalAssignment, now_s: float, *, evicted: bool = False, withdrawn: bool = False) -> None:
        if duty.dismissed or duty.progress.phase is Phase.ENDED:
            return
        duty.dismissed = True
        self._changed[duty.id] = duty
        if not duty.launched:
            self._advance(duty, duty.progress.ended(End.STOPPED, started=False))
        elif duty.progress.phase is not Phase.STOPPING:
            signal_s = now_s + (duty.template.stop_delay_s if withdrawn else 0)
            duty.evicted_s = signal_s if evicted else None
            self._begin_stopping(duty, signal_s)

    def observe(self, seen: Observation, now_s: float) -> None:
        duty = self.duties.get(seen.id)
        if duty is None or not duty.launched or duty.progress.attempt != seen.attempt:
            return
        self._unconfirmed.discard(duty.id)
        match seen:
            case Preparing() if duty.progress.phase is Phase.STARTING:
                step = duty.progress.preparation.step + 1 if duty.progress.preparation else 1
                preparation = Preparation(step, seen.doing, seen.resolved)
                self._advance(duty, structs.replace(duty.progress, preparation=preparation))
            case Started() if duty.progress.phase is Phase.STARTING:
                self._take_start(duty, seen, now_s)
            case Broken() if duty.progress.phase is not Phase.STOPPING:
                duty.condemned = seen.reason
                self._begin_stopping(duty, now_s)
            case Started() | Preparing() | Broken() if (
                duty.progress.phase is Phase.STOPPING and duty.terminate_at_s is None
            ):
                # It was dismissed while it started, or while the agent was away.
                self._actions.append(Action(Verb.TERMINATE if duty.kill_at_s is not None else Verb.KILL, duty))
            case Ready() if seen.ailment:
                if duty.progress.phase is Phase.RUNNING:
                    self._set_ready(duty, False, seen.ailment)
            case Ready() if not duty.template.health:
                self._set_ready(duty, seen.ready)
            case Checked() if (check := duty.check(seen.verb)) and duty.progress.phase is Phase.RUNNING:
                self._take_verdict(duty, seen, self._checks.judge(duty, check, seen, now_s), now_s)
            case Exited():
                progress = after_exit(duty, seen, now_s)
                self._checks.forget(duty)
                duty.launched, duty.condemned, duty.checks_changed_s = False, "", None
                duty.started_s = duty.terminate_at_s = duty.kill_at_s = duty.cpu_ceiling_milli = None
                self.steward.forget(duty)
                duty.start_at_s, duty.retry_at_s = now_s + pause_s(progress.streak), None
                if duty.template.kind is Kind.BATCH and progress.failures > duty.progress.failures:
                    duty.retry_at_s = duty.start_at_s
                    duty.start_at_s = max(duty.start_at_s, now_s + _RETRY_HERE_AFTER_S)
                self._advance(duty, progress)

    def step(self, now_s: float) -> Orders:
        """Do what is due, and hand over everything decided since the last step."""
        launched = [duty for duty in self.duties.values() if duty.launched]
        for duty in launched:
            if not _is_at_rest(duty) and duty.id not in self._unconfirmed:
                self._mind(duty, now_s)
        for duty in self._waiting():
            if duty.start_at_s <= now_s and fits_beside(duty, launched, self._machine, self.steward.kept):
                duty.launched, duty.launched_s, duty.retry_at_s = True, now_s, None
                duty.progress = structs.replace(duty.progress, secrets_revision=duty.template.secrets_revision)
                launched.append(duty)
                self._changed[duty.id] = duty
                self._actions.append(Action(Verb.START, duty))
        orders = Orders(self._new, list(self._changed.values()), self._actions)
        self._new, self._changed, self._actions = [], {}, []
        return orders

    def next_step_s(self, now_s: float) -> float | None:
        """When `step` will next have something to do, if nothing else happens first."""
        times = [duty.start_at_s for duty in self._waiting()] + self._checks.times_s()
        for duty in filterfalse(_is_at_rest, self.duties.values()):
            times += [
                each
                for each in (duty.terminate_at_s, duty.kill_at_s, _healthy_at_s(duty), _overrun_at_s(duty))
                if each is not None
            ]
        return min((each for each in times if each > now_s), default=None)

    def take_reports(self, *, everything: bool = False) -> list[Report]:
        if everything:
            self._unreported |= {each: duty.progress for each, duty in self.duties.items()}
        reports = [Report(each, progress) for each, progress in self._unreported.items()]
        self._unreported.clear()
        return reports

    @property
    def has_reports(self) -> bool:
        return bool(self._unreported)

    def _waiting(self) -> Iterator[LocalAssignment]:
        duties = () if self.in_doubt else self.duties.values()
        return (each for each in duties if not each.launched and each.progress.phase is Phase.STARTING)

    def _take_start(self, duty: LocalAssignment, seen: Started, now_s: float) -> None:
        duty.started_s, duty.ready = now_s, seen.ready and not duty.template.health
        healthy = duty.ready and duty.template.kind is Kind.BATCH
        startup = Startup(seen.pull_s, _since(duty.launched_s + seen.pull_s, now_s), 0.0 if healthy else None)
        running = {"phase": Phase.RUNNING, "pid": seen.pid, "preparation": None}
        self._advance(duty, structs.replace(duty.progress, healthy=healthy, startup=startup, **running))

    def _set_ready(self, duty: LocalAssignment, ready: bool, ailment: str = "") -> None:
        progress, duty.ready = duty.progress, ready
        if progress.healthy and not ready:
            self._advance(
                duty, structs.replace(progress, healthy=False, relapses=progress.relapses + 1, ailment=ailment)
            )
        elif ailment and not progress.ailment:
            self._advance(duty, structs.replace(progress, ailment=ailment))

    def _take_verdict(self, duty: LocalAssignment, result: Checked, verdict: CheckVerdict, now_s: float) -> None:
        if verdict is CheckVerdict.PASSING and self._checks.all_have_passed(duty):
            self._report_new_check(duty, "")
        if verdict is CheckVerdict.UNPROVEN:
            self._report_new_check(duty, result.fault)
        elif result.verb is Verb.CHECK_HEALTH and verdict is not CheckVerdict.UNCHANGED:
            self._set_ready(duty, verdict is CheckVerdict.PASSING, result.fault)
        elif result.verb is Verb.CHECK_LIVENESS and verdict is CheckVerdict.FAILING:
            duty.condemned = f"its liveness check failed ({result.fault})"
            self._begin_stopping(duty, now_s)

    def _mind(self, duty: LocalAssignment, now_s: float) -> None:
        if _due(_healthy_at_s(duty), now_s):
            if (startup := duty.progress.startup) and startup.healthy_s is None:
                startup = structs.replace(startup, healthy_s=_since(duty.started_s or 0, now_s))
            self._advance(duty, structs.replace(duty.progress, healthy=True, ailment="", startup=startup))
        if _due(_overrun_at_s(duty), now_s):
            duty.condemned = f"ran longer than its max_runtime of {format_duration(duty.template.max_runtime_s or 0)}"
            self._begin_stopping(duty, now_s)
        if duty.template.health or duty.template.liveness:
            self._actions += [Action(verb, duty) for verb in self._checks.due(duty, now_s)]
        if _due(duty.terminate_at_s, now_s):
            duty.terminate_at_s = None
            self._changed[duty.id] = duty
            self._actions.append(Action(Verb.TERMINATE, duty))
        if _due(duty.kill_at_s, now_s):
            duty.kill_at_s = None
            self._changed[duty.id] = duty
            self._actions.append(Action(Verb.KILL, duty))

    def _begin_stopping(self, duty: LocalAssignment, signal_s: float) -> None:
        duty.terminate_at_s = signal_s if duty.progress.phase is Phase.RUNNING or duty.progress.preparation else None
        duty.kill_at_s = signal_s + (duty.template.stop_grace_s if duty.evicted_s is None else duty.template.notice_s)
        self._checks.forget(duty)
        self._advance(duty, structs.replace(duty.progress, phase=Phase.STOPPING, healthy=False, preparation=None))

    def _advance(self, duty: LocalAssignment, progress: Progress) -> None:
        duty.progress = self._unreported[duty.id] = progress
        self._changed[duty.id] = duty
        if progress.phase is Phase.ENDED:
            duty.template = structs.replace(duty.template, secret_values={}, supplies=None)
            self._actions.append(Action(Verb.CLEAN_UP, duty))


def _since(then_s: float, now_s: float) -> float:
    return round(max(now_s - then_s, 0), 3)


def _due(at_s: float | None, now_s: float) -> bool:
    return at_s is not None and at_s <= now_s


def _is_at_rest(duty: LocalAssignment) -> bool:
    """Nothing about it goes by the clock. Most are so, most of the time."""
    template = duty.template
    return duty.progress.healthy and template.max_runtime_s is None and not (template.health or template.liveness)


def _healthy_at_s(duty: LocalAssignment) -> float | None:
    if duty.progress.phase is not Phase.RUNNING or duty.progress.healthy or duty.started_s is None:
        return None
    return duty.started_s + SETTLING_S if duty.ready else None


def _overrun_at_s(duty: LocalAssignment) -> float | None:
    if duty.progress.phase is not Phase.RUNNING or duty.template.max_runtime_s is None or duty.started_s is None:
        return None
    return duty.started_s + duty.template.max_runtime_s
