"""Reads a user's file as text, with a limit on its size. Every reader of text files goes through this module."""

import contextlib
import json
import sys
from pathlib import Path

from packhorse.formats.schema.problems import invalid
from packhorse.model.quantities import format_size

STANDARD_INPUT = "-"


def read_text(path: str | Path, limit_bytes: int, *, legacy_encoding: str | None = None) -> str:
    return decode(read_bytes(path, limit_bytes), legacy_encoding)


def read_bytes(path: str | Path, limit_bytes: int) -> bytes:
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise invalid(f"cannot read it: {error.strerror}{_with_suffix(path)}") from None
    if len(data) > limit_bytes:
        raise invalid(f"the file is over the limit of {format_size(limit_bytes)}; split it")
    return data


def _with_suffix(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        for suffix in (".yaml", ".yml", ".json"):
            if (meant := Path(f"{path}{suffix}")).is_file():
                return f"; did you mean `{meant.name}`?"
    return ""


def decode(data: bytes, legacy_encoding: str | None = None) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalise the line endings."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if legacy_encoding is None:
            raise invalid("this is not Unicode text; save it as UTF-8", data.count(b"\n", 0, error.start) + 1) from None
        text = data.decode(legacy_encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
