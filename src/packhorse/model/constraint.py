"""Parses and evaluates constraints on machine attributes, such as `zone in (a, b)`."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from packhorse.model.names import LABEL_NAME

MAX_CONSTRAINT_CHARACTERS = 4096

_ORDER: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_VERSION_ORDER = _ORDER | {"==": operator.eq, "!=": operator.ne}
_NEGATIONS = {"!=": "==", "not in": "in", "not exists": "exists", "not matches": "matches"}
_SPELLINGS = {"=": "==", "notin": "not in", "does not exist": "not exists"}

_BARE = r"""[^\s,()'"=<>!]+"""
_VALUE = rf"""(?:"[^"]*"|'[^']*'|{_BARE})"""
_TEST = re.compile(
    rf"""\s*(?P<key>{_BARE})(?:
        \s+(?P<unary>(?:not\s+)?exists|does\s+not\s+exist)
      | \s+(?P<set>(?:not\s*)?in)\s*\((?P<values>\s*{_VALUE}(?:\s*,\s*{_VALUE})*)\s*,?\s*\)
      | (?P<binary>\s+(?:not\s+)?matches\s|(?:\s+version)?\s*(?:[=!<>]=|[=<>]))\s*(?P<value>{_VALUE})
    )(?:\s+or\s+(?=\S)|\s*$)""",
    re.VERBOSE | re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.[0-9]{1,18})?")
_VERSION = re.compile(r"[vV]?([0-9]{1,18}(?:\.[0-9]{1,18})*)")


def _version(text: str) -> tuple[int, ...] | None:
    """Parse a version, ignoring any suffix and trailing zeros. For example, `v5.10.0-rc1` gives (5, 10)."""
    match = _VERSION.match(text)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", match[1]).split("."))) if match else None


def _quoted(value: str) -> str:
    return value if re.fullmatch(_BARE, value) else f"'{value}'" if '"' in value else f'"{value}"'


class Test(Struct, frozen=True):
    """One comparison of an attribute. A machine that lacks the attribute passes only `!=` and the `not` forms."""

    key: str  # the attribute's name
    op: str
    values: tuple[str, ...] = ()

    def passes(self, value: str | None) -> bool:
        if self.op in _NEGATIONS:
            return not self._holds(_NEGATIONS[self.op], value)
        return self._holds(self.op, value)

    def _holds(self, op: str, value: str | None) -> bool:
        if value is None or op == "exists":
            return value is not None
        if op in ("==", "in"):
            return value in self.values
        if op == "matches":  # a glob, which takes polynomial time whatever the pattern
            return fnmatchcase(value, self.values[0])
        if op in _ORDER:
            return _NUMBER.fullmatch(value) is not None and _ORDER[op](float(value), float(self.values[0]))
        version = _version(value)
        return version is not None and _VERSION_ORDER[op.removeprefix("version ")](version, _version(self.values[0]))

    def __str__(self) -> str:
        values = ", ".join(map(_quoted, self.values))
        return f"{self.key} {self.op} {f'({values})' if self.op.endswith('in') else values}".rstrip()


class Constraint(Struct, frozen=True, cache_hash=True):
    """A rule about a machine's attributes. It holds if any of its tests passes."""

    any_of: tuple[Test, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.any_of))

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        if len(text) > MAX_CONSTRAINT_CHARACTERS:
            raise ValueError(f"this is longer than the limit of {MAX_CONSTRAINT_CHARACTERS:,} characters")
        tests: list[Test] = []
        position = 0
        while position < len(text) or not tests:
            if not (match := _TEST.match(text, position)):
                raise ValueError(_advice(text[position:]))
            tests.append(_test(match))
            position = match.end()
        return cls(tuple(tests))


def _test(match: re.Match[str]) -> Test:
    op = " ".join((match["unary"] or match["set"] or match["binary"]).lower().replace("version", "version ").split())
    op = "version ==" if op == "version =" else _SPELLINGS.get(op, op)
    written = re.findall(_VALUE, match["values"] or match["value"] or "")
    values = tuple(each[1:-1] if each[0] in "'\"" else each for each in written)
    if op in _ORDER and not _NUMBER.fullmatch(values[0]):
        if not re.fullmatch(r"[vV][0-9].*|[0-9]+\.[0-9]+[.-].*", values[0]):
            raise ValueError(f"{op} compares plain numbers or versions, and {values[0]} is neither")
        op = f"version {op}"
    if op.startswith("version") and _version(values[0]) is None:
        raise ValueError(f"{values[0]} is not a version, such as 5.10 or v1.2.3")
    if op.endswith("matches") and (len(values[0]) > 253 or re.search(r"^\^|\$$|\\", values[0])):
        raise ValueError("a pattern is a glob of up to 253 characters, such as web-*, not a regular expression")
    return Test(LABEL_NAME.check(match["key"]), op, values)


def _advice(rest: str) -> str:
    if re.search(r"\s(and|&&)\s", rest):
        return "give each constraint as an item of its own; all of them must hold"
    if re.search(r"\sin\s", rest):
        return "write a set in round brackets, such as `zone in (a, b)`; in YAML's [...] form, put quotes round it all"
    return (
        f"cannot read {rest.strip()[:60]!r}; write KEY == VALUE, or use !=, <, <=, >, >=, in (A, B), not in (A, B), "
        "exists, not exists, matches GLOB or version >= 1.2, with quotes round a value that holds spaces"
    )
