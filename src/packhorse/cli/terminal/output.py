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
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def show(text: str = "") -> None:
    click.echo(printable(text))


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def show_json_list(values: Iterable[object]) -> None:
    """As they come, one to a line. If they fail midway the list is left open, so no reader takes it for whole."""
    before = "["
    for each in values:
        sys.stdout.write(f"{before}\n  {msgspec.json.encode(each).decode()}")
        before = ","
    click.echo("[]" if before == "[" else "\n]")


def show_csv(kind: type[msgspec.Struct], records: Iterable[msgspec.Struct]) -> None:
    from packhorse.wire.tables import csv_heading, csv_rows

    heading = csv_heading(kind)
    for each in records:
        text, heading = heading + csv_rows([each]), ""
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
    """One line a row and nothing cut short, so that it serves `grep` too. Empty columns are left out."""
    cells = [["" if cell is None else printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = {
        at: max(map(len, column)) for at, column in enumerate(zip(headings, *cells, strict=True)) if any(column[1:])
    }
    lines = [
        click.style("  ".join(headings[at].upper().ljust(width) for at, width in widths.items()).rstrip(), bold=True)
    ]
    for row in cells:
        padded = {at: row[at].ljust(width) for at, width in widths.items()}
        styled = (
            click.style(text, fg=_COLOURS.get(row[at])) if headings[at] == "state" else text
            for at, text in padded.items()
        )
        lines.append("  ".join(styled).rstrip())
    click.echo("\n".join(lines))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of (label, done, total). It draws a bar on a terminal, and nothing elsewhere."""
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
    return format_thousandths(round(milli, min(3 - len(str(milli)), 0)) if milli < 100_000 else round(milli, -3))


def size(size_bytes: int) -> str:
    for unit, scale in (("Ti", TIB), ("Gi", GIB), ("Mi", MIB), ("Ki", KIB)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{0 if size_bytes >= 100 * scale else 1}f}".removesuffix(".0") + unit
    return f"{size_bytes}B" if size_bytes else "0"


def span(seconds: float) -> str:
    grain_s = 3600 if seconds >= 86_400 else 60 if seconds >= 60 else 1
    return format_duration(seconds // grain_s * grain_s)
