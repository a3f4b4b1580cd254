"""Defines the settings and the state of a rollout, in which a new version of a job replaces the old."""

from enum import StrEnum

from msgspec import Struct

_TRIAL_S = 300.0  # the default length of a trial, unless the job's soak is longer


class Promotion(StrEnum):
    """Whether healthy canaries are promoted automatically, or wait for a user."""

    AUTO = "auto"
    MANUAL = "manual"


class Update(Struct, frozen=True):
    """A job's settings for rollouts.

    `max_surge` and `max_unavailable` are the job's allowance for disruption, which drains and moves also use.
    """

    max_surge: int = 1  # how many new tasks may start beside the old ones
    max_unavailable: int | None = None  # how many may be down at once; None means 0, or 1 if the surge finds no room
    canary: int = 0  # how many tasks get the new version first
    promote: Promotion = Promotion.AUTO
    soak_s: float = 30.0  # how long canaries must stay healthy
    trial_s: float | None = None  # how long the whole job must then go without a crash
    deadline_s: float = 600.0  # the longest wait for one more task to become healthy
    max_error_rate_percent: float = 20.0  # the version fails if more of its tasks than this do
    auto_revert: bool = True

    @property
    def steady_s(self) -> float:
        """How long a version that has reached every task must run without trouble to be approved."""
        return max(self.soak_s, _TRIAL_S) if self.trial_s is None else self.trial_s


class Rollout(Struct, frozen=True):
    """The state of a new version's trial. All its times are in cell time.

    It holds only what cannot be worked out from the job's versions and assignments.
    """

    fallback: int  # the last good version
    since_s: float  # when the trial began
    healthy_before: int  # how many tasks were healthy then
    promoted: bool  # the canaries have passed, or there are none
    halted: str = ""  # why the version has failed, if it has
    run_since: int | None = None  # the job's `run_since` at the fallback version, if a new run has begun since
    # If the fallback was never healthy, the new version is approved once it is healthy.
    fallback_has_served: bool = True
    paused: bool = False  # updates wait, because too many of the new tasks have just crashed
    rolled_s: float | None = None  # when the version had reached every task

    @property
    def is_updating(self) -> bool:
        """Whether more tasks may be given the new version now."""
        return not (self.halted or self.paused) and self.rolled_s is None


class Floor(Struct, frozen=True):
    """The least charge for a range of versions.

    A smaller version that is on trial is charged as much as the last good one, so that there is room to revert it.
    """

    cpu_milli: int
    memory_bytes: int
    first_version: int
    last_version: int


class Reversion(Struct, frozen=True):
    """Says which failed version was reverted, and why."""

    version: int  # the one that failed
    reason: str
