"""Parses files of NAME=VALUE lines."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple


class EnvLine(NamedTuple):
    """One variable from such a file."""

    name: str
    value: str | None  # None if the name stands alone
    is_literal: bool  # whether the value was in single quotes


def settings_in(text: str) -> Iterator[EnvLine]:
    """Yield each variable. A bad line raises ValueError, which never quotes the text as it may hold secrets."""
    from dotenv.parser import parse_stream

    # Also accept YAML's `NAME: VALUE`, in a file without quotes.
    text = re.sub(r"(?m)^([\w.-]+): ", r"\1=", text) if not re.search("[\"']", text) else text
    for name, value, (written, line), is_faulty in parse_stream(io.StringIO(text)):
        if is_faulty:
            line += written[: len(written) - len(written.lstrip())].count("\n")
            raise ValueError(f"on line {line}, write NAME=VALUE, and close any quotes")
        if name:
            yield EnvLine(name, value, written.partition("=")[2].lstrip().startswith("'"))
