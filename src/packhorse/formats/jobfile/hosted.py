"""Defines the requests for virtual machines and leased slots, which reuse some of the job file's fields."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import structs

from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import BOOLEAN, DURATION, PERCENT, at_least, at_most
from packhorse.formats.schema.shapes import Field, Findings, Record
from packhorse.formats.schema.tree import Node, from_data
from packhorse.model.external import TakeLease
from packhorse.model.hosting import LONGEST_LEASE_S, Apart, SlotTerms
from packhorse.model.job import JobSpec, Kind
from packhorse.model.rules import Spread, Together
from packhorse.model.sizing import Sizing

_OF_BOTH = (
    *("name", "namespace", "resources", "priority", "purchase", "preemption", "labels", "policy"),
    *("constraints", "preferences", "tolerations", "affinity", "anti_affinity"),
)
_OF_VMS = ("replicas", "max_per_machine", "spread", "together", "stateful", "movable", "stop_grace", "scheduler")
_LEASE_FIELDS = {
    "ttl": Field(
        at_most(at_least(DURATION, 1), LONGEST_LEASE_S), "How long the lease lasts unless it is renewed.", "term_s"
    ),
    "idle": Field(BOOLEAN, "Whether the slot starts idle."),
    "busy": Field(at_least(PERCENT, 1), "The share of the time that an idle slot is expected to work.", "busy_percent"),
    "apart": Field(scalars.choice(Apart), "Which other slots this slot keeps away from."),
}


def vm_shape(policies: Collection[str]) -> Record:
    job = job_shape(policies)

    def build(**values: Any) -> JobSpec:
        spec: JobSpec = job.build(sizing=Sizing.DECLARED, vm=True, **values)
        return spec

    return _part_of(job, Kind.SERVICE, build, {name: job.fields[name] for name in _OF_BOTH + _OF_VMS})


def lease_shape(policies: Collection[str]) -> Record:
    job = job_shape(policies)

    def build(term_s: float = 60.0, idle: bool = False, **values: Any) -> TakeLease:
        terms = SlotTerms(**{name: values.pop(name) for name in SlotTerms.__struct_fields__ if name in values})
        spec: JobSpec = job.build(kind=Kind.BATCH, sizing=Sizing.DECLARED, **{"policy": "e-pvm"} | values)
        preemption = structs.replace(spec.preemption, evict_others=False)
        fixed = {"replicas": 0, "stop_grace_s": 0.0, "spread": Spread(), "together": Together()}
        return TakeLease(structs.replace(spec, slots=terms, preemption=preemption, **fixed), term_s, idle)

    return _part_of(job, Kind.BATCH, build, {name: job.fields[name] for name in _OF_BOTH} | _LEASE_FIELDS)


def _part_of(job: Record, kind: Kind, build: Any, fields: Mapping[str, Field]) -> Record:
    """Return a record with a subset of the job's fields, which is checked as a job of this kind would be."""

    def review(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
        yield from job.review(values | {"kind": kind, "command": "-"}, {**given, "command": from_data("-")})

    sized = {"resources": fields["resources"]._replace(required=True)}
    return Record(build, {**fields, **sized}, review=review)
