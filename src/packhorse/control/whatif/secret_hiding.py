"""Hides whatever may hold a password before a copy of the cell leaves the master.

That means each job field that is marked `Mark.SECRET`, and any text that machines have reported about tasks. In a
snapshot, a value is replaced by its number among the values that the same field has had, so versions still compare as
they did. A plain digest would compare too, but a short password could be guessed from it.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from msgspec import Struct, structs

from packhorse.model.attempt import Assignment, Exit
from packhorse.model.capture import Capture
from packhorse.model.change import Change, Pinned
from packhorse.model.inventory import CachedAsset, Inventory, Layer
from packhorse.model.job import Job, JobSpec
from packhorse.model.marks import Mark, marked
from packhorse.model.parts import BY_URL, UNCHECKED, Artifact, Command

_HIDDEN = "(hidden)"
_CACHED_BY_URL = re.compile(rf"([^/]+)/({BY_URL}[0-9a-f]{{64}})(.*)")
_Place = tuple[str, ...]
# Returns the text that replaces a secret value, given the path of its field.
StandIn = Callable[[_Place, Command], str]
_Hide = Callable[[Any, _Place, StandIn], Any]


def hidden(capture: Capture) -> Capture:
    """Return the capture with each secret value replaced by a numbered stand-in."""
    numbers: dict[_Place, dict[Command, int]] = {}

    def number(place: _Place, value: Command) -> str:
        seen = numbers.setdefault(place, {})
        return f"(hidden {seen.setdefault(value, len(seen) + 1)})"

    records = capture.records
    records = structs.replace(
        records,
        jobs=[_hidden_job(job, number) for job in records.jobs],
        earlier_specs={
            key: {version: _hidden_spec(spec, number) for version, spec in specs.items()}
            for key, specs in records.earlier_specs.items()
        },
        assignments=list(map(_hidden_assignment, records.assignments)),
        inventory=[_hidden_inventory(each, number) for each in records.inventory],
    )
    return structs.replace(capture, records=records)


def hidden_change(change: Change, replace: StandIn) -> Change:
    """Hide the secrets of one change in a stream, where values cannot be numbered.

    `replace` must give equal values equal stand-ins.
    """
    match change:
        case Assignment():
            return _hidden_assignment(change)
        case Inventory():
            return _hidden_inventory(change, replace)
        case Job():
            return _hidden_job(change, replace)
        case Pinned():
            return Pinned(change.job, {version: _hidden_spec(spec, replace) for version, spec in change.specs.items()})
    return change


def hidden_like(spec: JobSpec, known: JobSpec | None) -> JobSpec:
    """Hide the secrets of a job that is run against a hidden capture.

    Its values cannot be compared with the hidden ones, so each gets the stand-in that `known` has, and counts as
    unchanged.
    """
    theirs: dict[_Place, str] = {}
    if known:
        _with_values(known, lambda place, value: theirs.setdefault(place, value if type(value) is str else value[0]))
    return _with_values(spec, lambda place, _: theirs.get(place, _HIDDEN))


def _with_values(spec: JobSpec, replace: StandIn) -> JobSpec:
    """Return the spec with a stand-in for the value of each field that is marked as secret, at any depth."""
    if spec.artifacts:  # whether an artifact is unpacked may follow from its URL, which is about to be hidden
        artifacts = {path: structs.replace(each, unpack=each.unpacks) for path, each in spec.artifacts.items()}
        spec = structs.replace(spec, artifacts=artifacts)
    hidden_spec: JobSpec = _hide_within(spec, spec.key, replace)
    return hidden_spec


def _hide_within(value: Any, place: _Place, replace: StandIn) -> Any:
    """Hide the secret fields of a struct, or of each struct in a dict or a tuple."""
    if isinstance(value, dict):
        return {key: _hide_within(item, (*place, key), replace) for key, item in value.items()}
    if isinstance(value, tuple):  # an item that has a name keeps its place when others are added before it
        named = ((getattr(item, "name", str(at)), item) for at, item in enumerate(value))
        return tuple(_hide_within(item, (*place, name), replace) for name, item in named)
    kind: Any = type(value)
    hidden_fields = {
        name: hide(inner, (*place, name), replace)
        for name, hide in _ways_to_hide(kind).items()
        if (inner := getattr(value, name))
    }
    return structs.replace(value, **hidden_fields)


@cache
def _ways_to_hide(kind: type[Struct]) -> dict[str, _Hide]:
    """Return the function that hides the value of each field that is secret or contains a secret field."""
    hints = get_type_hints(kind)
    ways: dict[str, _Hide] = {name: _hide_within for name, hint in hints.items() if _contains_secrets(hint)}
    for name in marked(kind, Mark.SECRET):
        ways[name] = {dict: _hide_mapping, tuple: _hide_words}.get(get_origin(hints[name]), _hide_text)
    return ways


def _contains_secrets(hint: Any) -> bool:
    if isinstance(hint, type) and issubclass(hint, Struct):
        return bool(_ways_to_hide(hint))
    return any(map(_contains_secrets, get_args(hint)))


def _hide_text(value: Any, place: _Place, replace: StandIn) -> Any:
    return replace(place, value)


def _hide_words(value: Any, place: _Place, replace: StandIn) -> Any:
    return (replace(place, value),)


def _hide_mapping(value: Any, place: _Place, replace: StandIn) -> Any:
    return {key: replace((*place, key), item) for key, item in value.items()}


def _hidden_spec(spec: JobSpec, replace: StandIn) -> JobSpec:
    shown = _with_values(spec, replace)
    unchecked = {
        path: structs.replace(shown.artifacts[path], url=_hidden_url(spec.namespace, each.identity, replace))
        for path, each in spec.artifacts.items()
        if each.sha256 == UNCHECKED
    }
    return structs.replace(shown, artifacts=shown.artifacts | unchecked) if unchecked else shown


def _hidden_url(namespace: str, identity: str, replace: StandIn) -> str:
    """Return the stand-in for an unchecked artifact's URL.

    Machines keep such an artifact under a hash of its URL, so jobs and inventories must get the same stand-in.
    """
    return replace((namespace, UNCHECKED), identity)


def _hidden_inventory(inventory: Inventory, replace: StandIn) -> Inventory:
    def name(this: str) -> str:
        if not (found := _CACHED_BY_URL.fullmatch(this)):
            return this
        namespace, identity, rest = found.groups()
        return f"{namespace}/{Artifact(_hidden_url(namespace, identity, replace), UNCHECKED).identity}{rest}"

    def held(this: CachedAsset) -> CachedAsset:
        if not any(BY_URL in each for each in this.names):
            return this
        return CachedAsset(
            tuple(map(name, this.names)), tuple(Layer(name(each.id), each.size_bytes) for each in this.layers)
        )

    return structs.replace(inventory, cached=tuple(map(held, inventory.cached)))


def _hidden_job(job: Job, replace: StandIn) -> Job:
    """Hide the job's specs, and also the reasons why an update failed, which quote its tasks."""
    return structs.replace(
        job,
        spec=_hidden_spec(job.spec, replace),
        next_run=job.next_run and _hidden_spec(job.next_run, replace),
        rollout=job.rollout and structs.replace(job.rollout, halted=job.rollout.halted and _HIDDEN),
        reversion=job.reversion and structs.replace(job.reversion, reason=_HIDDEN),
    )


def _hidden_assignment(assignment: Assignment) -> Assignment:
    progress = assignment.progress
    says_why = progress.health_fault or progress.new_check_fault or progress.preparation
    if not (says_why or progress.last_exit or assignment.last_failure):
        return assignment
    progress = structs.replace(
        progress,
        health_fault=progress.health_fault and _HIDDEN,
        new_check_fault=progress.new_check_fault and _HIDDEN,
        preparation=progress.preparation and structs.replace(progress.preparation, doing=_HIDDEN),
        last_exit=_hidden_exit(progress.last_exit),
    )
    return structs.replace(assignment, progress=progress, last_failure=_hidden_exit(assignment.last_failure))


def _hidden_exit(last: Exit | None) -> Exit | None:
    return last and structs.replace(last, detail=last.detail and _HIDDEN)
