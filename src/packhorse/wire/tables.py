"""Writes records as CSV, so that a spreadsheet never treats a user's text as a formula."""

import csv
import io
from collections.abc import Iterable
from typing import Any

import msgspec

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_heading(kind: type[msgspec.Struct]) -> str:
    return _lines([kind.__struct_fields__])


def csv_rows(records: Iterable[msgspec.Struct]) -> str:
    return _lines(map(_cell, msgspec.to_builtins(each).values()) for each in records)


def _cell(value: Any) -> Any:
    """Format one value. Text that starts like a formula gets a leading apostrophe, or a spreadsheet would run it."""
    if isinstance(value, str):
        return "'" * (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))) + value
    return msgspec.json.encode(value).decode() if isinstance(value, bool | list | dict) else value


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()
