"""Processes the pieces of an HCL string: its text, and the `%{...}` directives that enclose some of it."""

import re
from typing import Any

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|(.))", re.DOTALL)


def stripped(pieces: list[Any]) -> list[Any]:
    """Return the pieces with their text unescaped, and without the white space that a directive's `~` removes."""

    def has_mark(at: int, place: int) -> bool:
        return 0 <= at < len(pieces) and getattr(pieces[at], "children", ["", ""])[place] == "~"

    def text(at: int, token: Any) -> str:
        plain = _ESCAPE.sub(_unescape, token) if token.type == "STRING_CHARS" else str(token)[1:]
        plain = plain.lstrip() if has_mark(at - 1, -2) else plain
        return plain.rstrip() if has_mark(at + 1, 1) else plain

    return [text(at, each) if isinstance(each, str) else each for at, each in enumerate(pieces)]


def _unescape(match: re.Match[str]) -> str:
    if match[3] is None:
        return chr(int(match[1] or match[2], 16)).encode(errors="replace").decode()
    return {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}.get(match[3], match[0])


def branches_of(pieces: list[Any], start: int) -> tuple[tuple[list[Any], list[Any]], int]:
    """Split the directive that opens just before `start`.

    Return the pieces before and after its `else`, and the position after its end.
    """
    depth, middle = 1, None
    for at in range(start, len(pieces)):
        kind = getattr(pieces[at], "data", "")
        depth += kind.endswith("_start") - kind.startswith("template_end")
        if kind == "template_else" and depth == 1:
            middle = at
        if not depth:
            return (pieces[start : middle or at], pieces[(middle or at) + 1 : at]), at + 1
    raise ValueError("a %{...} directive is not opened or not closed; write %%{ for the text")
