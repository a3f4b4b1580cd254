"""What is wrong with a file: everything at once, each with its place."""

from collections.abc import Iterable

from msgspec import Struct, structs

_SHOWN = 100


class Problem(Struct, frozen=True):
    message: str
    line: int | None = None
    field: str = ""
    file: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.field, self.message) if part)


class InvalidInputError(ValueError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)

    def __str__(self) -> str:
        more = [f"and {len(self.problems) - _SHOWN:,} more"] if len(self.problems) > _SHOWN else []
        return "\n".join([*map(str, self.problems[:_SHOWN]), *more])

    def under(self, step: str) -> list[Problem]:
        """The problems, as seen from one level further out."""
        return [
            structs.replace(each, field=step + ("." if each.field[:1] not in ("", "[") else "") + each.field)
            for each in self.problems
        ]

    def in_file(self, name: str) -> "InvalidInputError":
        in_order = sorted(self.problems, key=lambda each: each.line or 0)
        return InvalidInputError(structs.replace(each, file=name) for each in in_order)


def invalid(message: str, line: int | None = None) -> InvalidInputError:
    return InvalidInputError([Problem(message, line)])
