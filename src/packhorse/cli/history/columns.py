"""Defines the table columns of each `history` command. JSON and CSV output have every field instead."""

from collections.abc import Callable
from datetime import datetime
from operator import attrgetter
from typing import Any

from packhorse.client import (
    ChangeRecord,
    DecisionRecord,
    Difference,
    MeteredUse,
    Neighbour,
    Occupancy,
    PolicyVersion,
    PreemptionRecord,
    UnmetDemand,
)
from packhorse.model.instants import format_instant
from packhorse.model.job import JobKey
from packhorse.model.quantities import format_duration, format_size, format_thousandths

_Column = Callable[[Any], object]


def _formatted(field: str, format_value: Callable[[Any], object]) -> _Column:
    """Return a column that formats one field of a row, and is empty where the field is None."""
    return lambda row: None if (value := getattr(row, field)) is None else format_value(value)


def _time(field: str) -> _Column:
    def format_value(at: datetime) -> str:
        return format_instant(at.timestamp())

    return _formatted(field, format_value)


def _plain(*fields: str) -> dict[str, _Column]:
    return {field: attrgetter(field) for field in fields}


def _seconds(field: str) -> _Column:
    return _formatted(field, lambda seconds: format_duration(round(seconds, 1)))


def _task(row: Any) -> str:
    return str(JobKey(row.namespace, f"{row.job}/{row.task}"))


_SHAPE: dict[str, _Column] = {
    "cpu": _formatted("cpu_milli", format_thousandths),
    "memory": _formatted("memory_bytes", format_size),
    "gpu": _formatted("gpu_milli", lambda milli: format_thousandths(milli) if milli else None),
}
COLUMNS: dict[type, dict[str, _Column]] = {
    DecisionRecord: {"time": _time("at"), "task": _task, **_plain("version", "outcome", "reason")},
    Occupancy: {
        **_plain("machine"),
        "task": _task,
        "from": _time("opened"),
        "to": lambda row: _time("closed")(row) or ("unknown" if row.released else "now"),
        "written off": lambda row: _time("released")(row) if row.released != row.closed else None,
        **_SHAPE,
        **_plain("purchase"),
    },
    Neighbour: {
        **_plain("machine", "namespace", "job", "stays"),
        "from": _time("first_opened"),
        "to": lambda row: _time("last_closed")(row) or "now",
    },
    PreemptionRecord: {
        "time": _time("at"),
        "task": _task,
        **_plain("machine", "cause"),
        "for": lambda row: JobKey(row.by_namespace, row.by_job) if row.by_job else "another namespace",
        "notice promised": _seconds("notice_promised_s"),
        "given": _seconds("notice_given_s"),
        **_plain("end"),
    },
    PolicyVersion: {
        **_plain("policy", "version"),
        "default": lambda row: "yes" * row.is_default,
        "from": _time("live_from"),
        "to": lambda row: _time("live_until")(row) or "now",
        **_plain("release"),
    },
    ChangeRecord: {"time": _time("at"), **_plain("token", "action", "namespace", "subject", "detail")},
    UnmetDemand: {
        **_plain("region", "zone"),
        **_SHAPE,
        "reason": lambda row: row.reason + " (refused)" * row.refused,
        **_plain("tasks"),
        "waiting now": attrgetter("waiting"),
        "last": _time("last_at"),
    },
    MeteredUse: {
        **_plain("namespace", "purchase"),
        **{
            field.replace("_", " "): _formatted(field, "{:,.4f}".format)
            for field in ("task_hours", "cpu_hours", "memory_gib_hours", "gpu_hours")
        },
    },
    Difference: {"time": _time("at"), "task": _task, **_plain("recorded", "replayed")},
}
