"""Evaluates HCL expressions. As in Nomad, a value that only a running task can know stays as the text `${...}`."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from packhorse.formats.foreign.importing.folder import Folder
from packhorse.formats.foreign.nomad.functions import FUNCTIONS, MOST_ITEMS, as_number, as_text, as_truth
from packhorse.formats.foreign.nomad.strings import branches_of, stripped
from packhorse.formats.foreign.nomad.syntax import Syntax, has_token, heredoc_as_string, parse_expression, parts, word
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.model.quantities import MIB

Scope = Mapping[str, Any]

_MOST_WORK = 4 * MOST_ITEMS  # for one file
_ARITHMETIC: dict[str, Callable[[float, float], object]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class RuntimeReference(str):
    """A reference that Nomad resolves when a task starts, such as `${attr.cpu.arch}`."""

    __slots__ = ()


class LazyObject:
    """The object `var` or `local`, whose fields are evaluated when they are first used."""

    def __init__(self, get: Callable[[str], Any]) -> None:
        self.get = get


class Evaluator:
    """Evaluates the expressions of one file, with a limit on the total work."""

    def __init__(self, folder: Folder) -> None:
        self._work_left = _MOST_WORK
        self._functions = FUNCTIONS | {
            "file": lambda name: folder.text(name, MIB),
            "fileexists": lambda name: folder.path(name).is_file(),
        }

    def value(self, tree: Syntax, scope: Scope) -> Any:
        """Evaluate an expression, or raise ValueError with a message for the user."""
        try:
            return self._value(tree, scope)
        except ValueError:
            raise
        except _FAULTS:
            raise ValueError("this cannot be worked out; check the number and the types of its arguments") from None

    def label(self, tree: Syntax, scope: Scope) -> str:
        """Evaluate a block's label, which is a name or a string."""
        return as_text(self.value(tree, scope)) if tree.data == "string" else word(tree)

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise ValueError("this file's expressions take too much working out; write their values in")

    def _value(self, tree: Syntax, scope: Scope) -> Any:
        found = self._evaluate(tree, parts(tree), scope)
        self.spend(10 + (0 if tree.data == "expr_term" else _cost(found)))
        return found

    def _evaluate(self, tree: Syntax, inner: list[Syntax], scope: Scope) -> Any:
        match tree.data:
            case "expr_term" | "object_elem_key":
                return self._value(inner[0], scope)
            case "int_lit" | "float_lit":
                return as_number(word(tree))
            case "literal_value":
                return {"true": True, "false": False, "null": None}[word(tree)]
            case "identifier" | "keyword":
                return scope[name] if (name := word(tree)) in scope else RuntimeReference(f"${{{name}}}")
            case "string":
                return self._string([each.children[0] for each in inner], scope)
            case "heredoc_template" | "heredoc_template_trim":
                return self._heredoc(str(tree.children[0]), scope)
            case "tuple":
                return [self._value(each, scope) for each in inner]
            case "object":
                return {self._key(key, scope): self._value(value, scope) for key, value in map(parts, inner)}
            case "conditional":
                return self._value(inner[1 if as_truth(self._value(inner[0], scope)) else 2], scope)
            case "unary_op":
                found = self._value(inner[0], scope)
                return not as_truth(found) if has_token(tree, "NOT") else -as_number(found)
            case "binary_op":
                sign, right = parts(inner[1])
                return _operate(word(sign), self._value(inner[0], scope), self._value(right, scope))
            case "get_attr_expr_term" | "index_expr_term":
                return self._step(self._value(inner[0], scope), inner[1], scope)
            case "function_call":
                return self._call(word(inner[0]), inner[-1] if inner[-1].data == "arguments" else None, scope)
            case "for_tuple_expr" | "for_object_expr":
                return self._comprehension(inner, scope, is_object=tree.data == "for_object_expr")
        raise ValueError("Packhorse does not work out this kind of expression; write it with `for`, or write its value")

    def _key(self, tree: Syntax, scope: Scope) -> str:
        """Evaluate an object's key, in which a bare name is text and not a variable."""
        term = parts(tree)[0]
        if term.data == "keyword":
            return word(term)
        is_bare = term.data == "expr_term" and parts(term)[0].data == "identifier"
        return word(parts(term)[0]) if is_bare else as_text(self._value(tree, scope))

    def _step(self, holder: Any, step: Syntax, scope: Scope) -> Any:
        if step.data == "short_index":
            key = str(step.children[-1])
        else:
            key = word(parts(step)[0]) if step.data == "get_attr" else as_text(self._value(parts(step)[0], scope))
        if isinstance(holder, RuntimeReference):
            return RuntimeReference(f"${{{key}}}" if holder == "${env}" else f"{holder[:-1]}.{key}}}")
        if isinstance(holder, LazyObject):
            return holder.get(key)
        if isinstance(holder, list) and key.isdecimal() and int(key) < len(holder):
            return holder[int(key)]
        if not isinstance(holder, dict) or key not in holder:
            raise ValueError(f"there is no element {key[:60]}")
        return holder[key]

    def _call(self, name: str, arguments: Syntax | None, scope: Scope) -> Any:
        given = parts(arguments) if arguments else []
        if name in ("try", "can"):
            for each in given:
                try:
                    found = self.value(each, scope)
                except ValueError:
                    continue
                return found if name == "try" else True
            if name == "can":
                return False
            raise ValueError("no argument of try can be worked out")
        if name not in self._functions:
            raise ValueError(f"Packhorse lacks the function {name}; write its result in, or pass that with --var")
        values = [self._value(each, scope) for each in given]
        if arguments and has_token(arguments, "ELLIPSIS"):
            values = [*values[:-1], *values[-1]]
        return self._functions[name](*values)

    def scopes(self, names: list[str], collection: Any, scope: Scope) -> Iterator[Scope]:
        """Yield a scope for each item of a collection.

        `names` are for the key and the value, or for the value alone.
        """
        if not isinstance(collection, list | dict):
            raise ValueError("only a list or a map can be gone through")
        for pair in enumerate(collection) if isinstance(collection, list) else sorted(collection.items()):
            self.spend(10)
            yield {**scope, **dict(zip(names[::-1], pair[::-1], strict=False))}

    def _loop(self, head: Syntax, scope: Scope) -> Iterator[Scope]:
        *names, collection = parts(head)
        return self.scopes([word(each) for each in names], self._value(collection, scope), scope)

    def _comprehension(self, inner: list[Syntax], scope: Scope, *, is_object: bool) -> Any:
        head, *results = inner
        test = parts(results.pop())[0] if results[-1].data == "for_cond" else None
        scopes = (each for each in self._loop(head, scope) if test is None or as_truth(self._value(test, each)))
        rows = [[self._value(result, each) for result in results] for each in scopes]
        return {as_text(key): value for key, value in rows} if is_object else [each for (each,) in rows]

    def _heredoc(self, text: str, scope: Scope) -> Any:
        try:
            tree = parse_expression(heredoc_as_string(text))
        except InvalidInputError:
            raise ValueError("a ${...} in this text is not an HCL expression; write $${ for a shell's") from None
        return self._value(tree, scope)

    def _string(self, pieces: list[Any], scope: Scope) -> Any:
        """Evaluate a string. If it is a single interpolation, the value keeps its type."""
        if len(pieces) == 1 and getattr(pieces[0], "data", "") == "interpolation":
            return self._value(parts(pieces[0])[0], scope)
        return "".join(self._render(stripped(pieces), scope))

    def _render(self, pieces: list[Any], scope: Scope) -> Iterator[str]:
        at = 0
        while at < len(pieces):
            piece, at = pieces[at], at + 1
            self.spend(len(piece) if isinstance(piece, str) else 1)
            if isinstance(piece, str):
                yield piece
            elif piece.data == "interpolation":
                yield as_text(self._value(parts(piece)[0], scope))
            else:
                branches, at = branches_of(pieces, at)
                if piece.data == "template_for_start":
                    for each in self._loop(piece, scope):
                        yield from self._render(branches[0], each)
                else:
                    yield from self._render(branches[0 if as_truth(self._value(parts(piece)[0], scope)) else 1], scope)


def _operate(sign: str, left: Any, right: Any) -> object:
    if sign in ("==", "!="):
        return (left == right) == (sign == "==")
    if sign in ("&&", "||"):
        return (all if sign == "&&" else any)([as_truth(left), as_truth(right)])
    return _ARITHMETIC[sign](as_number(left), as_number(right))


def _cost(value: Any) -> int:
    if isinstance(value, list | dict):
        return 1 + sum(map(_cost, value if isinstance(value, list) else value.values()))
    return 1 + len(value) // 8 if isinstance(value, str) else 1
