"""Feeds the parsers damaged input, and reports any crash, or any parse that takes seconds.

Files are damaged both as text and value by value. The same seed gives the same input.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from packhorse.client import ImportOptions, InvalidJobError, import_files
from packhorse.formats.foreign.compose.variables import interpolate
from packhorse.formats.foreign.ecs.query import constraints_for
from packhorse.formats.foreign.kubernetes.quantities import memory
from packhorse.formats.jobfile.reading import SUFFIXES
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.tree import from_yaml
from packhorse.model import quantities
from packhorse.model.constraint import Constraint
from packhorse.model.image import Image
from packhorse.model.schedule import parse_cron
from packhorse.model.taint import Taint

SLOW_S = 5.0
_WORDS = [
    *(
        "",
        " ",
        "0",
        "-1",
        "1.5",
        "1e99",
        "9" * 40,
        "nan",
        "100m",
        "50%",
        "1h",
        "²",
        "٣",
        "é",
        "\0",
        "\n",
        "a" * 3000,
        "true",
    ),
    *(
        "${",
        "}",
        "$(A)",
        "${A:-",
        "{{",
        '"',
        "'",
        "\\",
        ":",
        "/",
        "..",
        "~",
        ".",
        "(",
        ")",
        "[",
        "]",
        ",",
        "=",
        "==",
        "*",
    ),
    *(" or ", " in ", "not ", "null", "all", "host", "%{", "<<EOF\n", "var.x", "[[", "a:b:c:d", "http://[", "-", "|"),
]
_VALUES: list[tuple[Callable[[str], object], str]] = [
    (quantities.parse_cpu, "500m"),
    (quantities.parse_gpu, "0.5"),
    (quantities.parse_size, "1.5Gi"),
    (quantities.parse_bandwidth, "100Mbit"),
    (quantities.parse_duration, "1h30m"),
    (quantities.parse_percent, "15%"),
    (Constraint.parse, "zone in (a, 'b c') or kernel version >= 5.10 or machine matches w*"),
    (Image.parse, "example.com:5000/a/b:1"),
    (Taint.parse, "key=value:evict"),
    (parse_cron, "*/5 1-3 * JAN MON"),
    (memory, "129e6"),
    (constraints_for, "not(attribute:a in [x, y] and attribute:b =~ t2.*)"),
    (lambda text: interpolate(text, {"A": "1"}), "${B:-${A}} $$ $A"),
]


def damaged_text(text: str, rng: random.Random) -> str:
    pieces = re.findall(r"\w+|\s+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        pieces[at] = rng.choice([rng.choice(_WORDS), rng.choice(pieces), pieces[at] + rng.choice(_WORDS)])
    return "".join(pieces)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


def damaged_file(text: str, is_hcl: bool, rng: random.Random) -> str:
    if rng.random() < 0.8:
        with suppress(InvalidInputError, IndexError):  # the sample itself may be faulty
            return _with_odd_values(text, is_hcl, rng)
    return damaged_text(text or " ", rng)


def _with_odd_values(text: str, is_hcl: bool, rng: random.Random) -> str:
    if is_hcl:
        found = rng.choice(list(re.finditer(r'(?<== )("[^"\n]*"|\w+|\[.*\])', text)))
        odd = rng.choice(
            ["[]", "{}", "null", "[[1]]", "{a = {}}", "-1", json.dumps(damaged_text(found[0][1:-1] or "1", rng))]
        )
        return text[: found.start()] + odd + text[found.end() :]
    documents = [each.plain() for each in from_yaml(text)[0]]
    for _ in range(rng.randint(1, 3)):
        (holder, key), (other, other_key) = rng.choices(list(_places(documents)), k=2)
        old = holder[key] if isinstance(holder[key], str) and holder[key] else "1"
        copy = json.loads(json.dumps(other[other_key]))
        holder[key] = rng.choice(
            [None, [], {}, [holder[key]], {"a": None}, copy, rng.choice(_WORDS), damaged_text(old, rng)]
        )
    return "\n---\n".join(map(json.dumps, documents))


def faults(samples: Sequence[Path], seeds: range) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input")
        for seed in seeds:
            rng = random.Random(seed)
            sample = rng.choice(samples)
            path.write_text(damaged_file(sample.read_text(), sample.suffix == ".hcl", rng))
            began_s = time.process_time()
            try:
                with suppress(InvalidJobError):
                    import_files(path, options=ImportOptions(partial=seed % 2 == 0))
                for parse, text in _VALUES:
                    with suppress(ValueError):
                        parse(damaged_text(text, rng))
            except Exception:
                yield f"seed {seed}, from {sample}:\n{traceback.format_exc(limit=-3)}"
            if time.process_time() - began_s > SLOW_S:
                yield f"seed {seed}, from {sample}: it took over {SLOW_S:g} s"


def samples_in(*folders: Path) -> list[Path]:
    return sorted(
        each for folder in folders for each in folder.rglob("*") if each.suffix in SUFFIXES and each.is_file()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("examples")], help="folders of sample files")
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    arguments, found = parser.parse_args(), 0
    for each in faults(samples_in(*arguments.folders), range(arguments.first, arguments.first + arguments.seeds)):
        print(each, flush=True)
        found += 1
    print(f"{arguments.seeds:,} seeds, {found:,} faults")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
