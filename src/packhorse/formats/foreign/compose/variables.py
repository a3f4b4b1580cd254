"""Substitutes Compose's variables, such as `$NAME` and `${NAME:-default}`, and reads the files that set them."""

import re
from collections import ChainMap
from collections.abc import Mapping

from packhorse.formats.foreign.importing.entry import Unknown
from packhorse.formats.foreign.importing.env_files import settings_in
from packhorse.formats.schema.tree import MAX_DEPTH
from packhorse.model.quantities import MIB

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_START = re.compile(rf"\$(?:(?P<dollar>\$)|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?P<how>\}}|:?[-?+]))?)")


def interpolate(text: str, variables: Mapping[str, str], depth: int = 0) -> str:
    """Substitute the variables in `text`.

    An unset variable raises ValueError. Compose would treat it as empty, which is seldom what the author meant.
    """
    pieces, at, length = [], 0, 0
    while found := _START.search(text, at):
        pieces.append(text[at : found.start()])
        name, how, at = found["bare"] or found["name"], found["how"] or "}", found.end()
        if found["dollar"]:
            pieces.append("$")
            continue
        if name is None or depth > MAX_DEPTH:
            raise ValueError("cannot read this variable; write ${NAME} or ${NAME:-default}, or $$ for a dollar sign")
        word, at = ("", at) if how == "}" else _word(text, at)
        if isinstance(variables.get(name), Unknown):
            raise ValueError(variables[name])
        is_set = bool(variables.get(name)) if how.startswith(":") else name in variables
        if how.endswith("+"):
            pieces.append(interpolate(word, variables, depth + 1) if is_set else "")
        elif is_set or how.endswith("-"):
            pieces.append(variables[name] if is_set else interpolate(word, variables, depth + 1))
        else:
            said = f" ({word[:200]})" if word else ""
            raise ValueError(f"the variable {name} is not set{said}; give --var {name}=VALUE, or export it")
        if (length := length + len(pieces[-1])) > MIB:
            raise ValueError("with its variables, this is over the limit of 1Mi")
    return "".join(pieces) + text[at:]


def _word(text: str, start: int) -> tuple[str, int]:
    """Return the text up to the matching closing brace, and the position after that brace."""
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[start : brace.start()], brace.end()
    raise ValueError("a variable's ${ has no closing brace")


def read_env(text: str, outer: Mapping[str, str]) -> dict[str, str]:
    """Read an env file, or raise ValueError.

    A value may refer to `outer` and to earlier lines, and becomes Unknown if that fails.
    """
    values: dict[str, str] = {}
    known = ChainMap[str, str](dict(outer), values)
    for name, value, is_literal in settings_in(text):
        try:
            if value is not None:
                values[name] = value if is_literal else interpolate(value.replace("\\$", "$$"), known)
            elif name in outer:
                values[name] = outer[name]
        except ValueError:  # its message could reveal part of a secret value
            values[name] = Unknown(f"{name} refers to a variable that is not set; set that, or put it in single quotes")
    return values
