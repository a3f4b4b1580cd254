"""Turns YAML, JSON or plain data into one kind of tree, which keeps line numbers and leaves every scalar as text.

Only the field that receives a scalar interprets it, so `1.10`, `no` and `22:22` stay what their author wrote.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct

from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid

MAX_DEPTH = 50
MAX_VALUES = 200_000  # with aliases expanded
MAX_CHARACTERS = 4 * 2**20

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "map", "seq")),
}


class Node(Struct, frozen=True):
    """A value in a document. `line` is where the value is introduced, which for a field is the line of its name."""

    value: "str | list[Node] | dict[str, Node] | None"
    line: int | None = None
    file: str = ""  # set in trees that are merged from several files
    tag: str = ""  # a YAML tag, if the caller allowed it

    def in_file(self, name: str) -> "Node":
        value = self.value
        if isinstance(value, dict):
            value = {key: each.in_file(name) for key, each in value.items()}
        elif isinstance(value, list):
            value = [each.in_file(name) for each in value]
        return Node(value, self.line, name, self.tag)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: each.plain() for key, each in self.value.items()}
        return [each.plain() for each in self.value] if isinstance(self.value, list) else self.value


class _Budget:
    """Counts the size of a tree while it is built, and refuses a tree that is too large or too deep."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def spend(self, values: int, characters: int, depth: int, line: int | None) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise invalid(f"this is nested more than {MAX_DEPTH} levels deep", line)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise invalid(f"this holds more than {limits}, counting each alias in full; split it", line)


def from_data(data: object) -> Node:
    budget = _Budget()

    def convert(value: object, depth: int) -> Node:
        budget.spend(1, len(value) if isinstance(value, str) else 0, depth, None)
        if isinstance(value, Mapping):
            return Node({str(key): convert(each, depth + 1) for key, each in value.items()})
        if isinstance(value, list | tuple):
            return Node([convert(each, depth + 1) for each in value])
        return Node(None if value is None else str(value).lower() if isinstance(value, bool) else str(value))

    return convert(data, 0)


def from_yaml(text: str, tags: Collection[str] = ()) -> tuple[list[Node], list[Problem]]:
    """Return the documents that are not empty, and the problems that did not stop the parser."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    builder = _Builder(YAML(typ="safe", pure=True).parse(_untabbed(text)), tags)
    try:
        return builder.documents(), builder.problems
    except YAMLError as error:
        raise InvalidInputError([*builder.problems, _syntax_problem(error, text)]) from None


def _untabbed(text: str) -> str:
    """Replace tabs in JSON, which YAML would refuse. This is safe, because a JSON string cannot hold a raw tab."""
    return text.replace("\t", " ") if text.lstrip()[:1] in ("{", "[") else text


def _syntax_problem(error: Any, text: str) -> Problem:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return Problem("this holds a control character; is it a text file?", line)
    message = f"not valid YAML: {error.problem}"
    if "\\t" in error.problem:
        message = "YAML does not allow a tab here; use spaces"
    elif "\xa0" in "".join(text.split("\n")[max(0, mark.line - 1) : mark.line + 1]):
        message = "there is a no-break space on this line or the one above; replace it with a plain space"
    elif text[max(0, mark.index - 1) : mark.index + 1] == "${":
        message = 'inside [...] or {...}, put quotes round a variable: "${NAME}"'
    elif "tag handle" in error.problem:
        message = "tags, which start with `!`, are not read; put quotes round text"
    elif "mapping values are not allowed" in error.problem:
        message += "; check the indentation, and put quotes round text that holds `: `"
    elif error.context_mark and error.context_mark.line != mark.line:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return Problem(message, mark.line + 1)


class _Builder:
    """Builds nodes from the parser's events, so that the limits apply before anything large is in memory."""

    def __init__(self, events: Iterator[Any], tags: Collection[str]) -> None:
        self._events = events
        self._tags = tags
        self._budget = _Budget()
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}  # each anchor's node, values, characters and height
        self._deepest = 0
        self.problems: list[Problem] = []

    def documents(self) -> list[Node]:
        found = (self._node(next(self._events), 0) for event in self._events if _kind(event) == "DocumentStart")
        return [node for node in found if node.value is not None]

    def _node(self, event: Any, depth: int) -> Node:
        line, budget = event.start_mark.line + 1, self._budget
        if _kind(event) == "Alias":
            if event.anchor not in self._anchors:
                raise invalid("this alias names no earlier anchor; if it is text, put quotes round it", line)
            node, values, characters, height = self._anchors[event.anchor]
            budget.spend(values, characters, depth + height, line)
            self._deepest = max(self._deepest, depth + height)
            return node
        # The message does not quote the tag, because it may be a password that starts with `!`.
        if event.tag not in _PLAIN_TAGS and event.tag not in self._tags:
            self.problems.append(Problem("tags, which start with `!`, are not read; put quotes round text", line))
        values, characters = budget.values, budget.characters
        deepest, self._deepest = self._deepest, depth
        budget.spend(1, len(getattr(event, "value", "")), depth, line)
        node = Node(self._value(event, depth), line, tag=event.tag if event.tag in self._tags else "")
        if event.anchor:
            spent = budget.values - values, budget.characters - characters
            self._anchors[event.anchor] = node, *spent, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _value(self, event: Any, depth: int) -> str | list[Node] | dict[str, Node] | None:
        if _kind(event) == "SequenceStart":
            return list(self._children(depth))
        if _kind(event) == "MappingStart":
            return self._mapping(self._children(depth))
        if not event.style and event.tag is None and event.value in _NULLS:
            return None
        # JSON writes a character beyond the basic plane as two escapes.
        return str(event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def _children(self, depth: int) -> Iterator[Node]:
        while not _kind(event := next(self._events)).endswith("End"):
            yield self._node(event, depth + 1)

    def _mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                self.problems.append(Problem("a field's name must be text; if this is text, quote it", key.line))
            elif key.value == "<<":
                for source in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(source.value, dict):
                        raise invalid("<< merges a mapping, such as *defaults", key.line)
                    merged = source.value | merged
            elif key.value in own:
                repeat = f"`{key.value}` is already given on line {own[key.value].line}; keep one"
                self.problems.append(Problem(repeat, key.line))
            else:
                own[key.value] = Node(node.value, key.line, tag=node.tag)
        return merged | own


def _kind(event: object) -> str:
    return type(event).__name__.removesuffix("Event")
