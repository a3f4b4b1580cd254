"""Handles leftovers: attempts that have no valid record, because the agent's state was deleted or could not be saved.

A leftover that can still be supervised waits for the master's first order, which decides whether it is adopted or
killed. Any other leftover is killed at once. In both cases the attempt is never started again, and the master is told
that it has gone only when it really has.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from packhorse import background
from packhorse.agent.state import AgentState
from packhorse.drivers.host import Host
from packhorse.drivers.leftovers import Leftover
from packhorse.logbook import event
from packhorse.model.attempt import End, Phase, Progress
from packhorse.model.order import Desired, Report
from packhorse.supervisor.local_assignment import Exited, LocalAssignment

if TYPE_CHECKING:
    from packhorse.drivers.containers.driver import ContainerDriver

_TIMEOUT_S = 10.0  # how long to wait for a kill; a slower one is reported to the master later
_UNKNOWN = Progress(attempt=0)  # it supersedes no progress, so it only tells the master that something is here

log = logging.getLogger(__name__)


class Adoption(NamedTuple):
    """A leftover that the master still wants, with the record that has been made for it."""

    assignment: LocalAssignment
    # Set if the attempt is being killed, in which case no driver should look for it.
    exit: asyncio.Future[Exited] | None


def without_outdated(assignments: Iterable[LocalAssignment], leftovers: Sequence[Leftover]) -> list[LocalAssignment]:
    """Return the assignments, except those whose record is older than a leftover because a later save failed."""
    latest = {each.assignment: each.attempt or 0 for each in sorted(leftovers, key=lambda each: each.attempt or 0)}

    def is_outdated(assignment: LocalAssignment) -> bool:
        has_yet_to_start = not assignment.launched and assignment.progress.phase is Phase.STARTING
        return latest.get(assignment.id, 0) > assignment.progress.attempt - has_yet_to_start

    return [each for each in assignments if not is_outdated(each)]


class Recovery:
    """Kills or adopts the leftovers that were found when the agent started."""

    def __init__(
        self,
        leftovers: Sequence[Leftover],
        assignments: Mapping[int, LocalAssignment],
        state: AgentState,
        host: Host,
        containers: "ContainerDriver | None",
        on_gone: Callable[[int], None],
    ) -> None:
        self._state = state
        self._host = host
        self._containers = containers
        self._on_gone = on_gone
        self._unclaimed: dict[int, Leftover] = {}  # by assignment, until the master's first order
        self._killing: dict[tuple[int, int | None], asyncio.Future[None]] = {}
        self._unwanted: set[int] = set()  # assignments that are being killed
        self._gone: list[int] = []  # assignments that have been killed and not yet reported
        for leftover in sorted(leftovers, key=lambda leftover: -(leftover.attempt or 0)):
            if assignment := assignments.get(leftover.assignment):
                if leftover.attempt and not (assignment.launched and assignment.progress.attempt == leftover.attempt):
                    self._kill(leftover)
            elif self._unclaimed.setdefault(leftover.assignment, leftover) is not leftover or not self._can_be_adopted(
                leftover
            ):
                self._kill(leftover)
        if containers:
            containers.spared = self._unclaimed

    async def settle(self) -> None:
        """Wait a limited time for the kills that are under way."""
        if killing := [each for each in self._killing.values() if not each.done()]:
            await asyncio.wait(killing, timeout=_TIMEOUT_S)

    def take_reports(self, *, everything: bool) -> list[Report]:
        gone, self._gone = self._gone, []
        here = [*self._unclaimed, *self._unwanted] if everything else []
        return [Report(each, _UNKNOWN) for each in here] + [Report(each, _UNKNOWN.ended(End.STOPPED)) for each in gone]

    def may_run(self, assignment_id: int) -> bool:
        return assignment_id in self._unwanted

    def kill_unwanted(self, whole: Desired | None) -> int:
        """Kill the leftovers that the master's whole order omits, and return how many of them were running."""
        wanted = {info.id for order in whole.run for info in order.assignments} if whole else set()
        unwanted = [self._unclaimed.pop(each) for each in self._unclaimed.keys() - wanted]
        for leftover in unwanted:
            self._unwanted.add(leftover.assignment)
            background.start(
                "killing a task that is no longer wanted",
                self._report_when_gone(leftover.assignment, self._kill(leftover)),
            )
        return sum(each.main_runs for each in unwanted)

    def adopt_wanted(self, whole: Desired, now_s: float) -> list[Adoption]:
        adoptions = []
        for template, info in ((order.template, info) for order in whole.run for info in order.assignments):
            if (found := self._unclaimed.pop(info.id, None)) is None:
                continue
            # If the master believes that an attempt is running, `info.attempt` is the number after that attempt's.
            attempt = found.attempt or info.attempt
            last_ended = info.last_exit.attempt if info.last_exit else 0
            if attempt < info.attempt - 1 or attempt <= last_ended < info.attempt:
                self._kill(found)
                continue
            progress = Progress(attempt, failures=info.failures, streak=info.streak, last_exit=info.last_exit)
            assignment = LocalAssignment(
                template=template, info=info, progress=progress, launched=True, launched_s=now_s
            )
            if (found.assignment, found.attempt) in self._killing:
                adoptions.append(Adoption(assignment, background.start("killing a task", self._exit(found, attempt))))
            else:
                about = event("leftover.adopted", assignment=info.id, attempt=attempt)
                log.warning("assignment %s had no record here, and is adopted", info.id, extra=about)
                adoptions.append(Adoption(assignment, None))
        return adoptions

    def _can_be_adopted(self, found: Leftover) -> bool:
        """Return whether the attempt's files still exist. Without its pipe, a process has no log and no exit code."""
        name = str(found.assignment)
        has_pipe = (self._host.records / name / "output").exists()
        has_work = (self._host.workspace.root / name).exists()
        return found.attempt is not None and has_work and (found.in_containers or has_pipe)

    def _kill(self, found: Leftover) -> asyncio.Future[None]:
        if (key := (found.assignment, found.attempt)) not in self._killing:
            if found.main_runs or found.trees:
                about = event("leftover.killed", assignment=found.assignment, attempt=found.attempt)
                log.warning("assignment %s runs with no record here, and is killed", found.assignment, extra=about)
            self._killing[key] = background.start(
                "killing a task that has no record", found.end(self._host, self._containers)
            )
        return self._killing[key]

    async def _exit(self, found: Leftover, attempt: int) -> Exited:
        await self._kill(found)
        detail = "its agent lost its record of it, and killed it" if found.main_runs else "its agent lost its record"
        return Exited(found.assignment, attempt, None, detail=detail, unobserved=not found.main_runs)

    async def _report_when_gone(self, assignment_id: int, killing: asyncio.Future[None]) -> None:
        await killing
        self._unwanted.remove(assignment_id)
        self._gone.append(assignment_id)
        self._state.forget(assignment_id)
        self._on_gone(assignment_id)
        await asyncio.to_thread(self._host.workspace.discard_assignment, assignment_id)
