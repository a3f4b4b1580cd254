"""Converts the cluster query language of `memberOf` into constraints."""

import re

from packhorse.formats.foreign.importing.rules import any_of, either, globs_for, rule
from packhorse.formats.schema.tree import MAX_DEPTH
from packhorse.model.rules import HOST

_ATTRIBUTES = {
    "attribute:ecs.availability-zone": "zone",
    "attribute:ecs.os-type": "os",
    "attribute:ecs.cpu-architecture": "arch",
    "instanceid": HOST,
    "ec2instanceid": HOST,
    "host": HOST,
}
_OPERATORS = {
    ours: theirs.split()
    for ours, theirs in {
        "==": "== equals",
        "!=": "!= not_equals",
        ">": "> greater_than",
        ">=": ">= greater_than_equal",
        "<": "< less_than",
        "<=": "<= less_than_equal",
        "exists": "exists",
        "not exists": "!exists not_exists",
        "in": "in",
        "not in": "!in not_in",
        "matches": "=~ matches",
        "not matches": "!~ not_matches",
    }.items()
}
_PAIRS = (
    ("==", "!="),
    (">", "<="),
    ("<", ">="),
    ("exists", "not exists"),
    ("in", "not in"),
    ("matches", "not matches"),
)
_OPPOSITES = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|&&|\|\||[=!<>]=|[=!]~|!in\b|!exists\b|[!<>()\[\],]|[^\s!=<>()\[\],&|]+|\S""")

_Clauses = list[list[str]]  # every clause must hold, and a clause holds if any of its tests does


def attribute_of(subject: str) -> str:
    """Return the machine attribute for an ECS subject, or raise ValueError."""
    if subject.lower() in _ATTRIBUTES:
        return _ATTRIBUTES[subject.lower()]
    if not subject.startswith("attribute:"):
        raise ValueError(f"machines have no {subject[:60]}; write attribute:NAME, for a label of theirs")
    return subject.removeprefix("attribute:")


def constraints_for(expression: str) -> list[str]:
    """Return the constraints that together mean the same as `expression`, or raise ValueError."""
    parser = _Parser(expression)
    clauses = parser.alternatives(is_negated=False, depth=0)
    if parser.tokens:
        raise ValueError(f"cannot read this from {parser.tokens[-1][:40]!r} on")
    return [any_of(each) for each in clauses]


def _joined(parts: list[_Clauses], *, is_any: bool) -> _Clauses:
    clauses = parts[0]
    for part in parts[1:]:
        clauses = either(clauses, part) if is_any else clauses + part
    return clauses


class _Parser:
    """Parses a query into clauses. A `not` is pushed down to the tests, and swaps `and` with `or` on the way."""

    def __init__(self, expression: str) -> None:
        self.tokens: list[str] = _TOKEN.findall(expression)[::-1]

    def alternatives(self, is_negated: bool, depth: int) -> _Clauses:
        parts = [self._all(is_negated, depth)]
        while self._accept("or", "||"):
            parts.append(self._all(is_negated, depth))
        return _joined(parts, is_any=not is_negated)

    def _all(self, is_negated: bool, depth: int) -> _Clauses:
        parts = [self._one(is_negated, depth)]
        while self._accept("and", "&&"):
            parts.append(self._one(is_negated, depth))
        return _joined(parts, is_any=is_negated)

    def _one(self, is_negated: bool, depth: int) -> _Clauses:
        if depth > MAX_DEPTH:
            raise ValueError(f"this is nested more than {MAX_DEPTH} levels deep")
        if self._accept("not", "!"):
            return self._one(not is_negated, depth + 1)
        if not self._accept("("):
            return self._test(is_negated)
        inner = self.alternatives(is_negated, depth + 1)
        if not self._accept(")"):
            raise ValueError("a bracket is not closed")
        return inner

    def _test(self, is_negated: bool) -> _Clauses:
        key, written = attribute_of(self._next()), self._next()
        if not (op := next((ours for ours, theirs in _OPERATORS.items() if written in theirs), None)):
            raise ValueError(f"{written[:40]!r} is not an operator; write one such as ==, in or =~")
        op = _OPPOSITES[op] if is_negated else op
        if op.endswith("exists"):
            return [[rule(key, op)]]
        if op.endswith("matches"):
            tests = [rule(key, op, each) for each in globs_for(self._next(), is_anchored=True)]
            return [tests] if op == "matches" else [[each] for each in tests]
        values = self._list() if op.endswith("in") else [self._next()]
        return [[rule(key, op, *values)]]

    def _list(self) -> list[str]:
        if not self._accept("["):
            raise ValueError("write a list in square brackets, such as [a, b]")
        values = [self._next()]
        while not self._accept("]"):
            self._accept(",")
            values.append(self._next())
        return values

    def _accept(self, *words: str) -> bool:
        return bool(self.tokens) and self.tokens[-1] in words and bool(self.tokens.pop())

    def _next(self) -> str:
        if not self.tokens:
            raise ValueError("this ends too soon; write SUBJECT OPERATOR VALUE")
        return self.tokens.pop().strip("'\"")
