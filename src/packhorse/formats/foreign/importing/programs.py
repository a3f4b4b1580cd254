"""The programs of one task, and what they need together."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.model.parts import PartRole, script_position


class Amount(NamedTuple):
    """0 is not stated."""

    request: int = 0
    limit: int = 0


@dataclass
class Program:
    name: str
    source: Entry
    role: PartRole = PartRole.MAIN
    image: str = ""
    entrypoint: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    user: str = ""
    cpu_milli: Amount = field(default_factory=Amount)
    memory_bytes: Amount = field(default_factory=Amount)
    ready: dict[str, Any] | None = None

    def command_fields(self) -> dict[str, list[str]]:
        return {"command": self.entrypoint + self.args} if self.entrypoint else {"args": self.args}

    def mentions(self, text: str) -> bool:
        return any(text in each for each in (*self.entrypoint, *self.args, *self.env.values()))

    def keep_literal(self, names: Collection[str]) -> None:
        """For a format in which `${NAME}` in an argument is only text, as it would not be for these names here."""
        split = len(self.entrypoint)
        words = literal(self.entrypoint + self.args, names)
        self.entrypoint, self.args = words[:split], words[split:]


def literal(words: list[str], names: Collection[str]) -> list[str]:
    def escape(match: re.Match[str]) -> str:
        return "$" * (match[1] in names) + match[0]

    script = script_position(tuple(words))
    return [word if at == script else re.sub(r"\$\{(\w+)\}", escape, word) for at, word in enumerate(words)]


def peak(programs: Sequence[Program], amount: Callable[[Program], int]) -> int:
    """The most that is needed at once. An init step runs beside only the sidecars that come before it."""
    lasting = most = 0
    for each in programs:
        if each.role is PartRole.INIT:
            most = max(most, lasting + amount(each))
        else:
            lasting += amount(each)
    return max(most, lasting)


def together(programs: Sequence[Program], amount: Callable[[Program], Amount]) -> Amount:
    """There is a limit only if every program has one."""
    is_limited = all(amount(each).limit for each in programs)
    limit = peak(programs, lambda each: amount(each).limit) if is_limited else 0
    return Amount(peak(programs, lambda each: amount(each).request), limit)
