"""Checks names, and suggests corrections. Names end up in paths, URLs and DNS, so the rules are strict."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple


class NameRule(NamedTuple):
    """The pattern that one kind of name must match, and its description for an error message."""

    pattern: str
    wording: str

    def allows(self, text: str) -> bool:
        return re.fullmatch(self.pattern, text) is not None

    def check(self, text: str) -> str:
        """Return `text` if it is valid. Otherwise raise ValueError with the rule and the nearest valid name."""
        if self.allows(text):
            return text
        mended = (re.sub(r"[^a-z0-9]+", joint, text.lower()).strip(joint) for joint in "-_")
        offer = next((f"; did you mean `{name}`?" for name in mended if self.allows(name)), "")
        raise ValueError(f"{text[:70]!r} is not a valid name: use {self.wording}{offer}")


JOB_NAME = NameRule(
    r"[a-z0-9]([a-z0-9_-]{0,61}[a-z0-9])?",
    "up to 63 lower-case letters, digits, - and _, with a letter or digit at each end",
)
MACHINE_NAME = NameRule(
    r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", "letters, digits, ., - and _, starting with a letter or digit"
)
LABEL_NAME = NameRule(
    r"[A-Za-z0-9][A-Za-z0-9./_-]{0,252}", "letters, digits, ., /, - and _, starting with a letter or digit"
)
PORT_NAME = NameRule(r"[A-Za-z][A-Za-z0-9_-]{0,31}", "up to 32 letters, digits, - and _, starting with a letter")
VARIABLE_NAME = NameRule(r"[A-Za-z_][A-Za-z0-9_.-]{0,254}", "letters, digits and _, not starting with a digit")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a question that offers the closest choice, or an empty string if no choice is close."""
    spelled = {choice.lower(): choice for choice in choices}
    word = word[:100].lower()
    # Two swapped letters are most of a short word, so difflib does not find it close.
    swaps = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1))
    close = [each for each in swaps if each in spelled] or difflib.get_close_matches(word, spelled, n=1, cutoff=0.7)
    return f"did you mean `{spelled[close[0]]}`?" if close else ""


def some(names: list[str], most: int = 3) -> str:
    """List the first few names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
