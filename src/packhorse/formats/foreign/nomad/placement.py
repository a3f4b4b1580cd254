"""Converts constraints, affinities and spreads. Those of the job, the group and the group's tasks all apply."""

import re

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.rules import any_of, globs_for, rule
from packhorse.model.rules import HOST

_ATTRIBUTES = {
    "node.unique.name": HOST,
    "attr.unique.hostname": HOST,
    "node.datacenter": "zone",
    "node.region": "region",
    "attr.kernel.name": "os",
    "attr.cpu.arch": "arch",
    "attr.kernel.arch": "arch",
    "device.model": "gpu_model",
}
_PLAIN = {"=": "==", "==": "==", "is": "==", "!=": "!=", "not": "!=", **{each: each for each in ("<", "<=", ">", ">=")}}
_UNARY = {"is_set": "exists", "is_not_set": "not exists"}
_SHORT = ("regexp", "version", "semver", "set_contains", "set_contains_all", "set_contains_any")
_DISTINCT = ("distinct_hosts", "distinct_property")
_USUAL_DATACENTER = "dc1"


def read_placement(builder: JobBuilder, job: Entry, holders: list[Entry]) -> None:
    _read_datacenters(builder, job["datacenters"])
    if (pool := job["node_pool"].text("default")) not in ("default", "all"):
        builder.add("constraints", rule(_label("node.pool", job["node_pool"]), "==", pool), job["node_pool"])
    for holder in holders:
        for each in holder["constraint"].one_or_more():
            _constraint(builder, each, job if holder is job and len(job["group"].fields()) > 1 else None)
        for each in holder["affinity"].one_or_more():
            read_affinity(builder, each)
    spreads = [each for holder in holders for each in holder["spread"].one_or_more()]
    for each in sorted(spreads, key=lambda each: -each["weight"].number(50)):
        builder.prefer_spread(_attribute(each["attribute"]), each)
        each["target"].drop("tasks are spread evenly")


def read_affinity(builder: JobBuilder, source: Entry) -> None:
    rules, weight = rules_of(source), source["weight"].number(50, -100, 100)
    if len(rules) > 1:
        source.assume("its weight is shared among its tests, each of which counts by itself")
    for each in rules:
        builder.add("preferences", {"rule": each, "weight": round(weight / len(rules))}, source)


def _read_datacenters(builder: JobBuilder, source: Entry) -> None:
    if not (names := source.texts()) or "*" in names:
        return
    tests = any_of(rule("zone", "matches", each) for each in names if "*" in each)
    exact = [each for each in names if "*" not in each]
    constraint = any_of(filter(None, (rule("zone", "in", *exact) if exact else "", tests)))
    if _USUAL_DATACENTER in names:
        source.drop(f"{_USUAL_DATACENTER} is Nomad's default, and is read as anywhere; for zones, add `{constraint}`")
    else:
        source.assume("datacenters are zones")
        builder.add("constraints", constraint, source)


def _constraint(builder: JobBuilder, source: Entry, job: Entry | None) -> None:
    """Convert one constraint. `job` is given if the constraint covers several groups."""
    op = next((each for each in _DISTINCT if source[each]), None) or source["operator"].text()
    if op not in _DISTINCT:
        for each in rules_of(source):
            builder.add("constraints", each, source)
    elif op == "distinct_hosts" and not (source[op] or source["value"]).flag(default=True):
        return
    elif op == "distinct_property" and source["value"].number(1) != 1:
        source.refuse("Packhorse can keep tasks apart, but has no other cap for a domain; write 1, or use a spread")
    elif op == "distinct_hosts" and job is None:
        builder.set("max_per_machine", 1)
    else:
        within = HOST if op == "distinct_hosts" else _attribute(source[op] or source["attribute"])
        labels = {"group": builder.name} if job is None else {"job": job.key}
        builder.merge("labels", labels)
        builder.add("anti_affinity", {"labels": labels, "within": within}, source)


def rules_of(source: Entry) -> list[str]:
    """Return the rules for a constraint or an affinity. All of them must hold."""
    short = next((each for each in _SHORT if source[each]), None)
    op = short or source["operator"].choice((*_PLAIN, *_UNARY, *_SHORT), "=")
    key, value = _attribute(source["attribute"]), source[short or "value"].text()
    if "${" in value:
        source["value"].give_up("a machine's attribute can be compared only with a fixed value")
    if op in _PLAIN:
        return [rule(key, _PLAIN[op], value)]
    if op in _UNARY:
        return [rule(key, _UNARY[op])]
    if op == "regexp":
        globs = source[short or "value"].parsed(lambda text: globs_for(text, is_anchored=False), ["*"])
        return [any_of(rule(key, "matches", each) for each in globs)]
    items = [each.strip() for each in value.split(",")]
    if op in ("version", "semver"):
        return [test for each in items for test in _versions(key, each, source)]
    members = [
        any_of(rule(key, "matches", form.format(each)) for form in ("{}", "{},*", "*,{}", "*,{},*")) for each in items
    ]
    return [any_of(members)] if op == "set_contains_any" else members


def _versions(key: str, text: str, source: Entry) -> list[str]:
    """Convert a test of a version. `~> 1.2.3` lets only the last number rise."""
    if not (found := re.fullmatch(r"(~>|[<>!]=|[<>=]|) *v?([0-9]{1,9}(?:\.[0-9]{1,9})*)\S*", text)):
        source.give_up(f"{text[:40]!r} is not a test of a version, such as >= 1.2")
    op, version = found.groups()
    if op != "~>":
        return [rule(key, f"version {_PLAIN.get(op, '==')}", version)]
    *fixed, rising = version.split(".")[:-1] or [version]
    return [rule(key, "version >=", version), rule(key, "version <", ".".join([*fixed, str(int(rising) + 1)]))]


def _attribute(source: Entry) -> str:
    if not (found := re.fullmatch(r"\$\{([^{}]+)\}", source.required())):
        source.give_up("write one attribute of a node, such as ${meta.rack}")
    return _ATTRIBUTES.get(found[1]) or _label(found[1], source)


def _label(name: str, source: Entry) -> str:
    if (label := name.removeprefix("node.").removeprefix("meta.").removeprefix("attr.")) != "rack":
        source.note(f"needs: the label {label} on machines")
    return label
