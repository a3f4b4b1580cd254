"""Parses cron schedules, and works out when they are next due."""

from datetime import datetime
from enum import StrEnum
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Overlap(StrEnum):
    """What happens to a run that falls due while the previous run is still going."""

    SKIP = "skip"
    QUEUE = "queue"  # it follows the previous run; several that fall due count as one
    REPLACE = "replace"


class Missed(StrEnum):
    """What happens to runs that fell due while there was no master."""

    RUN_ONCE = "run_once"
    SKIP = "skip"


class Schedule(Struct, frozen=True):
    """When a scheduled job runs."""

    cron: str
    time_zone: str = "UTC"
    overlap: Overlap = Overlap.SKIP
    missed: Missed = Missed.RUN_ONCE

    def next_after(self, wall_s: float) -> float | None:
        """Return the next time that a run is due, or None if there is none.

        As in Debian's cron, a fixed time that a change of the clocks skips or repeats is due exactly once.
        """
        start = datetime.fromtimestamp(wall_s, ZoneInfo(self.time_zone))
        # Within a repeated hour the library returns the first occurrence of a time, which may be in the past.
        times = (each.timestamp() for each in CronSim(_NICKNAMES.get(self.cron, self.cron), start))
        return next((each for each in times if each > wall_s), None)

    def local_text(self, wall_s: float) -> str:
        return f"{datetime.fromtimestamp(wall_s, ZoneInfo(self.time_zone)):%Y-%m-%d %H:%M %Z}"


def parse_cron(text: str) -> str:
    cron = " ".join(text.lower().split())
    try:
        if cron not in _NICKNAMES and (len(cron.split()) != 5 or len(cron) > 500):
            raise CronSimError("it needs five fields")
        if Schedule(cron).next_after(0) is None:
            raise CronSimError("that day never comes")
    except (CronSimError, ValueError) as error:
        raise ValueError(
            f"{text[:60]!r} is not a schedule ({str(error).lower()}); "
            'write minute, hour, day, month and weekday, such as "0 2 * * *"'
        ) from None
    return cron
