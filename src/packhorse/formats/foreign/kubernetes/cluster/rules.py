"""Where a group's pods may go, read as a manifest's would be. A rule that cannot be kept is told, and never fatal."""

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
    spec: JobSpec  # of which the kind, the usual priority and the rules count
    notes: list[tuple[str, str]]  # each with its heading


class RuleReader:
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
            draft = _blank(report, group.kind, namespace)
            draft.set("replicas", 2 if are_replicas and group.kind is not Kind.SYSTEM else None)
            draft.set("resources.gpu", int(has_gpus) or None)
            for part in self._parts(rules.fields):
                with contextlib.suppress(GivenUpError, InvalidInputError):
                    _read_part(draft, Entry(from_data(part), report), labels)
            told = [_told(each) for each in (*report.notes, *report.refusals)]
            write_out(draft)
            spec, refused = _spec(report.jobs[0].document)
            self._known[key] = PodTemplate(spec, list(dict.fromkeys(told + refused)))
        return self._known[key]

    def _parts(self, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Each is read by itself, so that a fault in one does not take the others with it."""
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
        """A job's toleration holds for every effect, so it is given only for the taints that have the pod's."""
        if not (isinstance(toleration, dict) and isinstance(effect := toleration.get("effect"), str) and effect):
            return [toleration]
        keys = [str(toleration["key"])] if toleration.get("key") else list(self._effects)
        return [toleration | {"key": key, "effect": None} for key in keys if effect in self._effects.get(key, [effect])]

    def _renamed(self, value: Any, of_nodes: bool) -> Any:
        """With the nodes' labels as the machines have them."""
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
    draft = JobBuilder("pod", source := Entry(Node(None), report), namespace)
    draft.programs = [Program("main", source, entrypoint=["pod"], cpu_milli=Amount(1), memory_bytes=Amount(MIB))]
    draft.set("kind", kind.value)
    return draft


def _read_part(draft: JobBuilder, pod: Entry, labels: dict[str, str]) -> None:
    refusals = len(pod.report.refusals)
    read_placement(draft, pod, labels)
    # Of an anti-affinity that is too intricate, the part that matters most can still be kept.
    for term in pod["affinity"]["podAntiAffinity"][REQUIRED] if len(pod.report.refusals) > refusals else ():
        namespaces = term["namespaces"].texts()
        is_own = selects(term["labelSelector"], labels) and (not namespaces or draft.namespace in namespaces)
        if is_own and term["topologyKey"].text() == HOSTNAME:
            draft.set("max_per_machine", 1)
            term.assume("it keeps the job's own pods on different nodes")


def _told(problem: Problem) -> tuple[str, str]:
    """Advice on how to write a manifest is of no use here."""
    heading, _, rest = problem.message.partition(": ")
    heading, rest = (heading, rest) if heading in ("assumed", _DROPPED) else (_DROPPED, problem.message)
    path = re.sub(r"\[\d+\]|DuringSchedulingIgnoredDuringExecution", "", problem.field)
    return heading, f"{path}: {rest.partition('; ')[0]}"


def _spec(document: dict[str, Any]) -> tuple[JobSpec, list[tuple[str, str]]]:
    """Without any field that a job file could not have."""
    refused = []
    while True:
        try:
            spec: JobSpec = _JOB.read(from_data(document))
        except InvalidInputError as error:
            name = re.split(r"[.\[]", error.problems[0].field)[0]
            refused.append(_told(structs.replace(error.problems[0], field=name)))
            if document.pop(name, None) is None:
                raise
        else:
            return spec, refused
