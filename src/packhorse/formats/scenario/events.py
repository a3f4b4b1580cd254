"""Defines the events of a scenario, such as submitting a job or failing a machine."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct

from packhorse.formats.jobfile.hosted import lease_shape
from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.scenario.machines import MACHINES, MAX_MACHINES, TAINTS, ScenarioMachine, flatten
from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import (
    BOOLEAN,
    CPU,
    DURATION,
    PERCENT,
    SIZE,
    whole_number,
)
from packhorse.formats.schema.shapes import Field, Findings, ListOf, Record, Scalar
from packhorse.formats.schema.tree import Node
from packhorse.model.external import TakeLease
from packhorse.model.job import DEFAULT_NAMESPACE, MAX_REPLICAS, JobKey, JobSpec
from packhorse.model.names import JOB_NAME, MACHINE_NAME
from packhorse.model.namespace import NamespaceSpec
from packhorse.model.taint import Taint


class Behaviour(Struct, frozen=True):
    """What a simulated attempt does on its machine."""

    startup_s: float = 0.0  # from starting to being healthy
    shutdown_s: float = 0.0  # from SIGTERM to exiting; infinite if not even SIGKILL ends it
    healthy: bool = True
    runtime_s: float | None = None
    exit_code: int = 0
    cpu_milli: int | None = None  # the CPU that it wants; None means its request
    memory_bytes: int | None = None  # the memory that it uses; None means its request
    disk_bytes: int = 0
    fails_on: tuple[str, ...] = ()  # machines on which it exits 1 at once


class NetworkFaults(Struct, frozen=True):
    """The faults that affect messages between agents and masters, and the time that a commit takes."""

    drop_percent: float = 0.0
    repeat_percent: float = 0.0
    delay_s: float = 0.0  # the longest delay
    commit_s: float = 0.0


class ScenarioEvent(Struct, frozen=True, kw_only=True):
    """One event of a scenario. `verb` says what happens, and only the fields that belong to that verb are set."""

    at_s: float
    verb: str  # the name of the field that says what happens
    job: JobKey | None = None
    spec: JobSpec | None = None
    behave: dict[str, Any] = {}  # fields of Behaviour
    replicas: int = 0
    machines: tuple[str, ...] = ()
    added: tuple[ScenarioMachine, ...] = ()
    taints: tuple[Taint, ...] = ()
    namespace: NamespaceSpec | None = None
    error_rate: tuple[str, float] | None = None  # a namespace, and the percentage
    step_s: float = 0.0
    deadline_s: float | None = None
    duration_s: float = 0.0
    faults: NetworkFaults = NetworkFaults()
    failure: str = ""  # how the next commit fails
    scheduler_name: str = ""  # the name of an external scheduler or a framework
    lag_s: float = 0.0
    lease: TakeLease | None = None


_JOB, _MACHINE_NAMES = scalars.name(JOB_NAME), ListOf(scalars.name(MACHINE_NAME), MAX_MACHINES, or_one=True)
_BEHAVE = Record(
    lambda usage=(), **values: values | dict(usage),
    {
        "startup": Field(DURATION, "The time from starting to being healthy.", "startup_s"),
        "shutdown": Field(
            Scalar(lambda text: math.inf if text == "never" else DURATION.parse(text), str, "a duration, or never"),
            "The time from SIGTERM to exiting.",
            "shutdown_s",
        ),
        "healthy": Field(BOOLEAN, "Whether the attempt becomes healthy."),
        "runtime": Field(DURATION, "How long the attempt runs. By default it runs until stopped.", "runtime_s"),
        "exit_code": Field(whole_number(0, 255), "The exit code at the end of the runtime."),
        "fails_on": Field(_MACHINE_NAMES, "The machines on which the attempt exits with 1 at once."),
        "usage": Field(
            Record(
                dict,
                {
                    "cpu": Field(CPU, "The CPU that the attempt wants. It may get less.", "cpu_milli"),
                    "memory": Field(SIZE, "The memory in use. Above its limit, the attempt dies.", "memory_bytes"),
                    "disk": Field(SIZE, "The scratch space in use.", "disk_bytes"),
                },
            ),
            "The resources that the attempt uses.",
        ),
    },
)


_FAULTS = Record(
    NetworkFaults,
    {
        "drop": Field(PERCENT, "The share of messages that are lost, with their connections.", "drop_percent"),
        "repeat": Field(PERCENT, "The share of messages that arrive again up to a minute later.", "repeat_percent"),
        "delay": Field(DURATION, "The longest that a message takes.", "delay_s"),
        "commit": Field(DURATION, "The time between commits, during which events pile up.", "commit_s"),
    },
)


def _step(text: str) -> float:
    text = text.strip()
    return float(scalars.at_most(DURATION, 365 * 86_400).parse(text.lstrip("+-"))) * (-1 if text[:1] == "-" else 1)


_JOB_VERBS = ("job", "stop", "scale", "promote")
_MACHINE_VERBS = (
    *("fail", "recover", "partition", "heal", "kill_agent", "start_agent"),
    *("drain", "undrain", "cordon", "uncordon", "taint", "abandon"),
)
_OUTAGES = {
    "kill_master": "The leader dies, and starts again after this long.",
    "freeze_master": "The leader is frozen for this long.",
    "database_down": "The database is unavailable for this long.",
    "freeze_writer": "The leader's writer process is frozen for this long, or until the leader kills it.",
}
MASTER_VERBS = ("restart_master", "fail_commit", "kill_writer", *_OUTAGES)
_CRASHES = ("restart_master", "kill_shard", "kill_writer")
SHARD_VERBS = ("kill_shard", "freeze_shard")
EXTERNAL_VERBS = ("scheduler", "framework", "lease")
# These verbs only copy their value into one field of ScenarioEvent.
_FILLS = dict.fromkeys(_MACHINE_VERBS, "machines") | dict.fromkeys((*_OUTAGES, "freeze_shard"), "duration_s")
_FILLS |= {"set_namespace": "namespace", "step_clock": "step_s", "network": "faults", "fail_commit": "failure"}
_FILLS |= {"scheduler": "scheduler_name", "framework": "scheduler_name", "lease": "lease"}
_VERBS = ("run", *_JOB_VERBS, "add", *_CRASHES, "rebalance", "error_rate", "expect", *_FILLS)


def event_shape(policies: Collection[str], namespace: Record) -> Record:
    fields = {
        "at": Field(DURATION, "The time since the start of the run.", "at_s", required=True),
        "run": Field(job_shape(policies), "A job to submit."),
        **{verb: Field(_JOB, "A job's name.") for verb in _JOB_VERBS},
        "namespace": Field(_JOB, "The namespace of the job or the error rate."),
        "behave": Field(_BEHAVE, "What the job's attempts do."),
        "replicas": Field(whole_number(0, MAX_REPLICAS), "The new number of tasks, for `scale`."),
        **{verb: Field(_MACHINE_NAMES, "The names of machines.") for verb in _MACHINE_VERBS},
        "taints": Field(TAINTS, "The taints to add, for `taint`."),
        "deadline": Field(DURATION, "The deadline of a `drain`.", "deadline_s"),
        "add": Field(MACHINES, "New machines."),
        "restart_master": Field(BOOLEAN, "The master forgets its state, and reloads the cell from the database."),
        **{verb: Field(DURATION, meaning) for verb, meaning in _OUTAGES.items()},
        "kill_writer": Field(BOOLEAN, "The leader's writer process dies in its next commit."),
        "kill_shard": Field(BOOLEAN, "One of the leader's two link shards dies, and is started again."),
        "freeze_shard": Field(DURATION, "One of them is frozen for this long, or until the leader kills it."),
        "fail_commit": Field(scalars.one_of(["refused", "ambiguous", "repeated"], str), "How the next commit fails."),
        "network": Field(_FAULTS, "The faults that apply from this time on."),
        "expect": Field(scalars.one_of(["settled"], str), "The run fails unless the machines run what the cell wants."),
        "set_namespace": Field(namespace, "All of a namespace's settings."),
        "error_rate": Field(PERCENT, "An error rate that outside monitoring reports."),
        "rebalance": Field(BOOLEAN, "Plan a round of moves, and make them."),
        "scheduler": Field(_JOB, "A replica of this outside scheduler starts, with the built-in engine."),
        "framework": Field(_JOB, "This framework starts, and takes offers for the jobs that name it."),
        "lease": Field(lease_shape(policies), "A request for a leased slot."),
        "for": Field(DURATION, "How long the scheduler, framework or slot's holder lives.", "duration_s"),
        "lag": Field(DURATION, "How long a scheduler or a framework takes to answer.", "lag_s"),
        "step_clock": Field(Scalar(_step, str, "a duration such as 1d or -1h"), "The wall clock jumps."),
    }
    return Record(_event, fields, review=_review)


def _event(at_s: float, namespace: str = DEFAULT_NAMESPACE, **values: Any) -> ScenarioEvent:
    verb = next(each for each in _VERBS if each in values)
    what = values.pop(verb)
    if verb in EXTERNAL_VERBS:
        values.setdefault("duration_s", math.inf)
    if verb in _FILLS:
        values[_FILLS[verb]] = what
    elif verb == "run":
        values |= {"spec": what, "job": what.key}
    elif verb in _JOB_VERBS:
        values["job"] = JobKey(namespace, what)
    elif verb == "error_rate":
        values["error_rate"] = namespace, what
    elif verb == "add":
        values["added"] = flatten(what)
    return ScenarioEvent(at_s=at_s, verb=verb, **values)


def _review(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    verbs = [each for each in _VERBS if each in given]
    if len(verbs) != 1:
        yield "", f"an event has exactly one of {', '.join(_VERBS)}"
        return
    for name, goes_with in {"behave": ("run", "job"), "replicas": ("scale",), "taints": ("taint",)}.items():
        if name in given and verbs[0] not in goes_with:
            yield name, f"this goes with {' or '.join(goes_with)}"
        elif name not in given and verbs[0] == goes_with[-1]:
            yield verbs[0], f"add `{name}` beside this"
    for name, verbs_taken in {"for": EXTERNAL_VERBS, "lag": EXTERNAL_VERBS[:2]}.items():
        if name in given and verbs[0] not in verbs_taken:
            yield name, f"this goes with {' or '.join(verbs_taken)}"
    if "deadline" in given and verbs[0] != "drain":
        yield "deadline", "this goes with drain"
    if "namespace" in given and verbs[0] not in (*_JOB_VERBS, "error_rate"):
        yield "namespace", "this goes with job, stop, scale, promote or error_rate, or inside run"
    if values.get(verbs[0]) is False:
        yield verbs[0], "write true, or remove the event"
