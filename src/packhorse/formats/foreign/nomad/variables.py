"""Resolves an HCL file's `var.NAME` and `local.NAME`."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from packhorse.formats.foreign.nomad.expressions import Evaluator, LazyObject, Scope
from packhorse.formats.foreign.nomad.functions import as_number, as_text, as_truth
from packhorse.formats.foreign.nomad.syntax import Syntax, attributes, inner_bodies, parse_expression, parts, word

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"number": as_number, "bool": as_truth, "string": as_text}
_TYPES = {bool: "bool", int: "number", float: "number", list: "list", dict: "map"}


class Variables:
    """The variables and locals of one file. Each is evaluated when it is first used."""

    def __init__(self, evaluator: Evaluator, given: Mapping[str, str]) -> None:
        self._evaluator, self._given = evaluator, given
        self._definitions: dict[str, Callable[[], Any]] = {}  # by `var.NAME` and `local.NAME`
        self._values: dict[str, Any] = {}
        self.scope: Scope = {kind: LazyObject(partial(self._lookup, kind)) for kind in ("var", "local")}

    def declare(self, item: Syntax) -> bool:
        """Record this item of the file's body if it is a declaration, and return whether it is."""
        if item.data != "block":
            return False
        kind, *labels, body = parts(item)
        if word(kind) == "variable" and len(labels) == 1:
            name = self._evaluator.label(labels[0], {})
            self._definitions[f"var.{name}"] = partial(self._variable, name, attributes(body), inner_bodies(body))
        elif word(kind) == "variables":
            for name, value in attributes(body).items():
                self._definitions[f"var.{name}"] = partial(self._variable, name, {"default": value}, [])
        elif word(kind) == "locals":
            for name, value in attributes(body).items():
                self._definitions[f"local.{name}"] = partial(self._evaluate, value)
        else:
            return False
        return True

    def _evaluate(self, expression: Syntax) -> Any:
        return self._evaluator.value(expression, self.scope)

    def _lookup(self, kind: str, name: str) -> Any:
        if (path := f"{kind}.{name}") not in self._values:
            if (define := self._definitions.pop(path, None)) is None:
                raise ValueError(f"{path} is not declared, or is defined by itself")
            try:
                self._values[path] = define()
            finally:
                self._definitions[path] = define
        return self._values[path]

    def _variable(self, name: str, fields: dict[str, Syntax], validations: list[Syntax]) -> Any:
        given = self._given.get(name, os.environ.get(f"NOMAD_VAR_{name}"))
        if given is None and "default" not in fields:
            raise ValueError(f"the variable {name} is not set; give --var {name}=VALUE")
        default = self._evaluate(fields["default"]) if "default" in fields else None
        value = self._typed(name, given, default, fields.get("type"))
        for rule in map(attributes, validations):
            if "condition" in rule and not as_truth(self._evaluator.value(rule["condition"], {"var": {name: value}})):
                message = rule.get("error_message")
                said = as_text(self._evaluate(message)) if message else "it fails its validation"
                raise ValueError(f"the variable {name}: {said}")
        return value

    def _typed(self, name: str, given: str | None, default: Any, declared: Syntax | None) -> Any:
        """Convert a variable's value to its declared type, or else to the type of its default."""
        if declared is None:
            kind = _TYPES.get(type(default), "string")
        else:
            kind = word(named) if (named := parts(declared)[0]).data == "identifier" else "list"
        try:
            if given is not None and kind in ("list", "map"):
                return self._evaluator.value(parse_expression(given), {})
            value, convert = default if given is None else given, _CONVERSIONS.get(kind)
            return convert(value) if convert and value is not None else value
        except ValueError:
            raise ValueError(f"the value of the variable {name} is not of its type") from None
