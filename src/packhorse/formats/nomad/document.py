"""An HCL file as a tree of values, with its variables filled in and its dynamic blocks written out.

A block's labels are steps of its path, so `group "web" {...}` is `group.web`. Blocks that share a path are a list.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from packhorse.formats.importing.entry import Unknown
from packhorse.formats.importing.folder import Folder
from packhorse.formats.importing.report import ImportOptions
from packhorse.formats.nomad.expressions import Evaluator, Lazy, Scope
from packhorse.formats.nomad.functions import as_number, as_text, as_truth
from packhorse.formats.nomad.syntax import Syntax, parse, parse_expression, parts, word
from packhorse.formats.problems import InvalidInputError, invalid
from packhorse.formats.tree import MAX_DEPTH, Node

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"number": as_number, "bool": as_truth, "string": as_text}
_Fields = dict[str, Any]
_Block = tuple[list[str], Syntax, Scope]  # its path, its body, and what names mean in it


def read_hcl(text: str, file: str, options: ImportOptions) -> Node:
    """Raises InvalidInputError. An attribute that cannot be worked out is Unknown."""
    return _Document(file, options).read(parse(text))


class _Document:
    def __init__(self, file: str, options: ImportOptions) -> None:
        self._evaluator, self._given = Evaluator(Folder.of(file)), options.variables
        self._definitions: dict[str, Callable[[], Any]] = {}  # by `var.NAME` and `local.NAME`
        self._values: dict[str, Any] = {}
        self._scope: Scope = {kind: Lazy(partial(self._lookup, kind)) for kind in ("var", "local")}

    def read(self, body: Syntax) -> Node:
        rest = []
        for each in parts(body):
            kind, *inner = parts(each)
            if each.data == "block" and word(kind) == "variable" and len(inner) == 2:
                name = self._label(inner[0], {})
                self._definitions[f"var.{name}"] = partial(self._variable, name, _attributes(inner[1]), inner[1])
            elif each.data == "block" and word(kind) == "variables":
                for name, value in _attributes(inner[-1]).items():
                    self._definitions[f"var.{name}"] = partial(self._variable, name, {"default": value}, None)
            elif each.data == "block" and word(kind) == "locals":
                for name, value in _attributes(inner[-1]).items():
                    self._definitions[f"local.{name}"] = partial(self._evaluator.value, value, self._scope)
            else:
                rest.append(each)
        return Node(self._fields(rest, self._scope, 0), 1)

    def _lookup(self, kind: str, name: str) -> Any:
        if (path := f"{kind}.{name}") not in self._values:
            if (define := self._definitions.pop(path, None)) is None:
                raise ValueError(f"{path} is not declared, or is defined by itself")
            try:
                self._values[path] = define()
            finally:
                self._definitions[path] = define
        return self._values[path]

    def _variable(self, name: str, fields: dict[str, Syntax], body: Syntax | None) -> Any:
        evaluate, given = partial(self._evaluator.value, scope=self._scope), self._given.get(name)
        if (
            given := os.environ.get(f"NOMAD_VAR_{name}") if given is None else given
        ) is None and "default" not in fields:
            raise ValueError(f"the variable {name} is not set; give --var {name}=VALUE")
        value = self._typed(
            name, given, evaluate(fields["default"]) if "default" in fields else None, fields.get("type")
        )
        rules = (_attributes(parts(each)[-1]) for each in (parts(body) if body else ()) if each.data == "block")
        for rule in (each for each in rules if "condition" in each):
            if not as_truth(self._evaluator.value(rule["condition"], {"var": {name: value}})):
                said = (
                    as_text(evaluate(rule["error_message"])) if "error_message" in rule else "it fails its validation"
                )
                raise ValueError(f"the variable {name}: {said}")
        return value

    def _typed(self, name: str, given: str | None, default: Any, declared: Syntax | None) -> Any:
        """As its declared type, or else its default's."""
        if declared is None:
            kind = {bool: "bool", int: "number", float: "number", list: "list", dict: "map"}.get(
                type(default), "string"
            )
        else:
            kind = word(named) if (named := parts(declared)[0]).data == "identifier" else "list"
        try:
            if given is not None and kind in ("list", "map"):
                return self._evaluator.value(parse_expression(given), {})
            value, convert = default if given is None else given, _CONVERSIONS.get(kind)
            return convert(value) if convert and value is not None else value
        except ValueError:
            raise ValueError(f"the value of the variable {name} is not of its type") from None

    def _fields(self, items: list[Syntax], scope: Scope, depth: int) -> _Fields:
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
                    _put(fields, path, Node(self._fields(parts(body), within, depth + 1), line))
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

    def _label(self, label: Syntax, scope: Scope) -> str:
        return as_text(self._evaluator.value(label, scope)) if label.data == "string" else word(label)

    def _blocks(self, kind: str, inner: list[Syntax], scope: Scope) -> list[_Block]:
        *labels, body = inner
        path = [kind, *(self._label(each, scope) for each in labels)]
        if kind != "dynamic":
            return [(path, body, scope)]
        fields, contents = _attributes(body), [parts(each)[-1] for each in parts(body) if each.data == "block"]
        if len(path) != 2 or len(contents) != 1 or "for_each" not in fields:
            raise ValueError("a dynamic block has one label, for_each and one content block")
        name, found = word(parts(fields["iterator"])[0]) if "iterator" in fields else path[1], list[_Block]()
        for pair in self._evaluator.scopes(["key", "value"], self._evaluator.value(fields["for_each"], scope), {}):
            within = {**scope, name: pair}
            more = self._evaluator.value(fields["labels"], within) if "labels" in fields else []
            self._evaluator.spend(1000)
            found.append(([path[1], *map(as_text, more if isinstance(more, list) else [more])], contents[0], within))
        return found


def _attributes(body: Syntax) -> dict[str, Syntax]:
    return {word(name): value for name, value in (parts(each) for each in parts(body) if each.data == "attribute")}


def _node(value: Any, line: int, depth: int) -> Node:
    if depth > MAX_DEPTH or isinstance(value, Lazy):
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
