"""Reads CSV files in the many forms in which people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.text import read_text
from packhorse.model.quantities import MIB

MAX_FILE_BYTES = 256 * MIB

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_MAX_PROBLEMS = 100


class CsvColumn(NamedTuple):
    """How to find and parse one column."""

    parse: Callable[[str], Any]  # raises ValueError with a message for the user
    default: Any = None  # for an absent column or an empty cell; None makes the column required
    aliases: tuple[str, ...] = ()
    in_header: bool = False  # it must be in the header, although its cells may be empty


class Row(NamedTuple):
    """The parsed values of one row, by column name, and the row's line in the file."""

    line: int
    values: dict[str, Any]


def read_table(path: str | Path, columns: Mapping[str, CsvColumn]) -> list[Row]:
    """Read the given columns. Other columns, blank rows and anything above the header are ignored."""
    text = read_text(path, MAX_FILE_BYTES, legacy_encoding="cp1252")
    header, positions, records = _find_header(text, columns)
    rows, problems = [], []
    for line, cells in records:
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            problems.append(Problem(f"this row has {len(cells)} cells, but the header has {len(header)}", line))
            continue
        values = {}
        for name, column in columns.items():
            cell = cells[positions[name]] if positions.get(name, len(cells)) < len(cells) else ""
            try:
                values[name] = _parse(column, cell)
            except ValueError as error:
                problems.append(Problem(str(error), line, header[positions[name]]))
        rows.append(Row(line, values))
        if len(problems) >= _MAX_PROBLEMS:
            break
    if problems:
        raise InvalidInputError(problems)
    return rows


def _parse(column: CsvColumn, cell: str) -> Any:
    if cell:
        return column.parse(cell)
    if column.default is None:
        raise ValueError("this cell is empty")
    return column.default


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise invalid(f"not valid CSV: {error}; is a quote left open?", reader.line_num) from None


def _find_header(
    text: str, columns: Mapping[str, CsvColumn]
) -> tuple[list[str], dict[str, int], Iterator[tuple[int, list[str]]]]:
    """Return the header, the position of each column, and the remaining records.

    The header is the first row, under any delimiter, that names every required column.
    """
    known = {spelling: name for name, column in columns.items() for spelling in (name, *column.aliases)}
    required = [name for name, column in columns.items() if column.default is None or column.in_header]
    closest: tuple[int | None, list[str]] = None, required
    for delimiter in _DELIMITERS:
        records = _records(text, delimiter)
        for _, (line, cells) in zip(range(_HEADER_WITHIN_ROWS), records, strict=False):
            spelled = [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells]
            positions = {known[each]: spelled.index(each) for each in reversed(known) if each in spelled}
            missing = [name for name in required if name not in positions]
            if not missing:
                if twice := [each for each in known if spelled.count(each) > 1]:
                    raise invalid(f"the header has {twice[0]} twice; keep one", line)
                return cells, positions, records
            closest = min(closest, (line, missing), key=lambda each: len(each[1]))
    raise invalid(f"the header lacks {', '.join(closest[1])}; it needs {', '.join(required)}", closest[0])


def whole_number(most: int) -> Callable[[str], int]:
    """Return a parser that accepts `64000` and its spreadsheet forms: `64,000`, `64 000`, `64000.00`, `6.4E+04`."""

    def parse(cell: str) -> int:
        digits = cell
        if not cell.isdecimal():
            if re.fullmatch(r"[1-9][0-9]{0,2}\.000", cell):
                raise ValueError(f"{cell} could be {cell[:-4]} or {cell[:-4]}000; write it without separators")
            if re.fullmatch(r"[1-9][0-9]{0,2}([,.'\u2019\s])[0-9]{3}(\1[0-9]{3})*([.,]00?)?", cell):
                digits = re.sub(r"[.,]00?$|\D", "", cell)
            elif re.fullmatch(r"\+?[0-9]{1,20}([.,][0-9]{1,20})?([eE]\+?[0-9]{1,2})?", cell):
                number = float(cell.replace(",", "."))
                digits = str(int(number)) if number.is_integer() else cell
        if not digits.isdecimal() or len(digits) > 20 or int(digits) > most:
            raise ValueError(f"expected a whole number from 0 to {most:,}, but found {cell[:40]!r}")
        return int(digits)

    return parse
