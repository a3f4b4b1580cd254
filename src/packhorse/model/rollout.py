"""Defines the settings and the state of a rollout, in which a new version of a job replaces the old."""

import math
from enum import StrEnum

from msgspec import Struct

_TRIAL_S = 300.0  # the default length of a trial, unless the job's soak is longer
# By default, one in this many tasks is replaced at a time. The slow pace is for a step that may do harm: a release that
# is healthy for a while and then crashes must not reach a whole job in that time.
_SLOW_ONE_IN, _FAST_ONE_IN = 100, 10


class Promotion(StrEnum):
    """Whether healthy canaries are promoted automatically, or wait for a user."""

    AUTO = "auto"
    MANUAL = "manual"


class Percent(Struct, frozen=True):
    """A number of tasks, given as a share of the job."""

    percent: float  # above 0

    def of(self, tasks: int) -> float:
        return round(self.percent * tasks / 100, 6)


def _rounded_up(amount: int | Percent, tasks: int) -> int:
    return max(math.ceil(amount.of(tasks)), 1) if isinstance(amount, Percent) else amount


class Update(Struct, frozen=True):
    """A job's settings for rollouts.

    `max_surge` and `max_unavailable` are the job's allowance for disruption, which drains and moves also use.
    """

    max_surge: int | Percent | None = None  # how many new tasks may start beside the old ones; None follows the size
    # How many may be down at once. None means 0, or `default_unavailable` if no extra task can run.
    max_unavailable: int | Percent | None = None
    canary: int | Percent = 0  # how many tasks get the new version first
    promote: Promotion = Promotion.AUTO
    soak_s: float = 30.0  # how long canaries must stay healthy
    trial_s: float | None = None  # how long the whole job must then go without a crash
    deadline_s: float = 600.0  # the longest wait for one more task to become healthy
    max_error_rate_percent: float = 20.0  # the version fails if more of its tasks than this do
    auto_revert: bool = True

    def surge(self, tasks: int, *, fast: bool = True) -> int:
        """Return the surge of a job with this many tasks. `fast` chooses between the two paces of the default."""
        if self.max_surge is None:
            return max(tasks // (_FAST_ONE_IN if fast else _SLOW_ONE_IN), 1)
        return _rounded_up(self.max_surge, tasks)

    def default_unavailable(self, tasks: int) -> int:
        """Return how many tasks may be down if no extra task can run, and `max_unavailable` is not set."""
        return self.surge(tasks, fast=False) if self.max_surge is None else 1

    def unavailable(self, tasks: int) -> int | None:
        """Return `max_unavailable` for a job with this many tasks."""
        most = self.max_unavailable
        return math.floor(most.of(tasks)) if isinstance(most, Percent) else most

    def canaries(self, tasks: int) -> int:
        return _rounded_up(self.canary, tasks)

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
    fast: bool = False  # the version has run for long enough to be given the larger default surge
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
