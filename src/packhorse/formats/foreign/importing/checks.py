"""Builds health checks in the job file's form."""

from collections.abc import Collection
from typing import Any

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.programs import literal
from packhorse.model.health import Check
from packhorse.model.quantities import format_duration


def docker_test(source: Entry, variables: Collection[str]) -> dict[str, Any] | None:
    """Convert a Docker health test to a check's `command`. Return None if the test turns the check off."""
    way, *words = ["CMD-SHELL", source.text()] if source.is_text else source.texts() or ["NONE"]
    if way not in ("CMD", "CMD-SHELL", "NONE"):
        source.give_up("a list starts with CMD, CMD-SHELL or NONE")
    return None if way == "NONE" else {"command": literal(words, variables) if way == "CMD" else " ".join(words)}


def with_timing(probe: dict[str, Any], interval_s: float, timeout_s: float, failures: int) -> dict[str, Any]:
    """Add an interval, a timeout and a number of failures to `probe`, which says what to check."""
    times = {"interval": format_duration(max(interval_s, 0.1)), "timeout": format_duration(min(timeout_s, 3600))}
    return probe | times | ({} if failures == Check().failures else {"failures": min(max(failures, 1), 1000)})


def with_startup(check: dict[str, Any], startup_s: float) -> dict[str, Any]:
    """Set a health check's `startup`, but only to lengthen the default, since other systems wait without limit."""
    return check | ({"startup": format_duration(startup_s)} if startup_s > Check().startup_s else {})
