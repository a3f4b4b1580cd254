"""Parses HCL into a syntax tree with python-hcl2, and helps to walk that tree."""

import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from packhorse.formats.schema.problems import invalid

if TYPE_CHECKING:
    from lark import Tree

    Syntax = Tree[Any]
else:
    Syntax = Any

_COMMENTS = r"(?:\s++|#.*+|//.*+|/\*(?s:.*?)\*/)*+"
_FIRST_BLOCK = re.compile(rf'{_COMMENTS}(?:job|variables?|locals)\b[ \t]*(?:"[^"\n]*"|[\w-]+)?\s*\{{')


def is_hcl(text: str) -> bool:
    return _FIRST_BLOCK.match(text) is not None


def parse(text: str) -> Syntax:
    """Return the file's body, or raise InvalidInputError."""
    from hcl2.parser import parser
    from lark import UnexpectedInput

    try:
        return parts(parser().parse(text + "\n"))[0]
    except UnexpectedInput as error:
        is_cut_short = getattr(getattr(error, "token", None), "type", "") == "$END"
        why = "it ends before a bracket or a quote is closed" if is_cut_short else f"look at column {error.column}"
        raise invalid(f"not valid HCL2: {why}", max(error.line, 1)) from None


def parse_expression(text: str) -> Syntax:
    """Return the tree of one expression, or raise InvalidInputError."""
    return parts(parts(parse(f"value = {text}"))[0])[1]


def parts(tree: Syntax) -> list[Syntax]:
    """Return the subtrees, without comments."""
    return [each for each in tree.children if hasattr(each, "data") and each.data != "new_line_or_comment"]


def attributes(body: Syntax) -> dict[str, Syntax]:
    return {word(name): value for name, value in (parts(each) for each in parts(body) if each.data == "attribute")}


def inner_bodies(body: Syntax) -> list[Syntax]:
    """Return the bodies of the blocks inside `body`."""
    return [parts(each)[-1] for each in parts(body) if each.data == "block"]


def word(tree: Syntax) -> str:
    """Return the text of a name, number or operator. The parser may have joined it to a line break or comment."""
    return str(tree.children[0]).split()[-1].rpartition("*/")[2]


def has_token(tree: Syntax, kind: str) -> bool:
    return any(getattr(each, "type", None) == kind for each in tree.children)


def heredoc_as_string(text: str) -> str:
    """Rewrite a heredoc as a quoted template, because the parser does not look inside heredocs."""
    head, *lines, _, _ = text.split("\n")
    body = "".join(f"{each}\n" for each in lines)
    return '"' + "".join(_requoted(textwrap.dedent(body) if head.startswith("<<-") else body)) + '"'


def _requoted(body: str) -> Iterator[str]:
    depth = 0
    for piece in re.findall(r"\$\$\{|%%\{|[$%]\{|[^$%{}]+|.", body, re.DOTALL):
        if depth or piece in ("${", "%{"):
            depth += piece.count("{") - piece.count("}")
            yield piece
        elif piece in ("$${", "%%{"):
            yield f"\\u{ord(piece[0]):04x}{{"
        else:
            yield piece.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
