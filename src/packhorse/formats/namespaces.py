"""A namespace as an operator writes it: in a file, a request or a scenario."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from packhorse.formats.jobfile.placement import CONSTRAINTS
from packhorse.formats.jobfile.sharing import ERROR_RATE_LIMIT, priority_shape
from packhorse.formats.schema import scalars
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.formats.schema.scalars import BOOLEAN, CPU, DURATION, GPU, PERCENT, SIZE, WORD, at_least, whole_number
from packhorse.formats.schema.shapes import Field, Findings, ListOf, MapOf, Record, Scalar
from packhorse.formats.schema.text import read_text
from packhorse.formats.schema.tree import Node, from_data, from_yaml
from packhorse.model.instants import format_instant, parse_instant
from packhorse.model.job import Resources
from packhorse.model.names import JOB_NAME
from packhorse.model.namespace import Grant, InstanceShape, JobBounds, NamespaceSpec, Quota, Reservation
from packhorse.model.priority import Band
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI, parse_gpu_total

MAX_FILE_BYTES = MIB

INSTANT = Scalar(parse_instant, format_instant, "a time such as 2027-03-01T09:00Z", {"type": "string"})
_SPAN = scalars.at_most(DURATION, 86_400)


def _review_quota(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("valid_from", 0) >= values.get("valid_until", float("inf")):
        yield "until", "this must be later than `from`"


def _review_slot(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("gpu_milli", 0) % WHOLE_GPU_MILLI:
        yield "gpu", "only whole devices can be reserved; reserved jobs may then share them"


_QUOTA = Record(
    Quota,
    {
        "cpu": Field(scalars.or_unlimited(CPU), "Cores.", "cpu_milli"),
        "memory": Field(scalars.or_unlimited(SIZE), "Memory.", "memory_bytes"),
        "disk": Field(scalars.or_unlimited(SIZE), "Scratch space.", "disk_bytes"),
        "gpu": Field(scalars.or_unlimited(Scalar(parse_gpu_total, GPU.spell, "devices")), "Devices.", "gpu_milli"),
        "tasks": Field(scalars.or_unlimited(whole_number(0, 10**9)), "Tasks."),
        "from": Field(INSTANT, "Before this it allows nothing.", "valid_from"),
        "until": Field(INSTANT, "From then on it allows nothing new.", "valid_until"),
    },
    review=_review_quota,
)
_SLOT = Record(
    Resources,
    {
        "cpu": Field(at_least(CPU, 1), "Cores.", "cpu_milli", required=True),
        "memory": Field(at_least(SIZE, MIB), "Memory.", "memory_bytes", required=True),
        "gpu": Field(GPU, "Whole devices.", "gpu_milli"),
        "gpu_model": Field(ListOf(WORD, 32, or_one=True), "The GPU models that will do.", "gpu_models"),
    },
    review=_review_slot,
)
_RESERVATION = Record(
    lambda count=1, **values: Reservation(count, **values),
    {
        "count": Field(whole_number(1, 10_000), "How many slots."),
        "resources": Field(_SLOT, "The size of each, which is on one machine.", required=True),
        "constraints": Field(CONSTRAINTS, "As in a job."),
    },
)
_SHAPE = Record(
    InstanceShape,
    {name: _SLOT.fields[name] for name in ("cpu", "memory")} | {"gpu": Field(GPU, "Devices.", "gpu_milli")},
)
_BOUNDS = Record(
    JobBounds,
    {
        "min_budget": Field(PERCENT, "The lowest preemption.budget.", "min_budget_percent"),
        "max_window": Field(_SPAN, "The longest preemption.window.", "max_window_s"),
        "min_error_rate_limit": Field(PERCENT, "The lowest preemption.error_rate_limit.", "min_error_rate_percent"),
        "max_notice": Field(_SPAN, "The longest notice.", "max_notice_s"),
    },
)
_FIELDS = {
    "name": Field(scalars.name(JOB_NAME), "Named like a job.", required=True),
    "max_priority": Field(priority_shape(lambda band: band.highest), "A number, or a band for its highest."),
    "grants": Field(ListOf(scalars.choice(Grant), 16, or_one=True), "What its jobs may use.", always=True),
    "default_memory_limit": Field(at_least(SIZE, MIB), "For jobs that have none.", "default_memory_limit_bytes"),
    "quota": Field(MapOf(scalars.choice(Band), _QUOTA, len(Band), "{production: {cpu: 8}}"), "By band."),
    "reserved": Field(ListOf(_RESERVATION, 32, or_one=True), "Room that is held for its reserved jobs."),
    "preemption_budget": Field(PERCENT, "The most of its tasks that are preempted in a window.", "budget_percent"),
    "strict_budget": Field(BOOLEAN, "Not even an empty window admits more than the budget."),
    "preemption_window": Field(_SPAN, "How long a preemption counts.", "window_s"),
    "stateful_window": Field(_SPAN, "How long that of a stateful job's task counts.", "stateful_window_s"),
    "error_rate_limit": Field(ERROR_RATE_LIMIT, "Above this, preemption stops.", "error_rate_percent"),
    "spot_notice": Field(_SPAN, "The notice that spot work is promised.", "spot_notice_s"),
    "job_bounds": Field(_BOUNDS, "How much more protection a job file may ask for.", "bounds"),
    "refuse_infeasible": Field(BOOLEAN, "Refuse a job that no machine could ever hold, which otherwise waits."),
    "hide_machines": Field(BOOLEAN, "Its users are never told of machines."),
    "own_machines": Field(BOOLEAN, "Its tasks go only on machines that are dedicated to it."),
    "runtime": Field(WORD, "The sandboxed runtime, such as runsc, that all its tasks run in."),
    "shapes": Field(ListOf(_SHAPE, 256, or_one=True), "The only sizes that its tasks may have."),
}


def namespace_shape(defaults: NamespaceSpec | None = None) -> Record:
    def build(**values: Any) -> NamespaceSpec:
        spec = structs.replace(defaults or NamespaceSpec(name=""), **values)
        quota = {band: each for band, each in spec.quota.items() if each != Quota()}
        return structs.replace(spec, quota=quota, grants=tuple(grant for grant in Grant if grant in spec.grants))

    return Record(build, _FIELDS)


def read_namespace(document: Mapping[str, Any]) -> NamespaceSpec:
    spec: NamespaceSpec = namespace_shape().read(from_data(document))
    return spec


def write_namespace(spec: NamespaceSpec) -> dict[str, Any]:
    return namespace_shape().write(spec)


def read_namespace_file(path: str | Path, name: str) -> dict[str, Any]:
    """The document as written, once it has been found sound. It need not repeat the name."""
    try:
        documents, problems = from_yaml(read_text(path, MAX_FILE_BYTES))
        if len(documents) != 1 or not isinstance(fields := documents[0].value, dict):
            raise invalid("a namespace is one mapping, such as {quota: {batch: {cpu: 8}}}")
        if problems:
            raise InvalidInputError(problems)
        if namespace_shape().read(Node({"name": Node(name)} | fields, documents[0].line)).name != name:
            raise invalid(f"this file is for another namespace than {name}", fields["name"].line)
    except InvalidInputError as error:
        raise error.in_file(str(path)) from None
    document: dict[str, Any] = merged({}, documents[0].plain())
    return document


def merged(document: Any, patch: Any) -> Any:
    """A JSON merge patch (RFC 7386): mappings are merged, and anything else replaces.

    A null stays in, since the reader takes it for a field left out, and can still say if its name is misspelt.
    """
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        band = key.strip().lower().replace("_", "-")
        name = band if band in list(Band) else key
        result[name] = merged(result.get(name), value)
    return result
