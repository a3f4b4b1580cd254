"""Defines assignments, their attempts, and the progress that agents report of them.

An assignment is a task's stay on one machine, and holds the task's room there. An attempt is one run within that stay.
The master makes assignments. The agent starts attempts, so it can restart a task without the master.
"""

from enum import StrEnum

from msgspec import Struct, field, structs

from packhorse.model.hosting import Lease
from packhorse.model.job import JobKey

FAILING_STREAK = 3  # a task that fails this often in a row counts as one that keeps failing
OVERDUE_S = 60  # a task that outlives its SIGKILL by this long is no longer expected to end


class Phase(StrEnum):
    """The stages of an attempt, in order."""

    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"


_ENDED = Phase.ENDED  # looking up a member of an enum is slow, and this one is needed many times for each report
_PHASE_RANK = {phase: rank for rank, phase in enumerate(Phase)}


class End(StrEnum):
    """The ways in which an attempt can end."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    OOM = "oom"  # the kernel killed it for lack of memory
    STOPPED = "stopped"  # it was told to stop
    LOST = "lost"  # its machine was lost or rebooted, or could not run it
    EVICTED = "evicted"  # its agent killed it because the machine was short of memory or disk


_NO_RESULT = (End.STOPPED, End.LOST, End.EVICTED)


class Exit(Struct, frozen=True, gc=False, omit_defaults=True):
    """How an attempt ended."""

    attempt: int
    end: End
    code: int | None = None  # death by signal N gives 128 + N, as in a shell
    detail: str = ""
    notice_s: float | None = None  # if it was evicted with a notice, the time from SIGTERM until it was gone
    excesses: int = 0  # how many attempts in a row the agent has evicted for using more than their share
    started: bool = True  # if the attempt never started, the next attempt reuses its number


class Startup(Struct, frozen=True, gc=False, array_like=True):
    """How long each stage of an attempt's start took, by its machine's clock."""

    pull_s: float  # fetching images and artifacts
    start_s: float  # starting, including init steps and sidecars
    healthy_s: float | None = None  # becoming healthy; None until it has


class Preparation(Struct, frozen=True, gc=False, omit_defaults=True):
    """What an attempt is doing before its main part starts, such as pulling an image."""

    step: int  # rises with each report, so that reports can be ordered
    doing: str  # in words, for the user
    resolved: dict[str, str] = {}  # for each image, the digest that the agent found, for the master to pin


class Progress(Struct, frozen=True, gc=False, omit_defaults=True):
    """The state of an assignment's latest attempt, as its agent reports it.

    Each report holds the whole state, and `follows` puts reports in order. A report that is lost, late or repeated
    therefore does no harm. Between two attempts the phase is STARTING. ENDED means that no further attempt will follow
    in this assignment.
    """

    attempt: int = 1  # the attempt's number, which rises over the task's whole life
    phase: Phase = Phase.STARTING
    healthy: bool = False  # whether it is ready for traffic
    pid: int | None = None
    failures: int = 0  # the task's failures over all its assignments in this version; they count against `retries`
    streak: int = 0  # failures in a row, with no long run between them; they set the restart back-off
    last_exit: Exit | None = None  # how the previous attempt ended, or this one once it has
    relapses: int = 0  # how many times this attempt has stopped being healthy
    health_fault: str = field(default="", name="ailment")  # why it is not healthy, if that is known
    preparation: Preparation | None = None
    startup: Startup | None = None
    secrets_revision: int = 0  # the revision of the newest secret that the attempt started with
    new_check_fault: str = ""  # why a check that was changed while the attempt ran has not passed yet
    new_check_reports: int = 0  # how many times `new_check_fault` has changed, so that reports can be ordered

    def follows(self, other: "Progress") -> bool:
        """Whether this progress is later than the other. Progress only advances, and nothing follows ENDED."""
        if other.phase is _ENDED or self.phase is _ENDED:
            return other.phase is not _ENDED
        return self._rank() > other._rank()

    def _rank(self) -> tuple[int, ...]:
        step = self.preparation.step if self.preparation else 0
        health = self.relapses, self.healthy, bool(self.health_fault), self.new_check_reports
        return self.attempt, _PHASE_RANK[self.phase], step, *health

    def ended(self, end: End, *, started: bool = True) -> "Progress":
        """Return this progress as ended, for an attempt whose real exit was not observed."""
        last_exit = Exit(self.attempt, end, started=started)
        return structs.replace(self, phase=Phase.ENDED, healthy=False, pid=None, last_exit=last_exit)


class StopCause(StrEnum):
    """Why the master stopped an assignment. `control/decision_text.py` has a sentence for each cause."""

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
        """Whether this is an eviction, in which the task gets its notice instead of its grace period."""
        return self in (StopCause.PREEMPTED, StopCause.TAINTED, StopCause.DRAIN_DEADLINE)

    @property
    def follows_a_failure(self) -> bool:
        return self in (StopCause.KEEPS_FAILING, StopCause.RETRIED)

    @property
    def keeps_its_place(self) -> bool:
        """Whether the task stops only in order to start again, and so is placed again ahead of the queue."""
        return self.follows_a_failure or self in (StopCause.UPDATED, StopCause.DRAINED, StopCause.GANG_BROKEN)


class Assignment(Struct, frozen=True, gc=False, omit_defaults=True):
    """A task's stay on one machine. It holds the task's room, GPUs and ports there.

    An assignment is *live* until its progress is ENDED, and holds its room for all that time. It is *active* while it
    is live and the master has not told it to stop. Its machine and version never change: a task that moves, or restarts
    for an update, gets a new assignment. A task can have two live assignments while one replaces the other.

    All its times are in cell time.
    """

    id: int  # unique in the cell; a later assignment has a higher id
    job: JobKey
    version: int  # the version of the job that it was placed with
    task: int  # the task's index in its job
    machine: str
    gpus: tuple[int, ...]  # the indexes of its devices on the machine
    ports: tuple[int, ...]  # its ports on the machine, in the sorted order of the spec's port names
    placed_at: float
    progress: Progress
    stop: StopCause | None = None  # set once the master has told it to stop
    last_failure: Exit | None = None  # the last exit before it was told to stop
    gone_by: float | None = None  # once it is told to stop, the time by which it will have been killed
    started_at: float | None = None  # when its latest attempt began to run
    healthy_at: float | None = None  # when it first became healthy
    # When the task last failed or stopped being healthy, here or in an earlier assignment.
    last_error_at: float | None = field(default=None, name="troubled_at")
    awaits: tuple[int, ...] = ()  # the ids of the assignments that were still leaving the room that it was given
    # Whether it is kept from the agent for the moment. It holds its room while it waits, for example until its whole
    # gang has room or the task's previous assignment has ended.
    withheld: bool = False
    queued_s: float = 0.0  # how long the task waited for this assignment
    moving_since: float | None = None  # when rebalancing gave the task another assignment to replace this one
    lease: Lease | None = None  # set if it is a function's slot, which no agent runs
    failed_on: tuple[str, ...] = ()  # the last few machines that the task has left after a failure
    served_before: bool = False  # whether the task has been healthy in this version, in an earlier assignment

    @property
    def has_served(self) -> bool:
        """Whether the task has ever been healthy in this version."""
        return self.served_before or self.healthy_at is not None

    @property
    def live(self) -> bool:
        """Whether it still holds room."""
        return self.progress.phase is not _ENDED

    @property
    def active(self) -> bool:
        """Whether it holds room and has not been told to stop."""
        return self.stop is None and self.progress.phase is not _ENDED

    def is_giving_way(self, now_s: float) -> bool:
        """Whether it is stopping so that its task can start again, and can still be expected to end."""
        return bool(self.stop and self.stop.keeps_its_place) and self.live and now_s < (self.gone_by or 0) + OVERDUE_S

    @property
    def result(self) -> End | None:
        """How the task finished by itself, or None. A task that was stopped, evicted or lost has no result."""
        last = self.progress.last_exit
        return None if self.live or last is None or last.end in _NO_RESULT else last.end

    @property
    def failed(self) -> bool:
        return self.result in (End.FAILED, End.OOM)


class Orphan(Struct, frozen=True):
    """An assignment that the master counted as ended while its machine was silent. It may still be running."""

    assignment: int
    machine: str


class OrphansGone(Struct, frozen=True):
    """A change that says that these orphans have stopped running."""

    machine: str
    assignments: list[int]
    at: float  # in wall time


def gang_failures(members: list[Assignment]) -> int:
    """Return how many runs of a gang have failed, given the assignments of its latest run.

    Tasks tend to crash when a peer disappears. So a run in which any task was evicted or lost does not count as failed.
    """
    earlier = min((each.progress.failures - each.failed for each in members), default=0)
    lost = any(each.progress.last_exit and each.progress.last_exit.end in (End.LOST, End.EVICTED) for each in members)
    return max(earlier, 0) + (not lost and any(each.failed and not each.stop for each in members))
