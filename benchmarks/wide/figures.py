"""The figures of a measurement, and the limits that they are held to."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.wide.row import Row

FACTOR = 10
MOST_GROWTH = 13
LONGEST_WAIT_S = 0.1

_CALLER_NOISE_S = 0.001  # in one measurement, which may hold many runs


@dataclass(frozen=True)
class Cost:
    """What an action cost, as a mean over `runs`."""

    runs: int
    master_cpu_s: float  # over all its processes, less what it uses while idle
    master_noise_s: float  # how far `master_cpu_s` may be off, because the idle rate varies
    caller_cpu_s: float
    wall_s: float
    longest_wait_s: float  # of the prober, in any of the runs

    @staticmethod
    def mean(costs: Sequence["Cost"]) -> "Cost":
        runs = sum(each.runs for each in costs)
        return Cost(
            runs,
            sum(each.master_cpu_s * each.runs for each in costs) / runs,
            sum(each.master_noise_s * each.runs for each in costs) / runs,
            sum(each.caller_cpu_s * each.runs for each in costs) / runs,
            sum(each.wall_s * each.runs for each in costs) / runs,
            max(each.longest_wait_s for each in costs),
        )


@dataclass
class Result:
    """One row in one interface, at both sizes."""

    row: Row
    interface: str
    size: int
    usual: Cost | None = None
    tenfold: Cost | None = None
    error: str = ""

    @property
    def master_growth(self) -> float | None:
        """The growth of the master's CPU time, or None if that time is lost in the noise at the larger size.

        A cost below the noise at the usual size counts as the noise, so that chance cannot make the growth huge.
        """
        if not (self.usual and self.tenfold) or self.tenfold.master_cpu_s <= self.tenfold.master_noise_s:
            return None
        return self.tenfold.master_cpu_s / max(self.usual.master_cpu_s, self.usual.master_noise_s)

    @property
    def caller_growth(self) -> float | None:
        if not (self.usual and self.tenfold):
            return None
        return self.tenfold.caller_cpu_s / max(self.usual.caller_cpu_s, _CALLER_NOISE_S / self.usual.runs)

    @property
    def grows_too_much(self) -> bool:
        return max(self.master_growth or 0, self.caller_growth or 0) > MOST_GROWTH

    @property
    def blocks_others(self) -> bool:
        return any(each and each.longest_wait_s > LONGEST_WAIT_S for each in (self.usual, self.tenfold))
