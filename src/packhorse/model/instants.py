"""Parses and formats points in time."""

import re
from datetime import UTC, datetime
from typing import overload

from packhorse.model.quantities import parse_duration

# Dates end with the year 9999. Its first day leaves room for any time zone.
_LATEST_S = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def parse_instant(text: str) -> float:
    """Parse an ISO date or time into seconds since 1970. A time without an offset is in UTC."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a time; write one such as 2027-03-01 or 2027-03-01T09:00Z") from None
    if not 1971 <= moment.year <= 2200:
        raise ValueError("the year must be from 1971 to 2200")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def parse_moment(text: str, now_s: float) -> float:
    """Parse an ISO time, a number of seconds since 1970, `now`, or a duration such as `2h ago`."""
    text = text.strip().removesuffix(" ago")
    if re.fullmatch(r"[0-9]{9,10}(\.[0-9]*)?|0(\.0)?", text):
        return float(text)
    if text == "now" or re.fullmatch(r"-?([0-9.]+ ?[a-z]+ ?)+", text):
        return now_s if text == "now" else max(now_s - parse_duration(text.removeprefix("-")), 0)
    # In a URL, the plus of an offset that was not escaped arrives as a space.
    return parse_instant(re.sub(r"(:[0-9.]+) ([0-9]{2}:[0-9]{2})$", r"\1+\2", text))


def format_instant(wall_s: float) -> str:
    return f"{as_datetime(wall_s):%Y-%m-%dT%H:%M:%SZ}"


@overload
def as_datetime(wall_s: float) -> datetime: ...
@overload
def as_datetime(wall_s: float | None) -> datetime | None: ...
def as_datetime(wall_s: float | None) -> datetime | None:
    """Convert seconds since 1970 to a datetime in UTC.

    A forecast for a long queue can lie beyond any date. Such a time becomes the start of the year 9999.
    """
    return None if wall_s is None else datetime.fromtimestamp(min(wall_s, _LATEST_S), UTC)
