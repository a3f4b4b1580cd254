"""Plays made-up scenarios, and cuts one that fails down to the events that matter."""

import time
from typing import NamedTuple

from packhorse.formats.scenario.reading import scenario_of
from packhorse.model.quantities import format_duration
from packhorse.plugins import Policies
from packhorse.sim.invariants.placement import BrokenInvariantError
from packhorse.sim.scenario_generator import Document, is_cure, story
from packhorse.sim.world import World


class ChaosResult(NamedTuple):
    seed: int
    fault: str  # empty if it passed
    at: str
    attempts: int
    takeovers: int


def try_seed(seed: int) -> ChaosResult:
    return _try(story(seed))


def reproduction(trial: ChaosResult, within_s: float = 20.0) -> Document:
    """A scenario that fails in the same words."""
    document, give_up_s = story(trial.seed), time.monotonic() + within_s
    for event in reversed(document["events"]):
        if time.monotonic() < give_up_s and not is_cure(event):  # or it could fail for want of that
            shorter = document | {"events": _without(document["events"], event)}
            document = shorter if _try(shorter).fault == trial.fault else document
    return document


def _without(events: list[Document], unwanted: Document) -> list[Document]:
    """Nor anything that would then name a job before it is submitted."""
    kept, submitted = [], {None}
    for event in (each for each in events if each is not unwanted):
        submitted.add(event.get("run", {}).get("name"))
        if all(event.get(verb) in submitted for verb in ("stop", "scale", "promote", "job")):
            kept.append(event)
    return kept


def _try(document: Document) -> ChaosResult:
    policies, fault = Policies(), ""
    world = World(scenario_of(document, policies), policies, replays=True)
    try:
        world.run()
    except BrokenInvariantError as error:
        fault = str(error)
    except Exception as error:  # a crash is a finding like any other
        fault = f"{type(error).__name__}: {error}"
    attempts = sum(len(each.runs()) for each in world.machines.values())
    return ChaosResult(
        document["seed"], fault, format_duration(round(world.clock.now_s, 3)), attempts, len(world.takeovers)
    )
