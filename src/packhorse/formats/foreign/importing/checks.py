"""Health checks, as a job file writes them."""

from collections.abc import Collection
from typing import Any

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.programs import literal
from packhorse.model.health import Check
from packhorse.model.quantities import format_duration


def docker_test(source: Entry, variables: Collection[str]) -> dict[str, Any] | None:
    """How to check, from a test as Docker takes it. None if it turns the check off."""
    way, *words = ["CMD-SHELL", source.text()] if source.is_text else source.texts() or ["NONE"]
    if way not in ("CMD", "CMD-SHELL", "NONE"):
        source.give_up("a list starts with CMD, CMD-SHELL or NONE")
    return None if way == "NONE" else {"command": literal(words, variables) if way == "CMD" else " ".join(words)}


def timed(probe: dict[str, Any], interval_s: float, timeout_s: float, failures: int) -> dict[str, Any]:
    """`probe` says how to check."""
    times = {"interval": format_duration(max(interval_s, 0.1)), "timeout": format_duration(min(timeout_s, 3600))}
    return probe | times | ({} if failures == Check().failures else {"failures": min(max(failures, 1), 1000)})


def patient(check: dict[str, Any], startup_s: float) -> dict[str, Any]:
    """For a health check, whose usual time to start is only ever lengthened: elsewhere it has no end."""
    return check | ({"startup": format_duration(startup_s)} if startup_s > Check().startup_s else {})
