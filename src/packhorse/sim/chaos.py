"""Runs generated scenarios, and shrinks a failing scenario to the events that matter."""

import time
from typing import NamedTuple

from packhorse.formats.scenario.reading import scenario_of
from packhorse.model.quantities import format_duration
from packhorse.plugins import Policies
from packhorse.sim.invariants.placement import BrokenInvariantError
from packhorse.sim.scenario_generator import Document, generate_scenario, is_recovery
from packhorse.sim.world import World


class ChaosResult(NamedTuple):
    """The outcome of one seed."""

    seed: int
    fault: str  # the broken invariant or the crash, or empty if the seed passed
    at: str  # the virtual time at which the run ended
    attempts: int
    takeovers: int


def try_seed(seed: int) -> ChaosResult:
    return _run(generate_scenario(seed))


def reproduction(failure: ChaosResult, within_s: float = 20.0) -> Document:
    """Return a shorter scenario that fails with the same message, by dropping events from last to first."""
    document, give_up_s = generate_scenario(failure.seed), time.monotonic() + within_s
    for event in reversed(document["events"]):
        # Keep the recovery events. Without them the scenario could fail merely because a fault is never repaired.
        if time.monotonic() < give_up_s and not is_recovery(event):
            shorter = document | {"events": _without(document["events"], event)}
            document = shorter if _run(shorter).fault == failure.fault else document
    return document


def _without(events: list[Document], unwanted: Document) -> list[Document]:
    """Drop one event, and any event that would then refer to a job before it is submitted."""
    kept, submitted = [], {None}
    for event in (each for each in events if each is not unwanted):
        submitted.add(event.get("run", {}).get("name"))
        if all(event.get(verb) in submitted for verb in ("stop", "scale", "promote", "job")):
            kept.append(event)
    return kept


def _run(document: Document) -> ChaosResult:
    policies, fault = Policies(), ""
    world = World(scenario_of(document, policies), policies, replays=True)
    try:
        world.run()
    except BrokenInvariantError as error:
        fault = str(error)
    except Exception as error:  # a crash counts as a failure too
        fault = f"{type(error).__name__}: {error}"
    attempts = sum(len(each.runs()) for each in world.machines.values())
    return ChaosResult(
        document["seed"], fault, format_duration(round(world.clock.now_s, 3)), attempts, len(world.takeovers)
    )
