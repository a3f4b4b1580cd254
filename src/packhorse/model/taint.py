"""Defines taints, which keep tasks off a machine unless their job tolerates them."""

from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct

from packhorse.model.names import LABEL_NAME


class Effect(StrEnum):
    """What a taint does to a job that does not tolerate it."""

    AVOID = "avoid"  # the machine is used only when no other fits
    BLOCK = "block"  # the machine gets no new tasks
    EVICT = "evict"  # as BLOCK, and the tasks that are there are stopped


class Taint(Struct, frozen=True):
    """A mark on a machine, written KEY[=VALUE][:EFFECT]."""

    name: str  # KEY or KEY=VALUE
    effect: Effect

    @classmethod
    def parse(cls, text: str) -> "Taint":
        name, colon, effect = text.strip().partition(":")
        if colon and effect not in list(Effect):
            raise ValueError(f"write KEY[=VALUE][:EFFECT], where the effect is {', '.join(Effect)}")
        return cls(parse_taint_name(name), Effect(effect) if colon else Effect.BLOCK)

    @property
    def key(self) -> str:
        return self.name.partition("=")[0]

    def tolerated_by(self, tolerations: Collection[str]) -> bool:
        return "*" in tolerations or self.name in tolerations or self.key in tolerations

    def __str__(self) -> str:
        return f"{self.name}:{self.effect}"


def parse_taint_name(text: str) -> str:
    return "=".join(LABEL_NAME.check(part.strip()) for part in text.split("=", 1))
