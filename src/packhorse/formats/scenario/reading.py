"""Reads and validates the scenario files of `packhorse sim run`."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from packhorse.formats.jobfile.placement import policy_shape
from packhorse.formats.jobfile.sizing import GOAL, LEND_AFTER, REBALANCE_EVERY, SLOT_LIFE, USAGE_EVERY
from packhorse.formats.namespaces import INSTANT, namespace_shape
from packhorse.formats.scenario.events import ScenarioEvent, event_shape
from packhorse.formats.scenario.machines import MACHINES, MAX_MACHINES, ScenarioMachine, flatten
from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.scalars import (
    BOOLEAN,
    DURATION,
    FACTOR,
    at_least,
    whole_number,
)
from packhorse.formats.schema.shapes import Field, Findings, ListOf, Record
from packhorse.formats.schema.text import read_text
from packhorse.formats.schema.tree import Node, from_data, from_yaml
from packhorse.model.instants import parse_instant
from packhorse.model.job import JobKey
from packhorse.model.names import did_you_mean
from packhorse.model.namespace import NamespaceSpec, unrestricted
from packhorse.model.priority import MAX_PRIORITY
from packhorse.model.quantities import MIB
from packhorse.model.settings import Settings

MAX_FILE_BYTES = 4 * MIB
LONGEST_S = 31 * 86_400


class Scenario(Struct, frozen=True, kw_only=True):
    """A simulated cell, and the events that happen to it."""

    seed: int = 1
    until_s: float
    start_at: float = parse_instant("2026-01-01")
    masters: int = 1
    settings: Settings = Settings()
    namespaces: tuple[NamespaceSpec, ...] = ()
    machines: tuple[ScenarioMachine, ...] = ()
    events: tuple[ScenarioEvent, ...] = ()


def _scenario(machines: tuple[list[ScenarioMachine], ...] = (), **values: Any) -> Scenario:
    """Build the scenario. A namespace that a job names but the file does not describe gets no limits."""
    scenario = Scenario(machines=flatten(machines), **values)
    named = {each.spec.namespace: unrestricted(each.spec.namespace) for each in scenario.events if each.spec}
    return structs.replace(
        scenario, namespaces=tuple((named | {each.name: each for each in scenario.namespaces}).values())
    )


def _shape(policies: Collection[str]) -> Record:
    namespace = namespace_shape(unrestricted())
    settings = {
        "policy": Field(policy_shape(policies), "The cell's policy."),
        "lost_after": Field(at_least(DURATION, 3), "The value of `master --lost-after`.", "lost_after_s"),
        "preemption_gap": Field(whole_number(1, MAX_PRIORITY), "The value of `master --preemption-gap`."),
        "production_factor": Field(FACTOR, "The value of `master --production-factor`."),
        "cpu_goal": Field(GOAL, "The value of `master --cpu-goal`.", "cpu_goal_percent"),
        "memory_goal": Field(GOAL, "The value of `master --memory-goal`.", "memory_goal_percent"),
        "usage_every": Field(USAGE_EVERY, "The value of `master --usage-every`.", "usage_every_s"),
        "lend_after": Field(LEND_AFTER, "The value of `master --lend-after`.", "lend_after_s"),
        "rebalance_every": Field(REBALANCE_EVERY, "The value of `master --rebalance-every`.", "rebalance_every_s"),
        "slot_life": Field(SLOT_LIFE, "The value of `master --slot-life`.", "slot_life_s"),
        **{
            name: Field(BOOLEAN, "Whether the scheduler uses this optimisation.")
            for name in ("equivalence_classes", "score_cache", "sampling")
        },
    }
    return Record(
        _scenario,
        {
            "seed": Field(whole_number(0, 2**32 - 1), "The same seed gives the same run."),
            "until": Field(DURATION, "When the run ends.", "until_s", required=True),
            "start": Field(INSTANT, "What the wall clock shows at the start.", "start_at"),
            "settings": Field(Record(Settings, settings), "The cell's settings."),
            "machines": Field(MACHINES, "The machines at the start."),
            "namespaces": Field(ListOf(namespace, 1000), "The namespaces. Any other that a job names has no limits."),
            "masters": Field(whole_number(1, 9), "The number of masters that share the database."),
            "events": Field(ListOf(event_shape(policies, namespace), 100_000), "What happens, and when."),
        },
        review=_review,
    )


def _review(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("until_s", 0) > LONGEST_S:
        yield "until", "the longest run is 31d"
    for name, times in Counter(each.name for each in values.get("namespaces", ())).items():
        if times > 1:
            yield "namespaces", f"{name} is described twice"


def read_scenario(path: str | Path, policies: Collection[str]) -> Scenario:
    try:
        documents, problems = from_yaml(read_text(path, MAX_FILE_BYTES))
        if len(documents) != 1:
            raise invalid("a scenario is one document, with until, machines and events")
        try:
            _check_size(documents[0].plain())
            scenario: Scenario = _shape(policies).read(documents[0])
            problems += _unknown_names(scenario, documents[0])
        except InvalidInputError as error:
            problems += error.problems
        if problems:
            raise InvalidInputError(problems)
    except InvalidInputError as error:
        raise error.in_file(str(path)) from None
    return scenario


def scenario_of(document: Mapping[str, Any], policies: Collection[str]) -> Scenario:
    """Read a scenario that a program has generated."""
    scenario: Scenario = _shape(policies).read(from_data(document))
    return scenario


def _check_size(document: object) -> None:
    """Refuse a scenario with too many machines, before any `count` is expanded."""

    def counts(value: object) -> Iterator[int]:
        if isinstance(value, dict) and "cpu" in value and "name" in value:
            yield int(count) if (count := str(value.get("count"))[:9]).isdecimal() else 1
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from counts(each)

    if sum(counts(document)) > MAX_MACHINES:
        raise invalid(f"a scenario has at most {MAX_MACHINES:,} machines")


def _unknown_names(scenario: Scenario, document: Node) -> Iterator[Problem]:
    """Report each event that names a machine or a job which does not exist at the event's time."""
    parts = document.value if isinstance(document.value, dict) else {}
    nodes = parts["events"].value if "events" in parts else None
    lines = [node.line for node in nodes] if isinstance(nodes, list) else []
    start = ScenarioEvent(at_s=-1, verb="add", added=scenario.machines)
    timeline = [(start, parts.get("machines", document).line, "machines")]
    timeline += [
        (event, line, f"events[{at}]") for at, (event, line) in enumerate(zip(scenario.events, lines, strict=True))
    ]
    machines: dict[str, None] = {}
    jobs: set[JobKey] = set()
    for event, line, field in sorted(timeline, key=lambda each: each[0].at_s):
        for machine in event.added:
            if machine.name in machines:
                yield Problem(f"there is already a machine {machine.name}; rename one", line, field)
            machines[machine.name] = None
        for name in event.machines:
            if name not in machines:
                yield Problem(
                    f"there is no machine {name} by then; {did_you_mean(name, machines)}".rstrip("; "), line, field
                )
        if event.spec:
            jobs.add(event.spec.key)
        elif event.job and event.job not in jobs:
            advice = did_you_mean(
                event.job.name, sorted(each.name for each in jobs if each.namespace == event.job.namespace)
            )
            yield Problem(
                f"no job {event.job} has been run by then; {advice or 'is its namespace right?'}", line, field
            )
