"""Turns an HCL file into a tree of values, with its variables substituted and its dynamic blocks expanded.

A block's labels are steps of its path, so `group "web" {...}` is `group.web`. Blocks that share a path are a list.
"""

from typing import Any

from packhorse.formats.foreign.importing.entry import Unknown
from packhorse.formats.foreign.importing.folder import Folder
from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.formats.foreign.nomad.expressions import Evaluator, LazyObject, Scope
from packhorse.formats.foreign.nomad.functions import as_text
from packhorse.formats.foreign.nomad.syntax import Syntax, attributes, inner_bodies, parse, parts, word
from packhorse.formats.foreign.nomad.variables import Variables
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.formats.schema.tree import MAX_DEPTH, Node

_Fields = dict[str, Any]
_Block = tuple[list[str], Syntax, Scope]  # its path, its body, and what names mean in it


def read_hcl(text: str, file: str, options: ImportOptions) -> Node:
    """Return the file's tree, or raise InvalidInputError. An attribute that cannot be evaluated becomes Unknown."""
    evaluator = Evaluator(Folder.of(file))
    variables = Variables(evaluator, options.variables)
    items = [each for each in parts(parse(text)) if not variables.declare(each)]
    return Node(_BodyReader(evaluator).fields(items, variables.scope, 0), 1)


class _BodyReader:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def fields(self, items: list[Syntax], scope: Scope, depth: int) -> _Fields:
        fields: _Fields = {}
        for item in items:
            name, *inner = parts(item)
            line = name.meta.line
            if depth > MAX_DEPTH:
                raise invalid(f"this is nested more than {MAX_DEPTH} levels deep", line)
            if item.data == "attribute":
                if word(name) in fields:
                    raise invalid(f"`{word(name)}` is already given on line {fields[word(name)].line}; keep one", line)
                fields[word(name)] = self._attribute(inner[0], scope, line)
                continue
            try:
                for path, body, within in self._blocks(word(name), inner, scope):
                    _put(fields, path, Node(self.fields(parts(body), within, depth + 1), line))
            except InvalidInputError:
                raise
            except ValueError as error:
                raise invalid(str(error), line) from None
        return fields

    def _attribute(self, expression: Syntax, scope: Scope, line: int) -> Node:
        try:
            return _node(self._evaluator.value(expression, scope), line, 0)
        except ValueError as error:
            return Node(Unknown(error), line)

    def _blocks(self, kind: str, inner: list[Syntax], scope: Scope) -> list[_Block]:
        *labels, body = inner
        path = [kind, *(self._evaluator.label(each, scope) for each in labels)]
        if kind != "dynamic":
            return [(path, body, scope)]
        fields, contents = attributes(body), inner_bodies(body)
        if len(path) != 2 or len(contents) != 1 or "for_each" not in fields:
            raise ValueError("a dynamic block has one label, for_each and one content block")
        name = word(parts(fields["iterator"])[0]) if "iterator" in fields else path[1]
        found: list[_Block] = []
        for pair in self._evaluator.scopes(["key", "value"], self._evaluator.value(fields["for_each"], scope), {}):
            within = {**scope, name: pair}
            more = self._evaluator.value(fields["labels"], within) if "labels" in fields else []
            self._evaluator.spend(1000)
            found.append(([path[1], *map(as_text, more if isinstance(more, list) else [more])], contents[0], within))
        return found


def _node(value: Any, line: int, depth: int) -> Node:
    if depth > MAX_DEPTH or isinstance(value, LazyObject):
        raise ValueError("this is nested too deep, or is not a value")
    if isinstance(value, dict):
        return Node({key: _node(each, line, depth + 1) for key, each in value.items()}, line)
    if isinstance(value, list):
        return Node([_node(each, line, depth + 1) for each in value], line)
    return Node(None if value is None else as_text(value), line)


def _put(fields: _Fields, path: list[str], block: Node) -> None:
    for step in path[:-1]:
        fields = fields.setdefault(step, Node({}, block.line)).value
        if not isinstance(fields, dict):
            raise ValueError(f"`{step}` is given in two forms; keep one")
    if (earlier := fields.get(path[-1])) is None:
        fields[path[-1]] = block
    elif isinstance(earlier.value, list):
        earlier.value.append(block)
    else:
        fields[path[-1]] = Node([earlier, block], earlier.line)
