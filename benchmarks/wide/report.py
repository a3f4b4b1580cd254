"""Prints the results, as a table or as JSON."""

import dataclasses
import json
from collections.abc import Callable, Sequence

from benchmarks import rig
from benchmarks.wide.figures import FACTOR, LONGEST_WAIT_S, MOST_GROWTH, Cost, Result
from benchmarks.wide.row import Row

_HEADER = ("Row", "Usual size", "Through", "Master CPU", "Growth", "Caller CPU", "Growth", "Wall", "Longest wait")


def print_rows(rows: Sequence[Row]) -> None:
    lines = ((row.title, f"{row.size:,} {row.unit}", row.layout.name) for row in rows)
    rig.print_table(("Row", "Usual size", "Runs in"), lines)


def print_table(results: Sequence[Result]) -> None:
    print(rig.hardware())
    print(f"Times are in ms, at the usual size and at {FACTOR} times that. A ~ marks a time that is within the noise.")
    rig.print_table(_HEADER, map(_line, results))
    _print_list(f"Growth above {MOST_GROWTH}", [_name(each) for each in results if each.grows_too_much])
    waits = [_name(each) for each in results if each.blocks_others]
    _print_list(f"Another caller waited over {LONGEST_WAIT_S * 1000:.0f} ms", waits)
    _print_list("Failed", [f"{_name(each)}, {each.error}" for each in results if each.error])


def print_json(results: Sequence[Result]) -> None:
    rows = [
        {
            "topic": each.row.topic,
            "name": each.row.name,
            "interface": each.interface,
            "size": each.size,
            "unit": each.row.unit,
            "usual": each.usual and dataclasses.asdict(each.usual),
            "tenfold": each.tenfold and dataclasses.asdict(each.tenfold),
            "master_growth": each.master_growth,
            "caller_growth": each.caller_growth,
            "grows_too_much": each.grows_too_much,
            "blocks_others": each.blocks_others,
            "error": each.error or None,
        }
        for each in results
    ]
    print(json.dumps({"hardware": rig.hardware(), "rows": rows}, indent=2))


def _line(result: Result) -> list[str]:
    def pair(text: Callable[[Cost], str]) -> str:
        return " / ".join(text(cost) if cost else "failed" for cost in (result.usual, result.tenfold))

    return [
        result.row.title,
        f"{result.size:,} {result.row.unit}",
        result.interface,
        pair(lambda cost: "~" * (cost.master_cpu_s <= cost.master_noise_s) + _ms(cost.master_cpu_s)),
        _growth(result.master_growth),
        pair(lambda cost: _ms(cost.caller_cpu_s)),
        _growth(result.caller_growth),
        pair(lambda cost: _ms(cost.wall_s)),
        pair(lambda cost: _ms(cost.longest_wait_s)) + " !" * result.blocks_others,
    ]


def _ms(seconds: float) -> str:
    return rig.figure(seconds * 1000)


def _growth(growth: float | None) -> str:
    return "-" if growth is None else f"{growth:.1f}" + " !" * (growth > MOST_GROWTH)


def _name(result: Result) -> str:
    return f"{result.row.title} ({result.interface})"


def _print_list(heading: str, items: Sequence[str]) -> None:
    print(f"\n{heading}: {len(items) or 'none'}", *items, sep="\n  ")
