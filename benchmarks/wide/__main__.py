"""Times every feature through the CLI, the SDK and the API, at a usual size and at ten times that."""

import argparse
import sys

from benchmarks.wide import harness, report
from benchmarks.wide.interfaces import INTERFACES
from benchmarks.wide.rows import ROWS


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a row failed or its cost grew too much, and otherwise 0."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="run the rows whose `topic: name` has TEXT")
    parser.add_argument("--interface", action="append", choices=INTERFACES, help="use only this interface")
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this, such as 0.02")
    parser.add_argument("--seed", type=int, default=1, help="generate the inputs from this seed")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--list", action="store_true", help="list the rows without running them")
    asked = parser.parse_args(arguments)
    rows = [row for row in ROWS if any(text in row.title for text in asked.only or [""])]
    if not rows:
        parser.error("no row matches --only; --list shows the rows")
    if asked.scale <= 0:
        parser.error("--scale must be above 0")
    if asked.list:
        report.print_rows(rows)
        return 0
    results = harness.run(rows, asked.interface or INTERFACES, scale=asked.scale, seed=asked.seed)
    (report.print_json if asked.json else report.print_table)(results)
    return int(any(each.error or each.grows_too_much for each in results))


if __name__ == "__main__":
    sys.exit(main())
