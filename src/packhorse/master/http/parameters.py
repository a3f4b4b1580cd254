"""Defines the query parameters that several routes share.

Litestar ignores the limits of `Annotated[T, ...] | None`, so each type here has its None inside.
"""

from typing import Annotated

from litestar.params import Parameter

from packhorse.formats.schema.problems import invalid
from packhorse.model.instants import parse_moment
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.names import JOB_NAME, MACHINE_NAME
from packhorse.wire import api

_MOMENT = "ISO 8601, seconds since 1970, or how long ago, such as 2h."

JobName = Annotated[str | None, Parameter(pattern=f"^{JOB_NAME.pattern}$")]
MachineName = Annotated[str | None, Parameter(pattern=f"^{MACHINE_NAME.pattern}$")]
TaskNumber = Annotated[int | None, Parameter(ge=0, le=10 * MAX_REPLICAS)]
IfVersion = Annotated[int | None, Parameter(description="Refuse unless the job is at this version.")]
ShortText = Annotated[str | None, Parameter(pattern=r"^[^\x00]{1,300}$")]
From = Annotated[str | None, Parameter(query="from", max_length=60, description=_MOMENT)]
To = Annotated[str | None, Parameter(query="to", max_length=60, description=_MOMENT)]


def span_of(start: str | None, end: str | None, now_s: float) -> tuple[float | None, float | None]:
    """Parse `from` and `to` as seconds since 1970."""
    try:
        from_s, to_s = (None if each is None else parse_moment(each, now_s) for each in (start, end))
    except ValueError as error:
        raise invalid(str(error)) from None
    if from_s is not None and to_s is not None and from_s > to_s:
        raise invalid("`from` is later than `to`; swap them")
    return from_s, to_s


def check_task(job: str | None, task: int | None) -> None:
    if task is not None and not job:
        raise invalid("name the task's job")


def checked_types(types: list[str]) -> tuple[str, ...]:
    """Validate event types, and return their full names. `placed` is short for `placement.placed`."""
    full = tuple(dict.fromkeys(f"placement.{each.removeprefix('placement.')}" for each in types))
    if unknown := [each for each in full if each not in api.EVENT_TYPES]:
        raise invalid(f"there is no event {unknown[0][:70]!r}; there are {', '.join(api.EVENT_TYPES)}")
    return full
