"""Schedules the health and liveness checks of running attempts, and turns their results into verdicts.

Nothing here is saved. A restarted agent keeps each task's last verdict, and counts failures from zero.
"""

from collections.abc import Iterator
from enum import Enum, auto

from msgspec import Struct

from packhorse.model.attempt import Phase
from packhorse.model.health import Check
from packhorse.supervisor.local_assignment import Checked, LocalAssignment, Verb

_EAGER_S = 0.25  # the shortest interval for a task that is starting; it grows to the check's own interval
_NEW_CHECK_S = 60.0  # the master gets at least this long to revert a changed check before failures count
_NEW_CHECK_FAILURES = 3


class CheckVerdict(Enum):
    """What the latest result of a check means for the attempt."""

    PASSING = auto()
    FAILING = auto()
    STARTING = auto()  # the check is failing, but the task still has time to start
    UNPROVEN = auto()  # the check was changed while the task was healthy, and has not passed since
    UNCHANGED = auto()


class _CheckState(Struct):
    attempt: int
    due_s: float | None  # None while a check is under way
    has_passed: bool
    failures: int = 0  # in a row
    excused: int = 0  # how many of the failures came within the startup time


class Checks:
    """The timers and failure counts for all checks on one machine."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, Verb], _CheckState] = {}

    def due(self, assignment: LocalAssignment, now_s: float) -> Iterator[Verb]:
        """Yield the checks that are due. None of them is due again until `judge` has been given its result."""
        for verb in (Verb.CHECK_HEALTH, Verb.CHECK_LIVENESS):
            if assignment.check(verb) is None or assignment.progress.phase is not Phase.RUNNING:
                continue
            state = self._states.get((assignment.id, verb))
            if state is None or state.attempt != assignment.progress.attempt:
                has_passed = (
                    assignment.progress.healthy and verb is Verb.CHECK_HEALTH and assignment.checks_changed_s is None
                )
                state = self._states[assignment.id, verb] = _CheckState(assignment.progress.attempt, now_s, has_passed)
            if state.due_s is not None and state.due_s <= now_s:
                state.due_s = None
                yield verb

    def times_s(self) -> list[float]:
        return [state.due_s for state in self._states.values() if state.due_s is not None]

    def forget(self, assignment: LocalAssignment) -> None:
        for verb in (Verb.CHECK_HEALTH, Verb.CHECK_LIVENESS):
            self._states.pop((assignment.id, verb), None)

    def judge(self, assignment: LocalAssignment, check: Check, result: Checked, now_s: float) -> CheckVerdict:
        if (state := self._states.get((assignment.id, result.verb))) is None:
            return CheckVerdict.UNCHANGED
        is_new = assignment.checks_changed_s is not None and assignment.progress.healthy
        running_s = now_s - (assignment.checks_changed_s or assignment.started_s or 0)
        state.has_passed |= not result.fault
        starting = not state.has_passed and running_s < max(check.startup_s, _NEW_CHECK_S if is_new else 0)
        eager = starting and not is_new
        state.due_s = now_s + (min(max(running_s / 4, _EAGER_S), check.interval_s) if eager else check.interval_s)
        if not result.fault:
            state.failures = state.excused = 0
            return CheckVerdict.PASSING
        state.failures += 1
        state.excused += starting
        if state.failures - state.excused >= check.failures:
            return CheckVerdict.FAILING
        if is_new and not state.has_passed:
            return (
                CheckVerdict.UNPROVEN
                if state.failures >= min(check.failures, _NEW_CHECK_FAILURES)
                else CheckVerdict.UNCHANGED
            )
        return CheckVerdict.STARTING if state.excused and state.failures >= check.failures else CheckVerdict.UNCHANGED

    def all_have_passed(self, assignment: LocalAssignment) -> bool:
        states = (self._states.get((assignment.id, verb)) for verb in (Verb.CHECK_HEALTH, Verb.CHECK_LIVENESS))
        return all(state.has_passed for state in states if state)
