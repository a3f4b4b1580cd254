"""Prints results to standard output and messages to standard error, with measurements rounded for reading."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
import msgspec

from packhorse.model.quantities import GIB, KIB, MIB, TIB, format_duration, format_thousandths

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_COLOURS = {
    **dict.fromkeys(("running", "ready", "succeeded"), "green"),
    **dict.fromkeys(("scheduled", "pending", "starting", "stopping", "updating", "unreachable"), "yellow"),
    **dict.fromkeys(("failed", "lost"), "red"),
}


def printable(text: str) -> str:
    """Escape control characters, so that text from users cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    """Print a message to standard error."""
    click.echo(printable(message), err=True)


def show(text: str = "") -> None:
    """Print a result to standard output."""
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def show_json_list(values: Iterable[object]) -> None:
    """Print a JSON list as its items arrive, one to a line.

    If the iterator fails midway, the list is left unclosed, so that no reader mistakes it for a complete list.
    """
    separator = "["
    for value in values:
        sys.stdout.write(f"{separator}\n  {msgspec.json.encode(value).decode()}")
        separator = ","
    click.echo("[]" if separator == "[" else "\n]")


def show_csv(kind: type[msgspec.Struct], records: Iterable[msgspec.Struct]) -> None:
    from packhorse.wire.tables import csv_heading, csv_rows

    heading = csv_heading(kind)
    for record in records:
        text = heading + csv_rows([record])
        heading = ""
        sys.stdout.write(printable(text.replace("\r\n", "\n")) if sys.stdout.isatty() else text)
    sys.stdout.write(heading)


def show_change(name: str, change: str, as_json: bool) -> None:
    if as_json:
        show_json({"name": name, "change": change})
    else:
        show(f"{name}: {change}")


def show_yaml(documents: Iterable[object]) -> None:
    from packhorse.formats.schema.tidy_yaml import write_yaml

    write_yaml(documents, sys.stdout)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, without its empty columns. No row is wrapped or truncated, so the output suits `grep`."""
    cells = [["" if cell is None else printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = {
        index: max(map(len, column))
        for index, column in enumerate(zip(headings, *cells, strict=True))
        if any(column[1:])
    }
    lines = [
        click.style(
            "  ".join(headings[index].upper().ljust(width) for index, width in widths.items()).rstrip(), bold=True
        )
    ]
    for row in cells:
        padded = {index: row[index].ljust(width) for index, width in widths.items()}
        styled = (
            click.style(text, fg=_COLOURS.get(row[index])) if headings[index] == "state" else text
            for index, text in padded.items()
        )
        lines.append("  ".join(styled).rstrip())
    click.echo("\n".join(lines))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of (label, done, total), which draws a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda label, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        bar = bars.add_task("")
        yield lambda label, done, total: bars.update(bar, description=printable(label), completed=done, total=total)


def cores(milli: int) -> str:
    """Format thousandths of a core as cores, rounded to three digits, or to a whole core from 100 up."""
    return format_thousandths(round(milli, min(3 - len(str(milli)), 0)) if milli < 100_000 else round(milli, -3))


def size(size_bytes: int) -> str:
    """Format bytes in the largest binary unit that fits, with at most one decimal."""
    for unit, scale in (("Ti", TIB), ("Gi", GIB), ("Mi", MIB), ("Ki", KIB)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{0 if size_bytes >= 100 * scale else 1}f}".removesuffix(".0") + unit
    return f"{size_bytes}B" if size_bytes else "0"


def span(seconds: float) -> str:
    """Format a duration, rounded down to minutes from one minute up, and to hours from one day up."""
    grain_s = 3600 if seconds >= 86_400 else 60 if seconds >= 60 else 1
    return format_duration(seconds // grain_s * grain_s)
