"""Reports all of a file's problems at once, each with its file, line and field."""

from collections.abc import Iterable

from msgspec import Struct, structs

_SHOWN = 100


class Problem(Struct, frozen=True):
    """A message for the user about one place in a file."""

    message: str
    line: int | None = None
    field: str = ""
    file: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.field, self.message) if part)


class InvalidInputError(ValueError):
    """The input was refused. It holds every problem that was found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)

    def __str__(self) -> str:
        more = [f"and {len(self.problems) - _SHOWN:,} more"] if len(self.problems) > _SHOWN else []
        return "\n".join([*map(str, self.problems[:_SHOWN]), *more])

    def under(self, step: str) -> list[Problem]:
        """Return the problems with `step`, the name or index of their parent, put before each field's path."""
        return [
            structs.replace(each, field=step + ("." if each.field[:1] not in ("", "[") else "") + each.field)
            for each in self.problems
        ]

    def in_file(self, name: str) -> "InvalidInputError":
        in_order = sorted(self.problems, key=lambda each: each.line or 0)
        return InvalidInputError(structs.replace(each, file=name) for each in in_order)


def invalid(message: str, line: int | None = None) -> InvalidInputError:
    return InvalidInputError([Problem(message, line)])
