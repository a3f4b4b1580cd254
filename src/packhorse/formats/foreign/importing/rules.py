"""Builds constraints in the job file's syntax."""

import re
from collections.abc import Iterable

from packhorse.model.constraint import Test

MOST_CLAUSES = 32
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def rule(key: str, op: str, *values: str) -> str:
    """Return the text of one test. A set with one value is written as a comparison."""
    if key == "arch":
        values = tuple(_ARCHITECTURES.get(each.lower(), each.lower()) for each in values)
    op = {"in": "==", "not in": "!="}.get(op, op) if len(values) == 1 else op
    return str(Test(key, op, values))


def any_of(rules: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(rules))


def either(one: list[list[str]], other: list[list[str]]) -> list[list[str]]:
    """Return "`one` or `other`", where all three are lists of clauses that must all hold.

    Each clause is a list of alternatives (conjunctive normal form). Raise ValueError if the result is too long.
    """
    if len(one) * len(other) > MOST_CLAUSES:
        raise ValueError(f"this makes over {MOST_CLAUSES} constraints; give the machines one label, and name that")
    return [first + second for first in one for second in other]


def globs_for(pattern: str, *, is_anchored: bool) -> list[str]:
    """Return globs that together match what a regular expression matches.

    Raise ValueError unless the expression has only text, `.`, `.*`, simple classes and alternatives.
    """
    outer = re.fullmatch(r"(\^?)([^()|]*)\((?:\?:)?([^()]*)\)([^()|]*)", pattern)
    choices = [outer[1] + outer[2] + each + outer[4] for each in outer[3].split("|")] if outer else pattern.split("|")
    return [_glob(each, is_anchored) for each in choices]


def _glob(pattern: str, is_anchored: bool) -> str:
    start = "" if is_anchored or pattern.startswith("^") else "*"
    end = "" if is_anchored or pattern.endswith("$") else "*"
    pieces = re.findall(r"\\.|\.[*+]|\[[\w-]+\]|.", pattern.removeprefix("^").removesuffix("$"))
    as_glob = {".*": "*", ".+": "?*", ".": "?", "\\.": ".", "\\-": "-", "\\d": "[0-9]"}
    if not all(each in as_glob or re.fullmatch(r"\[.+\]|[\w/:@, -]", each) for each in pieces):
        raise ValueError("Packhorse matches globs; write this with only text, `.`, `.*`, `[a-z]` and `|`")
    return re.sub(r"\*+", "*", start + "".join(as_glob.get(each, each) for each in pieces) + end)
