"""Assignments and their attempts.

An assignment is a task's stay on one machine, and holds its room there. An attempt is one run within that
stay. The master makes assignments; the agent starts attempts, so it can restart a task without the master.
"""

from enum import StrEnum

from msgspec import Struct, field, structs

from packhorse.model.hosting import Lease
from packhorse.model.job import JobKey

FAILING_STREAK = 3  # a task that fails this often in a row counts as one that keeps failing
OVERDUE_S = 60  # a task that has outlived its SIGKILL by this long may never go


class Phase(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"


_PHASE_RANK = {phase: rank for rank, phase in enumerate(Phase)}


class End(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    OOM = "oom"
    STOPPED = "stopped"
    LOST = "lost"
    EVICTED = "evicted"  # by its agent, for want of memory or disk


_NO_RESULT = (End.STOPPED, End.LOST, End.EVICTED)


class Exit(Struct, frozen=True, gc=False, omit_defaults=True):
    """How an attempt ended. Death by signal N is code 128 + N, as in a shell."""

    attempt: int
    end: End
    code: int | None = None
    detail: str = ""
    notice_s: float | None = None  # if it was evicted, the time from SIGTERM until it was gone
    excesses: int = 0  # times in a row that its agent has evicted it for using more than its own
    started: bool = True  # if not, the next attempt takes its number


class Startup(Struct, frozen=True, gc=False, array_like=True):
    """How long each phase of an attempt's start took, by its machine's clock."""

    pull_s: float
    start_s: float  # with its init steps and sidecars
    healthy_s: float | None = None


class Preparation(Struct, frozen=True, gc=False, omit_defaults=True):
    """What an attempt is busy with before its main part starts."""

    step: int
    doing: str
    resolved: dict[str, str] = {}  # what its tags mean, for the master to pin


class Progress(Struct, frozen=True, gc=False, omit_defaults=True):
    """Where an assignment's latest attempt stands. ENDED means that no further attempt will follow."""

    attempt: int = 1
    phase: Phase = Phase.STARTING
    healthy: bool = False
    pid: int | None = None
    failures: int = 0  # of the task, over all its assignments in this version
    streak: int = 0  # failures in a row, with no long run between
    last_exit: Exit | None = None
    relapses: int = 0  # times that this attempt has stopped being healthy
    health_fault: str = field(default="", name="ailment")  # why its health check fails
    preparation: Preparation | None = None
    startup: Startup | None = None
    secrets_revision: int = 0  # of the newest secret that the attempt started with
    new_check_fault: str = ""  # why a check that was changed while it ran has yet to pass
    new_check_reports: int = 0  # times that `new_check_fault` has changed

    def follows(self, other: "Progress") -> bool:
        """Progress only advances, so a late or repeated report changes nothing."""
        if other.phase is Phase.ENDED or self.phase is Phase.ENDED:
            return other.phase is not Phase.ENDED
        return self._rank() > other._rank()

    def _rank(self) -> tuple[int, ...]:
        step = self.preparation.step if self.preparation else 0
        health = self.relapses, self.healthy, bool(self.health_fault), self.new_check_reports
        return self.attempt, _PHASE_RANK[self.phase], step, *health

    def ended(self, end: End, *, started: bool = True) -> "Progress":
        """This progress, cut short without word from the process."""
        last_exit = Exit(self.attempt, end, started=started)
        return structs.replace(self, phase=Phase.ENDED, healthy=False, pid=None, last_exit=last_exit)


class StopCause(StrEnum):
    """Why the master gave up an assignment."""

    JOB_STOPPED = "job_stopped"
    SCALED_DOWN = "scaled_down"
    UPDATED = "updated"
    MACHINE_LOST = "machine_lost"
    MACHINE_UNFIT = "machine_unfit"
    DRAINED = "drained"
    DRAIN_DEADLINE = "drain_deadline"
    TAINTED = "tainted"
    KEEPS_FAILING = "keeps_failing"
    RETRIED = "retried"
    PREEMPTED = "preempted"
    GANG_BROKEN = "gang_broken"
    ROOM_NOT_FREED = "room_not_freed"
    MIGRATED = "migrated"
    SURGE_NEEDED = "surge_needed"
    NOT_NEEDED = "not_needed"
    MOVE_UNDONE = "move_undone"
    RELEASED = "released"
    LEASE_EXPIRED = "lease_expired"
    RECYCLED = "recycled"

    @property
    def gets_notice(self) -> bool:
        return self in (StopCause.PREEMPTED, StopCause.TAINTED, StopCause.DRAIN_DEADLINE)

    @property
    def follows_a_failure(self) -> bool:
        return self in (StopCause.KEEPS_FAILING, StopCause.RETRIED)

    @property
    def keeps_its_place(self) -> bool:
        """Whether the task stops for its own sake, and so gets its next place before any other job is served."""
        return self.follows_a_failure or self in (StopCause.UPDATED, StopCause.DRAINED, StopCause.GANG_BROKEN)


class Assignment(Struct, frozen=True, gc=False, omit_defaults=True):
    """Its times are in cell time."""

    id: int  # unique in the cell, and higher for a later one
    job: JobKey
    version: int
    task: int
    machine: str
    gpus: tuple[int, ...]
    ports: tuple[int, ...]  # in the order of the spec's port names, sorted
    placed_at: float
    progress: Progress
    stop: StopCause | None = None
    last_failure: Exit | None = None  # the last exit before it was asked to stop
    gone_by: float | None = None  # once it is asked to stop, when it will have been killed
    started_at: float | None = None  # of its latest attempt
    healthy_at: float | None = None  # for the first time
    last_error_at: float | None = field(default=None, name="troubled_at")
    awaits: tuple[int, ...] = ()  # assignments that were still leaving the room that it was given
    withheld: bool = False  # its machine is not told until its whole gang has room, or the task has left its last
    queued_s: float = 0.0  # how long the task waited for this place
    moving_since: float | None = None  # since when rebalancing has had another place for the task
    lease: Lease | None = None  # of a slot, which no agent is told of
    failed_on: tuple[str, ...] = ()  # the last machines that the task has left after a failure
    served_before: bool = False  # the task has been healthy in this version, in an earlier assignment

    @property
    def has_served(self) -> bool:
        return self.served_before or self.healthy_at is not None

    @property
    def live(self) -> bool:
        """Whether it still holds room."""
        return self.progress.phase is not Phase.ENDED

    @property
    def active(self) -> bool:
        """Whether it holds room and is meant to."""
        return self.stop is None and self.progress.phase is not Phase.ENDED

    def is_giving_way(self, now_s: float) -> bool:
        """Whether it is stopping for its task's own sake, and can still be expected to end."""
        return bool(self.stop and self.stop.keeps_its_place) and self.live and now_s < (self.gone_by or 0) + OVERDUE_S

    @property
    def result(self) -> End | None:
        """How the task itself finished, if it did: being stopped, evicted or lost is no result."""
        last = self.progress.last_exit
        return None if self.live or last is None or last.end in _NO_RESULT else last.end

    @property
    def failed(self) -> bool:
        return self.result in (End.FAILED, End.OOM)


class Orphan(Struct, frozen=True):
    """An assignment that was written off while its machine was silent. Its attempt may yet be running."""

    assignment: int
    machine: str


class OrphansGone(Struct, frozen=True):
    machine: str
    assignments: list[int]
    at: float  # by the wall clock


def gang_failures(members: list[Assignment]) -> int:
    """How many runs of a gang have failed, given the tasks of its last.

    Tasks tend to crash when a peer goes, so that is no failure after an eviction or the loss of a machine.
    """
    earlier = min((each.progress.failures - each.failed for each in members), default=0)
    lost = any(each.progress.last_exit and each.progress.last_exit.end in (End.LOST, End.EVICTED) for each in members)
    return max(earlier, 0) + (not lost and any(each.failed and not each.stop for each in members))
