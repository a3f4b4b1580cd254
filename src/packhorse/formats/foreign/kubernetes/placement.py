"""Converts a pod's node selectors, affinity, tolerations and topology spread."""

import functools

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.rules import any_of, either, rule
from packhorse.formats.foreign.kubernetes.objects import selects
from packhorse.model.job import DEFAULT_NAMESPACE
from packhorse.model.rules import HOST

HOSTNAME = "kubernetes.io/hostname"
ATTRIBUTES = {
    HOSTNAME: HOST,
    "metadata.name": HOST,
    "nvidia.com/gpu.product": "gpu_model",
    **{f"{prefix}kubernetes.io/{key}": key for key in ("os", "arch") for prefix in ("", "beta.")},
    **{
        f"{prefix}.kubernetes.io/{key}": key
        for key in ("zone", "region")
        for prefix in ("topology", "failure-domain.beta")
    },
}
_OPERATORS = {"In": "in", "NotIn": "not in", "Exists": "exists", "DoesNotExist": "not exists", "Gt": ">", "Lt": "<"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def read_placement(builder: JobBuilder, pod: Entry, labels: dict[str, str]) -> None:
    """Add the pod's placement rules to the job. `labels` are the pod's own labels."""
    for each in pod["nodeSelector"].fields():
        builder.add("constraints", rule(_attribute(each.key), "==", each.text()), each)
    if name := pod["nodeName"].text():
        builder.add("constraints", rule(HOST, "==", name), pod["nodeName"])
    _node_affinity(builder, pod["affinity"]["nodeAffinity"])
    for theirs, ours in (("podAffinity", "affinity"), ("podAntiAffinity", "anti_affinity")):
        for term in pod["affinity"][theirs][REQUIRED]:
            _pod_affinity(builder, ours, term, labels, None)
        for each in pod["affinity"][theirs][_PREFERRED]:
            _pod_affinity(builder, ours, each["podAffinityTerm"], labels, each["weight"].number(1, 1, 100))
    for each in pod["tolerations"]:
        _toleration(builder, each)
    for each in pod["topologySpreadConstraints"]:
        _spread(builder, each, labels)


def _attribute(label: str) -> str:
    return ATTRIBUTES.get(label, label)


def _tests(term: Entry) -> list[str]:
    return [_test(each) for each in (*term["matchExpressions"], *term["matchFields"])]


def _test(expression: Entry) -> str:
    key, operator = _attribute(expression["key"].required()), expression["operator"].choice(_OPERATORS)
    return rule(key, _OPERATORS[operator], *expression["values"].texts())


def _node_affinity(builder: JobBuilder, affinity: Entry) -> None:
    """Convert node affinity.

    Kubernetes needs any one term to hold in full, while a job needs all of its constraints to hold, so the terms are
    multiplied out.
    """
    if source := affinity[REQUIRED]["nodeSelectorTerms"]:
        if not (terms := [tests for each in source if (tests := _tests(each))]):
            source.give_up("an empty term matches no node; remove it")
        common = [each for each in terms[0] if all(each in term for term in terms)]
        rests = [[each for each in term if each not in common] for term in terms]
        try:
            clauses = functools.reduce(either, ([[test] for test in rest] for rest in rests))
        except ValueError as error:
            source.give_up(str(error))
        for clause in (*common, *map(any_of, clauses)):
            builder.add("constraints", clause, source)
    for preferred in affinity[_PREFERRED]:
        tests, weight = _tests(preferred["preference"]), preferred["weight"].number(1, 1, 100)
        if len(tests) > 1:
            preferred.assume("its weight is shared among its expressions, each of which counts by itself")
        for test in tests:
            builder.add("preferences", {"rule": test, "weight": max(weight // len(tests), 1)}, preferred)


def _pod_affinity(builder: JobBuilder, field: str, term: Entry, labels: dict[str, str], weight: int | None) -> None:
    within, wanted = _attribute(term["topologyKey"].required()), _labels(term["labelSelector"])
    own = [builder.namespace or DEFAULT_NAMESPACE]
    if not wanted or term["namespaces"].texts() not in ([], own) or term["namespaceSelector"].is_given:
        why = "Packhorse selects jobs of one namespace by exact labels; write it with matchLabels alone"
        term.drop(why) if weight else term.refuse(why)
    elif field == "affinity" and wanted.items() <= labels.items():
        if builder.kind != "system":
            builder.set("together", {"within": within, "mode": "prefer" if weight else "require"}, term)
            term.assume("it means the job's own tasks, which are kept together")
    else:
        builder.add(field, {"labels": wanted, "within": within} | ({"weight": weight} if weight else {}), term)


def _labels(selector: Entry) -> dict[str, str]:
    """Return the exact labels that a selector requires, or nothing if the selector is more complex than that."""
    wanted = selector["matchLabels"].pairs()
    for expression in selector["matchExpressions"]:
        values = expression["values"].texts()
        if expression["operator"].text() != "In" or len(values) != 1:
            return {}
        wanted[expression["key"].required()] = values[0]
    return wanted if all(wanted.values()) else {}


def _toleration(builder: JobBuilder, toleration: Entry) -> None:
    key, value = toleration["key"].text(), toleration["value"].text()
    is_any = toleration["operator"].choice(("Equal", "Exists"), "Equal") == "Exists"
    builder.add("tolerations", "*" if not key else key if is_any or not value else f"{key}={value}", toleration)
    if key and not (is_any or value):
        toleration.assume(f"it tolerates {key} with any value, and not only with none")
    toleration["effect"].drop("a toleration holds for every effect of its taint")


def _spread(builder: JobBuilder, constraint: Entry, labels: dict[str, str]) -> None:
    key, skew = _attribute(constraint["topologyKey"].required()), constraint["maxSkew"].number(1, 1)
    when_unmet = constraint["whenUnsatisfiable"].choice(("DoNotSchedule", "ScheduleAnyway"), "DoNotSchedule")
    if builder.kind == "system" or not selects(constraint["labelSelector"], labels):
        constraint.drop("a job spreads only its own tasks, and a system job none")
    elif when_unmet == "DoNotSchedule":
        builder.merge("spread.max_skew", {key: skew}, constraint)
    else:
        builder.prefer_spread(key, constraint)
