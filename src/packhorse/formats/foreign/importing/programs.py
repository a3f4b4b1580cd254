"""Describes the programs of one task, and computes the resources that they need together."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.model.parts import PartRole, script_position


class Amount(NamedTuple):
    """A request and a limit for one resource. 0 means that the value is not stated."""

    request: int = 0
    limit: int = 0


@dataclass
class Program:
    """One container or process of a task: the main program, an init step or a sidecar."""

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
        """Escape `${NAME}` in the arguments. The other system treats it as text, but Packhorse would expand it."""
        split = len(self.entrypoint)
        words = literal(self.entrypoint + self.args, names)
        self.entrypoint, self.args = words[:split], words[split:]


def literal(words: list[str], names: Collection[str]) -> list[str]:
    """Escape `${NAME}` for each of `names`, except in a shell's script, which Packhorse does not expand."""

    def escape(match: re.Match[str]) -> str:
        return "$" * (match[1] in names) + match[0]

    script = script_position(tuple(words))
    return [word if at == script else re.sub(r"\$\{(\w+)\}", escape, word) for at, word in enumerate(words)]


def peak(programs: Sequence[Program], amount: Callable[[Program], int]) -> int:
    """Return the most that is needed at once. An init step runs beside only the sidecars that come before it."""
    running = most = 0
    for program in programs:
        if program.role is PartRole.INIT:
            most = max(most, running + amount(program))
        else:
            running += amount(program)
    return max(most, running)


def task_amount(programs: Sequence[Program], amount: Callable[[Program], Amount]) -> Amount:
    """Return the request and limit of the whole task. It has a limit only if every program has one."""
    is_limited = all(amount(each).limit for each in programs)
    limit = peak(programs, lambda each: amount(each).limit) if is_limited else 0
    return Amount(peak(programs, lambda each: amount(each).request), limit)
