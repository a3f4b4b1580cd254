"""Defines the job fields for health checks, rolling updates and service discovery."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from msgspec import structs

from packhorse.formats.schema import json_schema, scalars
from packhorse.formats.schema.scalars import BOOLEAN, DURATION, PERCENT, TEXT, at_least, at_most, whole_number
from packhorse.formats.schema.shapes import Field, Findings, ListOf, Record, Scalar, TextOr
from packhorse.formats.schema.tree import Node
from packhorse.model.health import Check
from packhorse.model.job import MAX_REPLICAS, Kind, Port
from packhorse.model.names import JOB_NAME, PORT_NAME, did_you_mean
from packhorse.model.rollout import Percent, Promotion, Update

COMMAND = TextOr(TEXT, ListOf(TEXT, 4096))

_CHECKS = "health", "liveness"
_COUNT = whole_number(0, MAX_REPLICAS)


def _tasks(text: str) -> int | Percent:
    if text.strip().endswith("%"):
        return Percent(percent) if (percent := PERCENT.parse(text)) else 0
    try:
        return int(_COUNT.parse(text))
    except ValueError as error:
        raise ValueError(f"{error}; a percentage such as 25% will do too") from None


_TASKS = Scalar(
    _tasks,
    lambda value: PERCENT.spell(value.percent) if isinstance(value, Percent) else value,
    "a whole number, or a percentage such as 25%",
    json_schema.either(_COUNT.json_schema, PERCENT.json_schema),
)


def _path(text: str) -> str:
    if not text.startswith("/") or len(text) > 2000:
        raise ValueError("write a path, such as /healthz; `port` says where")
    return quote(text, safe="/?&=%:+,;@")


def _review_check(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if "command" in given and {"http", "port"} & given.keys():
        yield "command", "a check is a command, or else is over a port; keep one of them"
    elif "command" in values and not "".join(values["command"]).strip():
        yield "command", "this is empty; name a program to run"
    elif not {"http", "port", "command"} & given.keys():
        yield "", "say how to check: {http: /}, {port: NAME} for TCP, or {command: ...}"


def _review_update(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("max_surge") == values.get("max_unavailable") == 0:
        yield "max_surge", "with no surge and none unavailable, no update could proceed; allow one of them"
    if values.get("promote") is Promotion.MANUAL and not values.get("canary"):
        yield "promote", "there is nothing to promote; add canary: 1"


CHECK = Record(
    Check,
    {
        "http": Field(
            Scalar(_path, str, "a path", json_schema.ABSOLUTE_PATH),
            "A path. A `GET` of the path over plain HTTP must return 200 to 399.",
        ),
        "port": Field(
            scalars.name(PORT_NAME),
            "The name of the port to check. Without `http`, a TCP connection is enough. Loopback is tried first, then "
            "the machine's address.",
            default="the job's only port",
        ),
        "command": Field(
            COMMAND, "A command that must exit with 0. It runs with the task's user, cgroup, directory and variables."
        ),
        "interval": Field(
            at_least(DURATION, 0.1),
            "The time from one result to the next check. A task that is starting is checked more often.",
            "interval_s",
        ),
        "timeout": Field(
            at_most(at_least(DURATION, 0.01), 3600),
            "A check that takes longer than this counts as a failure.",
            "timeout_s",
        ),
        "failures": Field(whole_number(1, 1000), "The check fails after this many failures in a row."),
        "startup": Field(
            DURATION, "Failures do not count until the check has passed once, or this time is over.", "startup_s"
        ),
    },
    review=_review_check,
    hints={"tcp": "write `port: NAME` alone for a TCP check", "path": "unknown field; did you mean `http`?"},
)
_UPDATE = Record(
    Update,
    {
        "max_surge": Field(
            _TASKS,
            "How many new tasks of a service may start beside old ones, including canaries. A percentage of the "
            "job's tasks is rounded up.",
            default="[from 1% to 10%](../guides/services.md#update-a-service), and at least `1`",
        ),
        "max_unavailable": Field(
            _TASKS,
            "How many tasks may be down at once. A percentage is rounded down.",
            default="`0`; [1% and at least `1`](../guides/services.md#update-a-service) if no extra task can run",
        ),
        "canary": Field(
            _TASKS, "How many tasks get the new version before it is promoted. A percentage is rounded up."
        ),
        "promote": Field(
            scalars.choice(Promotion),
            "`auto` promotes the new version after the soak. `manual` waits for `packhorse promote`.",
        ),
        "soak": Field(DURATION, "How long the canaries must run without a crash.", "soak_s"),
        "trial": Field(
            DURATION,
            "How long the whole job must run without a crash before the new version is approved.",
            "trial_s",
            default="`5m`, or `soak` if that is longer",
        ),
        "deadline": Field(
            at_least(DURATION, 1),
            "The longest wait for one more task to become healthy, apart from a wait for promotion.",
            "deadline_s",
        ),
        "max_error_rate": Field(
            PERCENT, "The version fails if more than this share of its tasks fail.", "max_error_rate_percent"
        ),
        "auto_revert": Field(BOOLEAN, "Whether a version that fails is rolled back. Otherwise the update halts."),
    },
    review=_review_update,
)
SERVICE_FIELDS = {
    "aliases": Field(
        ListOf(scalars.name(JOB_NAME), 16, or_one=True),
        "Up to 16 more names by which other jobs in the namespace can find this job.",
    ),
    "health": Field(CHECK, "While this check fails, the task gets no traffic and counts as unavailable."),
    "liveness": Field(CHECK, "When this check fails, the task is restarted."),
    "update": Field(_UPDATE, "How a new version replaces the old one."),
    "stop_delay": Field(
        at_most(DURATION, 300), "The time between removing a task from the job's endpoints and SIGTERM.", "stop_delay_s"
    ),
}


def fill_service(values: dict[str, Any]) -> None:
    for name in _CHECKS:
        if check := values.get(name):
            values[name] = with_port(check, values.get("ports", {}))


def with_port(check: Check, ports: Mapping[str, Port]) -> Check:
    """Give a check that names neither a command nor a port the job's only port."""
    return check if check.command or check.port else structs.replace(check, port=next(iter(ports)))


def review_check_port(field: str, check: Check, ports: Mapping[str, Port]) -> Findings:
    if check.port and check.port not in ports:
        advice = did_you_mean(check.port, ports) or "add it to `ports`"
        yield f"{field}.port", f"there is no port {check.port}; {advice}"
    elif not (check.command or check.port) and len(ports) != 1:
        yield field, "say which `port` to check" if ports else "there is no port to check; add ports: {http: {}}"


def review_service(values: dict[str, Any], given: Mapping[str, Node], kind: Kind | None) -> Findings:
    ports, unreadable = values.get("ports", {}), "ports" in given and "ports" not in values
    for name, check in ((name, values[name]) for name in _CHECKS if name in values and not unreadable):
        yield from review_check_port(name, check, ports)
    if values.get("update", Update()).canary and (kind is Kind.BATCH or values.get("gang")):
        yield "update.canary", "a batch job or a gang changes all at once, so it has no canaries"
