"""Computes the pause before a retry. Every pause in Packhorse that grows or is jittered comes from here."""

from msgspec import Struct

_MOST_STEPS = 64  # any back-off is at its longest pause by then, and a higher power could overflow


class Backoff(Struct, frozen=True, kw_only=True):
    """A capped exponential back-off. It has no state: the caller counts failures and draws the random numbers."""

    first_s: float
    longest_s: float  # before jitter
    growth: float = 2.0
    jitter: tuple[float, float] = (1.0, 1.0)  # the least and the most that a pause is multiplied by

    def pause_s(self, failures: int) -> float:
        """Return the pause after so many failures in a row, without jitter. There is none before the first failure."""
        if failures < 1:
            return 0.0
        return min(self.first_s * self.growth ** min(failures - 1, _MOST_STEPS), self.longest_s)

    def jittered_s(self, failures: int, random_fraction: float, *, spread_s: float = 0.0) -> float:
        """Return the point at `random_fraction`, from 0 to 1, in the range that jitter allows for the pause.

        The range is extended up to `spread_s`, so that many callers which fail together can be spread further apart.
        """
        pause_s, (least, most) = self.pause_s(failures), self.jitter
        return least * pause_s + random_fraction * (max(most * pause_s, spread_s) - least * pause_s)

    def after_s(self, previous_s: float) -> float:
        """Return the pause that follows `previous_s`, for a caller that keeps the last pause and not a count."""
        return min(previous_s * self.growth, self.longest_s) if previous_s else self.first_s
