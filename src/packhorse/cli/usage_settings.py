"""The options of a master that are about measured use. Each fills the field of Settings that it is named for."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from packhorse.cli.options import Parsed
from packhorse.formats.shapes import Scalar
from packhorse.formats.sizing_shapes import GOAL, LEND_AFTER, REBALANCE_EVERY, SLOT_LIFE, USAGE_EVERY
from packhorse.model.settings import Settings

_F = TypeVar("_F", bound=Callable[..., Any])

_OPTIONS: dict[str, tuple[str, Scalar, str]] = {
    "cpu_goal_percent": (
        "--cpu-goal",
        GOAL,
        "In this share of intervals, a machine is to have the CPU that is wanted.",
    ),
    "memory_goal_percent": ("--memory-goal", GOAL, "The same for memory."),
    "usage_every_s": ("--usage-every", USAGE_EVERY, "How often agents report what tasks use."),
    "lend_after_s": ("--lend-after", LEND_AFTER, "When a task begins to lend what it leaves unused, or `never`."),
    "rebalance_every_s": ("--rebalance-every", REBALANCE_EVERY, "Rebalance unasked this often, or `never`."),
    "slot_life_s": ("--slot-life", SLOT_LIFE, "A leased slot is recycled at this age."),
}


def usage_settings(command: _F) -> _F:
    for field, (flag, shape, about) in reversed(_OPTIONS.items()):
        kind = Parsed("percent" if shape is GOAL else "duration", shape.parse)
        default = shape.spell(getattr(Settings(), field))
        command = click.option(flag, field, type=kind, default=default, show_default=True, help=about)(command)
    return command


def as_arguments(values: dict[str, Any]) -> list[str]:
    """To pass them on."""
    return [f"{flag}={shape.spell(values[field])}" for field, (flag, shape, _) in _OPTIONS.items()]
