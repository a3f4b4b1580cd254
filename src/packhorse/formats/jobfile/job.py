"""Defines the job file's fields, their defaults, and the rules that span fields."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from packhorse.formats.jobfile.allow import ALLOW_FIELDS, review_allow
from packhorse.formats.jobfile.batch import BATCH_FIELDS, review_batch
from packhorse.formats.jobfile.containers import (
    ARGUMENTS,
    CONTAINER_FIELDS,
    IMAGE,
    VARIABLES,
    fill_parts,
    review_command,
    review_containers,
)
from packhorse.formats.jobfile.data import DATA_FIELDS, review_data
from packhorse.formats.jobfile.placement import fill_placement, placement_fields, review_placement
from packhorse.formats.jobfile.routes import ROUTE_FIELDS, fill_routes, review_routes
from packhorse.formats.jobfile.service import COMMAND, SERVICE_FIELDS, fill_service, review_service
from packhorse.formats.jobfile.sharing import SHARING_FIELDS, fill_sharing, review_sharing
from packhorse.formats.jobfile.sizing import SIZING_FIELDS, fill_sizing, review_sizing
from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import BANDWIDTH, BOOLEAN, CPU, DURATION, GPU, SIZE, WORD, at_least, whole_number
from packhorse.formats.schema.shapes import Field, Findings, ListOf, MapOf, Record
from packhorse.formats.schema.tree import Node
from packhorse.model.job import BUILT_IN_SCHEDULER, MAX_REPLICAS, JobSpec, Kind, Limits, Port, Resources, port_variable
from packhorse.model.names import JOB_NAME, LABEL_NAME, PORT_NAME, did_you_mean
from packhorse.model.quantities import KIB, MIB, format_size

MAX_JOB_BYTES = 256 * KIB

_MEMORY = at_least(SIZE, MIB)
_PORT_NUMBER = whole_number(1, 65_535)


def _review_resources(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("gpu_models") and not {"gpu", "gpu_memory"} & given.keys():
        yield "gpu_model", "say how much GPU the task needs too, such as gpu: 1"


# `resources` and `limits` are read as dicts, because the defaults of each depend on what the other states.
_RESOURCES = Record(
    dict,
    {
        "cpu": Field(
            at_least(CPU, 1),
            "The number of cores. A task is charged this amount until its use has been measured.",
            "cpu_milli",
        ),
        "memory": Field(
            _MEMORY,
            "The amount of memory. If you state it, it is also the limit, unless you give `limits.memory`.",
            "memory_bytes",
        ),
        "disk": Field(SIZE, "The scratch space on disk.", "disk_bytes"),
        "network": Field(BANDWIDTH, "The network bandwidth.", "network_bps"),
        "gpu": Field(
            GPU, "A part of one GPU (`0.5`), or a number of whole idle GPUs on one machine (`4`).", "gpu_milli"
        ),
        "gpu_memory": Field(
            SIZE,
            "With `gpu`, the least memory that each GPU must have. Without it, the task gets this much of one GPU.",
            "gpu_memory_bytes",
        ),
        "gpu_model": Field(
            ListOf(WORD, 32, or_one=True),
            "The acceptable GPU models, as `packhorse machines` shows them. Case is ignored.",
            "gpu_models",
            default="any",
        ),
        "custom": Field(
            MapOf(scalars.name(LABEL_NAME), whole_number(0, 10**12), 16, "{licence: 1}"),
            "Counted resources that agents declare with `--resource`, such as `{licence: 1}`.",
        ),
    },
    review=_review_resources,
    hints={
        "requests": "put cpu and memory directly under `resources`",
        "limits": "`limits` goes beside `resources`",
    },
)
_LIMITS = Record(
    dict,
    {
        "cpu": Field(
            scalars.or_unlimited(at_least(CPU, 10)),
            "A task is throttled above this many cores.",
            "cpu_milli",
            always=True,
        ),
        "memory": Field(
            scalars.or_unlimited(_MEMORY),
            "A task is killed above this much memory. `unlimited` leaves only the namespace's default limit.",
            "memory_bytes",
            always=True,
            default="`resources.memory`, if it is stated",
        ),
        "processes": Field(whole_number(1, 4_000_000), "The most processes and threads that a task may have at once."),
    },
)
_PORT = Record(
    Port,
    {
        "host": Field(_PORT_NUMBER, "A fixed port on the machine.", default="any free port"),
        "to": Field(_PORT_NUMBER, "The port that the container listens on."),
        "service": Field(_PORT_NUMBER, "The port on the job's service address.", default="`to`, or else `host`"),
    },
)
_HINTS = {
    theirs: f"unknown field; did you mean `{ours}`?"
    for theirs, ours in {
        "count": "replicas",
        "environment": "env",
        "cmd": "command",
        "entrypoint": "command",
        "init_containers": "init",
        "type": "kind",
        "depends_on": "after",
        "cron": "schedule",
        "healthcheck": "health",
        "readiness": "health",
        "patience": "lost_after",
        "resumable": "movable",
    }.items()
}


def job_shape(policies: Collection[str]) -> Record:
    """Return the shape of one job. `policies` are the names that its `policy` may have."""
    return _job_shape(tuple(policies))


@lru_cache(8)
def _job_shape(policies: tuple[str, ...]) -> Record:
    fields = {
        "name": Field(
            scalars.name(JOB_NAME),
            "The job's name, which is unique in its namespace. It has up to 63 lower-case letters, digits, `-` and "
            "`_`.",
            required=True,
        ),
        "namespace": Field(
            scalars.name(JOB_NAME), "The namespace that owns the job. `-n` or a `client.toml` can name another default."
        ),
        "kind": Field(scalars.choice(Kind), "The kind of job: `service`, `batch` or `system`."),
        "replicas": Field(
            whole_number(0, MAX_REPLICAS),
            "The number of tasks, up to 100,000. A system job has one task on each eligible machine instead.",
        ),
        "image": Field(IMAGE, "The container image to run. Without an image, the command runs as a plain process."),
        "command": Field(
            COMMAND, "What each task runs. A list is a program and its arguments, and a string is run by `/bin/sh -c`."
        ),
        "args": Field(
            ARGUMENTS, "Arguments for the image's own entrypoint. A job cannot have both `command` and `args`."
        ),
        "env": Field(
            VARIABLES, "Environment variables. Numbers and booleans are passed as written, so `1.10` stays `1.10`."
        ),
        **CONTAINER_FIELDS,
        **DATA_FIELDS,
        "resources": Field(_RESOURCES, "What each task requests."),
        "limits": Field(_LIMITS, "The limits that the kernel enforces on each task."),
        **SIZING_FIELDS,
        "ports": Field(
            MapOf(scalars.name(PORT_NAME), _PORT, 64, "{http: {}}"),
            "Maps names to ports, such as `{http: {}}`. A task finds each number in `PORT_<NAME>`.",
        ),
        **ROUTE_FIELDS,
        **ALLOW_FIELDS,
        **SHARING_FIELDS,
        **placement_fields(policies),
        "scheduler": Field(
            scalars.name(JOB_NAME),
            "The scheduler that places the tasks: `default`, or the name of an outside scheduler.",
        ),
        **BATCH_FIELDS,
        "retries": Field(
            whole_number(0, 10_000), "How many times each failed task of a batch job is tried again.", default="`0`"
        ),
        "max_runtime": Field(
            at_least(DURATION, 0.001),
            "An attempt that runs longer than this is stopped, and counts as failed.",
            "max_runtime_s",
        ),
        **SERVICE_FIELDS,
        "stop_grace": Field(DURATION, "The time between SIGTERM and SIGKILL when a task is stopped.", "stop_grace_s"),
        "lost_after": Field(
            at_least(DURATION, 1),
            "How long a machine may be silent before the job's tasks there are replaced.",
            "lost_after_s",
            default="the cell's setting",
        ),
        "at_most_once": Field(BOOLEAN, "Whether a task is replaced only once its old attempt is known to be dead."),
    }
    return Record(_build, fields, review=_review, hints=_HINTS)


def _build(resources: dict[str, Any] | None = None, limits: dict[str, Any] | None = None, **values: Any) -> JobSpec:
    resources, limits = dict(resources or {}), dict(limits or {})
    if "memory_bytes" in resources:
        limits.setdefault("memory_bytes", resources["memory_bytes"])
    for amount in ("cpu_milli", "memory_bytes"):  # a default request never exceeds a stated limit
        if limits.get(amount):
            resources.setdefault(amount, min(limits[amount], getattr(Resources(), amount)))
    if values.get("kind") is Kind.BATCH:
        values.setdefault("retries", 0)
    resources["custom"] = tuple((name, count) for name, count in resources.get("custom", {}).items() if count)
    asked = Resources(**resources)
    fill_sharing(values)
    fill_sizing(values)
    fill_service(values)
    fill_routes(values)
    fill_parts(values)
    fill_placement(values, asked)
    return JobSpec(resources=asked, limits=Limits(**limits), **values)


def _review(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    kind = values.get("kind", None if "kind" in given else Kind.SERVICE)  # None if it could not be read
    command = values.get("command")
    if not {"command", "image"} & given.keys():
        yield "command", "a job needs a command or an image"
    yield from review_command(values, given)
    yield from review_containers(values, given)
    if kind is Kind.SYSTEM and values.get("replicas", 1) != 1:
        yield "replicas", "a system job runs once on each eligible machine; remove this"
    if kind not in (None, Kind.BATCH) and "retries" in given:
        yield "retries", f"a {kind} job is restarted for ever; remove this, or add kind: batch"
    if values.get("at_most_once") and "lost_after" in given:
        yield "lost_after", "an at_most_once job waits for its machine for ever; remove one of the two"
    if kind is Kind.SYSTEM and values.get("scheduler", BUILT_IN_SCHEDULER) != BUILT_IN_SCHEDULER:
        yield "scheduler", "a system job runs on every eligible machine, so there is nothing to choose; remove this"
    if kind is Kind.SYSTEM and "lost_after" in given:
        yield "lost_after", "a system job's tasks never move; remove this"
    for name, amount in (("cpu", "cpu_milli"), ("memory", "memory_bytes")):
        limit = values.get("limits", {}).get(amount)
        if limit and limit < values.get("resources", {}).get(amount, 0):
            yield f"limits.{name}", f"this is less than the request; raise it, or lower resources.{name}"
    yield from review_sharing(values, kind)
    yield from review_sizing(values, kind)
    yield from review_placement(values, kind)
    yield from review_data(values, given)
    yield from review_batch(values, kind)
    yield from review_service(values, given, kind)
    yield from review_routes(values, given, kind)
    yield from review_allow(values, given)
    yield from _review_variables(command, values.get("env", {}), values.get("ports", None if "ports" in given else {}))
    yield from _review_ports(values.get("ports", {}), in_container="image" in given)
    if len(msgspec.json.encode(values)) > MAX_JOB_BYTES:
        yield "", f"the job is over the limit of {format_size(MAX_JOB_BYTES)}; move large values into files"


def _review_variables(command: object, env: dict[str, str], ports: dict[str, Port] | None) -> Findings:
    if ports is None:  # `ports` could not be read, which has been reported already
        return
    given = [port_variable(name) for name in ports]
    for name in env:
        if name in given or name.startswith("PACKHORSE_") or name == "CUDA_VISIBLE_DEVICES":
            yield f"env.{name}", "Packhorse sets this variable; remove it, or choose another name"
    if isinstance(command, tuple) and not {"-c", "-ec"} & set(command):
        for name in re.findall(r"(?<!\$)\$\{(PORT_\w+)\}", " ".join(command)):
            if name not in given and name not in env:
                yield "command", f"there is no {name}; " + (did_you_mean(name, given) or "add it under `ports`")


def _review_ports(ports: dict[str, Port], *, in_container: bool) -> Findings:
    owners: dict[object, str] = {}
    for name, port in ports.items():
        claims = port_variable(name), port.host, port.to, port.on_service_address
        for kind, claim in enumerate(claims):
            if claim and owners.setdefault((kind, claim), name) != name:
                yield (
                    f"ports.{name}",
                    f"{claim} is already taken by the port {owners[kind, claim]}; change one of them",
                )
                break
        if port.to and not in_container:
            yield (
                f"ports.{name}.to",
                f"only a container has ports of its own; listen on ${port_variable(name)}",
            )
