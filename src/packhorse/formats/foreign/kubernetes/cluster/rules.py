"""Reads the placement rules of a group's pods, with the same code that reads a manifest's.

A rule that cannot be converted gives a note, and never an error.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from msgspec import structs

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Amount, Program
from packhorse.formats.foreign.importing.report import GivenUpError, ImportReport
from packhorse.formats.foreign.importing.writing import write_out
from packhorse.formats.foreign.kubernetes.cluster.listing import ListedObject
from packhorse.formats.foreign.kubernetes.cluster.nodes import label_key, taints_of
from packhorse.formats.foreign.kubernetes.cluster.pods import PodGroup
from packhorse.formats.foreign.kubernetes.objects import selects
from packhorse.formats.foreign.kubernetes.placement import HOSTNAME, REQUIRED, read_placement
from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.schema.problems import InvalidInputError, Problem
from packhorse.formats.schema.tree import Node, from_data
from packhorse.model.job import JobSpec, Kind
from packhorse.model.quantities import MIB

_JOB = job_shape(())
_DROPPED = "not carried over"


class PodTemplate(NamedTuple):
    """The converted rules of a group of pods."""

    spec: JobSpec  # only its kind, default priority and placement rules are meaningful
    notes: list[tuple[str, str]]  # pairs of a heading and a text


class RuleReader:
    """Converts pods' rules for the nodes of one cluster, and caches the results."""

    def __init__(self, nodes: list[ListedObject]) -> None:
        self._effects: defaultdict[str, set[str]] = defaultdict(set)  # by a taint's key
        for taint in (each for node in nodes for each in taints_of(node)):
            self._effects[taint.key].add(taint.effect)
        self._names = {(each.metadata.labels or {}).get(HOSTNAME): each.metadata.name for each in nodes}
        self._known: dict[Hashable, PodTemplate] = {}

    def read(self, group: PodGroup, *, has_gpus: bool) -> PodTemplate:
        rules, are_replicas = group.rules, len(group) > 1 and bool(group.controller.kind)
        labels = {key: value for key, value in group.labels.items() if key in rules.label_keys}
        namespace = group.controller.namespace if rules.label_keys else ""
        if (key := (rules, group.kind, are_replicas, has_gpus, namespace, *labels.items())) not in self._known:
            report = ImportReport()
            builder = _blank(report, group.kind, namespace)
            builder.set("replicas", 2 if are_replicas and group.kind is not Kind.SYSTEM else None)
            builder.set("resources.gpu", int(has_gpus) or None)
            for part in self._parts(rules.fields):
                with contextlib.suppress(GivenUpError, InvalidInputError):
                    _read_part(builder, Entry(from_data(part), report), labels)
            notes = [_as_note(each) for each in (*report.notes, *report.refusals)]
            write_out(builder)
            spec, refused = _spec(report.jobs[0].document)
            self._known[key] = PodTemplate(spec, list(dict.fromkeys(notes + refused)))
        return self._known[key]

    def _parts(self, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Split the rules into parts that are read separately, so that an error in one does not lose the others."""
        for name, value in fields.items():
            if name == "tolerations" and isinstance(value, list):
                yield {name: [each for toleration in value for each in self._tolerations(toleration)]}
            elif name == "nodeSelector" and isinstance(value, dict):
                yield {name: {label_key(key): self._value(key, each) for key, each in value.items()}}
            elif name == "affinity" and isinstance(value, dict):
                yield from ({name: {key: self._renamed(each, key == "nodeAffinity")}} for key, each in value.items())
            else:
                yield {name: self._renamed(value, of_nodes=False)}

    def _tolerations(self, toleration: Any) -> list[Any]:
        """Convert a toleration.

        A job's toleration covers every effect, so it is kept only for the taints that have the effect which the pod
        tolerates.
        """
        if not (isinstance(toleration, dict) and isinstance(effect := toleration.get("effect"), str) and effect):
            return [toleration]
        keys = [str(toleration["key"])] if toleration.get("key") else list(self._effects)
        return [toleration | {"key": key, "effect": None} for key in keys if effect in self._effects.get(key, [effect])]

    def _renamed(self, value: Any, of_nodes: bool) -> Any:
        """Return the rule with its node labels renamed to the keys that the machines have."""
        if isinstance(value, list):
            return [self._renamed(each, of_nodes) for each in value]
        if not isinstance(value, dict):
            return value
        if of_nodes and isinstance(key := value.get("key"), str) and isinstance(value.get("values") or [], list):
            values = [self._value(key, each) for each in value.get("values") or []]
            return value | {"key": label_key(key), "values": values}
        if isinstance(key := value.get("topologyKey"), str):
            return value | {"topologyKey": label_key(key)}
        return {name: self._renamed(each, of_nodes) for name, each in value.items()}

    def _value(self, key: str, value: Any) -> Any:
        return self._names.get(str(value), value) if key == HOSTNAME else value


def _blank(report: ImportReport, kind: Kind, namespace: str) -> JobBuilder:
    builder = JobBuilder("pod", source := Entry(Node(None), report), namespace)
    builder.programs = [Program("main", source, entrypoint=["pod"], cpu_milli=Amount(1), memory_bytes=Amount(MIB))]
    builder.set("kind", kind.value)
    return builder


def _read_part(builder: JobBuilder, pod: Entry, labels: dict[str, str]) -> None:
    refusals = len(pod.report.refusals)
    read_placement(builder, pod, labels)
    # If an anti-affinity is too complex to convert, keep its most important part: one pod on each node.
    for term in pod["affinity"]["podAntiAffinity"][REQUIRED] if len(pod.report.refusals) > refusals else ():
        namespaces = term["namespaces"].texts()
        is_own = selects(term["labelSelector"], labels) and (not namespaces or builder.namespace in namespaces)
        if is_own and term["topologyKey"].text() == HOSTNAME:
            builder.set("max_per_machine", 1)
            term.assume("it keeps the job's own pods on different nodes")


def _as_note(problem: Problem) -> tuple[str, str]:
    """Turn a problem into a heading and a text. Its advice on how to write a manifest is removed."""
    heading, _, rest = problem.message.partition(": ")
    heading, rest = (heading, rest) if heading in ("assumed", _DROPPED) else (_DROPPED, problem.message)
    path = re.sub(r"\[\d+\]|DuringSchedulingIgnoredDuringExecution", "", problem.field)
    return heading, f"{path}: {rest.partition('; ')[0]}"


def _spec(document: dict[str, Any]) -> tuple[JobSpec, list[tuple[str, str]]]:
    """Read the job, dropping each field that a job file could not have. Return it with a note for each such field."""
    refused = []
    while True:
        try:
            spec: JobSpec = _JOB.read(from_data(document))
        except InvalidInputError as error:
            name = re.split(r"[.\[]", error.problems[0].field)[0]
            refused.append(_as_note(structs.replace(error.problems[0], field=name)))
            if document.pop(name, None) is None:
                raise
        else:
            return spec, refused
