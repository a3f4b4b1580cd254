"""Defines the settings of a cell."""

from msgspec import Struct

from packhorse.model.rules import Strategy, scorer_for
from packhorse.model.usage import Metering

AS_NEEDED = 0.0
_HELLOS_A_SECOND = 500  # the rate at which agents should reconnect


class Settings(Struct, frozen=True, kw_only=True):
    """The settings that a master runs its cell with. Most come from the options of `packhorse master`."""

    policy: str | tuple[Strategy, ...] = "hybrid"
    lost_after_s: float = 60.0  # how long a machine may be silent before its tasks are replaced
    preemption_gap: int = 10  # a victim's priority is at least this much lower
    production_factor: float = 1.0  # production quota may total this many times the cell's capacity
    ended_tasks_kept: int = 250_000  # beyond this many, the oldest ended jobs are deleted
    # The share of five-minute intervals in which a machine should be able to give production what it wants.
    cpu_goal_percent: float = 99.9
    memory_goal_percent: float = 99.99
    usage_every_s: float = 60.0  # how often agents report usage
    lend_after_s: float | None = 300.0  # how long an attempt runs before its unused charge is lent; None lends nothing
    # How often to pursue every goal of rebalancing, which includes emptying machines. With `AS_NEEDED` the master only
    # repairs placements, and with None it moves tasks only on request.
    rebalance_every_s: float | None = AS_NEEDED
    keep_volumes_s: float = 7 * 86_400.0  # how long a released volume is kept
    slot_life_s: float = 12 * 3600.0  # the longest that a slot lives, however often its lease is renewed
    # These make the scheduler fast. Each can be switched off, to measure its effect.
    equivalence_classes: bool = True
    score_cache: bool = True
    sampling: bool = True

    @property
    def policy_name(self) -> str:
        return self.policy if isinstance(self.policy, str) else ",".join(map(str, self.policy))

    @property
    def scoring_policy(self) -> str:
        return scorer_for(self.policy)

    @property
    def goals_percent(self) -> tuple[float, float]:
        return self.cpu_goal_percent, self.memory_goal_percent

    @property
    def moves_tasks(self) -> bool:
        """Whether the master moves tasks without being asked."""
        return self.rebalance_every_s is not None

    @property
    def metering(self) -> Metering:
        return Metering(self.usage_every_s, self.lend_after_s)

    @property
    def unreachable_after_s(self) -> float:
        return self.lost_after_s / 2

    @staticmethod
    def redial_within_s(machines: int) -> float:
        """Return the time over which agents spread their attempts to reconnect after they lose their master."""
        return machines // 100 * 100 / _HELLOS_A_SECOND

    @property
    def poll_interval_s(self) -> float:
        """How often a machine is polled. It gets three chances to answer before it is unreachable."""
        return self.unreachable_after_s / 3

    @property
    def serving_poll_interval_s(self) -> float:
        """How often a machine with a service's endpoint is polled, so that clients soon leave one that is cut off."""
        return min(self.poll_interval_s, 3.0)
