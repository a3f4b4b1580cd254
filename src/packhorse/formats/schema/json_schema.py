"""Provides the pieces of JSON Schema from which the shapes build their schemas.

The reader takes every scalar as text, so `"3"` is a number and `Batch` is a kind. An editor must not mark what the
reader accepts, so these pieces allow the other spellings too. A pattern applies only to strings, and a bound only to
numbers.
"""

from collections.abc import Iterable
from typing import Any

Schema = dict[str, Any]

_NUMBER = r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)? *"
_NULL = {"type": "null"}


def _amount(pattern: str, *, needs_unit: bool) -> Schema:
    """Return the schema of a quantity. Zero is the only amount that never needs a unit."""
    if needs_unit:
        return {"type": ["string", "number"], "pattern": f"^(0|{pattern})$", "minimum": 0, "maximum": 0}
    return {"type": ["string", "number"], "pattern": f"^{pattern}$", "minimum": 0}


TEXT: Schema = {"type": ["string", "number", "boolean"]}
ABSOLUTE_PATH: Schema = {"type": "string", "pattern": "^/"}
NUMBER = _amount(_NUMBER, needs_unit=False)
CPU = _amount(_NUMBER + "([Mm]|[CcVv][A-Za-z]{2,4})?", needs_unit=False)
GPU = _amount(_NUMBER + "m?", needs_unit=False)
SIZE = _amount(_NUMBER + "([KkMGgTtPp][Ii]?[Bb]?|m[Ii][Bb]?|m?[Bb])", needs_unit=True)
BANDWIDTH = _amount(_NUMBER + "[BKkMmGgTtPp][A-Za-z/]{0,5}", needs_unit=True)
PERCENT = _amount(r"[0-9]{1,3}(\.[0-9]+)? ?%", needs_unit=True)
DURATION = _amount(r"([0-9]+(\.[0-9]+)? *[DdHhMmSs][A-Za-z]{0,6} *)+", needs_unit=True)


def whole_number(least: int, most: int) -> Schema:
    return {"type": ["integer", "string"], "pattern": r"^[+-]?[0-9_]+(\.0*)?$", "minimum": least, "maximum": most}


def any_spelling(choices: Iterable[str]) -> str:
    """Return a pattern that matches these words in any case, with `-` or `_`. A schema's patterns take no flags."""
    letters = (("[-_]" if each in "-_" else f"[{each.upper()}{each}]" for each in word) for word in choices)
    return f"^({'|'.join(map(''.join, letters))})$"


def words(choices: Iterable[str], also: Iterable[str] = ()) -> Schema:
    """Return a schema for which editors suggest `choices`, and also accept other spellings and the words in `also`."""
    offered, others = list(map(str, choices)), list(also)
    wording = f"expected {' or '.join(offered)}"
    loose = {"type": "string", "pattern": any_spelling(offered + others), "patternErrorMessage": wording}
    return either({"enum": offered}, loose, *[{"const": False}] * ("false" in others))


def either(*choices: Schema) -> Schema:
    return {"anyOf": [each for choice in choices for each in choice.get("anyOf", [choice])]}


def or_empty(schema: Schema) -> Schema:
    if "type" not in schema:
        return schema if _NULL in schema.get("anyOf", ()) else either(schema, _NULL)
    types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    return schema | {"type": list(dict.fromkeys([*types, "null"]))}
