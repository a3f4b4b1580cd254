"""Defines the job fields that say when tasks start: `gang`, `parallelism`, `after` and `schedule`."""

import zoneinfo
from functools import cache
from typing import Any

from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import BOOLEAN, whole_number
from packhorse.formats.schema.shapes import Field, Findings, ListOf, Record, Scalar, TextOr
from packhorse.model.job import MAX_GANG, MAX_REPLICAS, Dependency, Kind, Until
from packhorse.model.names import JOB_NAME, did_you_mean
from packhorse.model.schedule import Missed, Overlap, Schedule, parse_cron


@cache
def _time_zones() -> dict[str, str]:
    """Map lower-case names to time zones. `localtime` is left out, as it could differ between client and master."""
    return {name.lower(): name for name in sorted(zoneinfo.available_timezones()) if name != "localtime"}


def _time_zone(text: str) -> str:
    if (found := _time_zones().get(text.strip().lower())) is None:
        advice = did_you_mean(text, _time_zones().values()) or "write one such as UTC or Europe/Berlin"
        raise ValueError(f"there is no time zone {text[:60]!r}; {advice}")
    return found


_NAME = scalars.name(JOB_NAME)
_CRON = Scalar(parse_cron, str, 'cron fields such as "0 2 * * *"', {"type": "string"})
_SCHEDULE = TextOr(
    Scalar(lambda text: Schedule(parse_cron(text)), str, _CRON.example, {"type": "string"}),
    Record(
        Schedule,
        {
            "cron": Field(
                _CRON,
                "The minute, hour, day, month and weekday in cron's syntax, or a word such as `@daily`.",
                required=True,
            ),
            "time_zone": Field(
                Scalar(_time_zone, str, "a time zone", {"type": "string"}),
                "The time zone of `cron`, such as `Europe/Berlin`.",
            ),
            "overlap": Field(
                scalars.choice(Overlap),
                "What happens if a run is due while the previous one is still going: `skip`, `queue` or `replace`.",
            ),
            "missed": Field(
                scalars.choice(Missed),
                "What happens to runs that were due while no master was up: `run_once` or `skip`.",
            ),
        },
    ),
)
_DEPENDENCY = TextOr(
    Scalar(lambda text: Dependency(JOB_NAME.check(text.strip())), str, "a job's name", _NAME.json_schema),
    Record(
        Dependency,
        {
            "job": Field(_NAME, "The name of a job in the same namespace.", required=True),
            "until": Field(
                scalars.choice(Until),
                "The state to wait for: `succeeded` or `healthy`.",
                default="`succeeded` for a batch job, otherwise `healthy`",
            ),
        },
    ),
)
BATCH_FIELDS = {
    "gang": Field(BOOLEAN, "Whether all of the job's tasks start, fail and are evicted together."),
    "parallelism": Field(
        whole_number(1, MAX_REPLICAS), "The most tasks of a batch job that run at once.", default="all"
    ),
    "after": Field(
        ListOf(_DEPENDENCY, 1000, or_one=True),
        "Up to 1,000 jobs to wait for before this job starts. An item may be just a job's name.",
    ),
    "schedule": Field(_SCHEDULE, "When a batch job runs. A string stands for `cron` alone."),
}


def review_batch(values: dict[str, Any], kind: Kind | None) -> Findings:
    for name in ("parallelism", "schedule"):
        if name in values and kind not in (None, Kind.BATCH):
            yield name, "this is for a batch job; remove it, or add kind: batch"
    if any(each.job == values.get("name") for each in values.get("after", ())):
        yield "after", "a job cannot come after itself"
    if values.get("gang"):
        if kind is Kind.SYSTEM:
            yield "gang", "a system job's tasks come and go with machines, so it cannot be a gang"
        if "parallelism" in values:
            yield "parallelism", "a gang's tasks all run at once; remove one of the two"
        if values.get("replicas", 1) > MAX_GANG:
            yield "replicas", f"a gang has at most {MAX_GANG:,} tasks"
