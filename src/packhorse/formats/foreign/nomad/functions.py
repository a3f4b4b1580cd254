"""Implements the HCL functions that job files commonly use, and HCL's conversions between types."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

MOST_ITEMS = 2**20  # the size limit of one value, in characters and elements


def as_text(value: object) -> str:
    if isinstance(value, list | dict) or value is None:
        raise ValueError("a list, a map or null cannot stand in text; use join or jsonencode")
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_number(value: Any) -> float:
    if type(value) is int or (isinstance(value, str) and re.fullmatch("-?[0-9]{1,30}", value)):
        _bounded(int(value).bit_length() * 1000)
        return int(value)
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not a number")
    return int(number) if number.is_integer() else number


def as_truth(value: object) -> bool:
    if as_text(value) not in ("true", "false"):
        raise ValueError("a condition must be true or false")
    return as_text(value) == "true"


def _format(pattern: str, *values: Any) -> str:
    left = list(values)

    def substitute(verb: re.Match[str]) -> str:
        if verb[2] not in "%sdfxvqt":
            raise ValueError(f"format lacks the verb {verb[0]}; write its result in")
        if verb[2] in "dfx":
            return str(verb[0] % as_number(left.pop(0)))
        if verb[2] == "%":
            return "%"
        return json.dumps(left.pop(0)) if verb[2] == "q" else f"%{verb[1]}s" % as_text(left.pop(0))

    return re.sub(r"%([-+0]?[0-9]{0,2}(?:\.[0-9]{1,2})?)(.)", substitute, pattern)


def _bounded(size: float) -> None:
    if size > MOST_ITEMS:
        raise ValueError(f"this makes a value of over {MOST_ITEMS:,} items")


def _join(joint: str, *lists: list[Any]) -> str:
    _bounded(len(joint) * sum(map(len, lists)))
    return joint.join(as_text(each) for items in lists for each in items)


def _replace(text: str, old: str, new: str) -> str:
    _bounded(text.count(old) * len(new))
    return text.replace(old, new)


def _range(*ends: Any) -> list[int]:
    _bounded(len(numbers := range(*map(int, ends))))
    return list(numbers)


def _flatten(items: list[Any]) -> list[Any]:
    return [leaf for each in items for leaf in (_flatten(each) if isinstance(each, list) else [each])]


def _distinct(items: list[Any]) -> list[Any]:
    return list({repr(each): each for each in items}.values())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda number: abs(as_number(number)),
    "base64decode": lambda text: base64.b64decode(text).decode(),
    "base64encode": lambda text: base64.b64encode(text.encode()).decode(),
    "ceil": lambda number: math.ceil(as_number(number)),
    "chomp": lambda text: text.rstrip("\r\n"),
    "coalesce": lambda *values: [each for each in values if each is not None][0],  # noqa: RUF015, which would not raise
    "compact": lambda items: [each for each in items if each],
    "concat": lambda *lists: [each for items in lists for each in items],
    "contains": lambda items, value: value in items,
    "distinct": _distinct,
    "element": lambda items, at: items[int(at) % len(items)],
    "flatten": _flatten,
    "floor": lambda number: math.floor(as_number(number)),
    "format": _format,
    "indent": lambda spaces, text: _replace(text, "\n", "\n" + " " * min(int(spaces), 1000)),
    "join": _join,
    "jsondecode": json.loads,
    "jsonencode": lambda value: json.dumps(value, separators=(",", ":"), sort_keys=True),
    "keys": sorted,
    "length": len,
    "lookup": lambda fields, key, default: fields.get(key, default),
    "lower": str.lower,
    "max": lambda *numbers: max(map(as_number, numbers)),
    "md5": lambda text: hashlib.md5(text.encode(), usedforsecurity=False).hexdigest(),
    "merge": lambda *maps: {key: value for each in maps for key, value in (each or {}).items()},
    "min": lambda *numbers: min(map(as_number, numbers)),
    "range": _range,
    "replace": _replace,
    "sha256": lambda text: hashlib.sha256(text.encode()).hexdigest(),
    "split": lambda joint, text: text.split(joint),
    "strlen": len,
    "substr": lambda text, start, length: text[int(start) :][: None if length < 0 else int(length)],
    "trim": str.strip,
    "trimprefix": str.removeprefix,
    "trimspace": lambda text: text.strip(),
    "trimsuffix": str.removesuffix,
    "upper": str.upper,
    "values": lambda fields: [fields[key] for key in sorted(fields)],
    "zipmap": lambda keys, values: dict(zip(map(as_text, keys), values, strict=True)),
}
