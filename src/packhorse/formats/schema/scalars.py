"""Defines the shapes of single values, such as names, sizes and durations."""

import re
from collections.abc import Callable, Collection
from enum import StrEnum
from typing import Any

from packhorse.formats.schema import json_schema
from packhorse.formats.schema.shapes import Scalar
from packhorse.model import quantities
from packhorse.model.names import NameRule, did_you_mean

MAX_TEXT_BYTES = 65_536
UNLIMITED = "unlimited"

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("this holds a NUL character, which no process can be given; remove it")
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"this is longer than the limit of {MAX_TEXT_BYTES:,} bytes")
    return text


def _word(text: str) -> str:
    if not text.strip() or len(text) > 253 or not text.isprintable():
        raise ValueError("write 1 to 253 printable characters")
    return text.strip()


def _number(milli: int) -> float:
    return milli / 1000 if milli % 1000 else milli // 1000


def _truth(text: str) -> bool:
    if text.strip().lower() not in _TRUTHS:
        raise ValueError(f"expected true or false, but found {text[:40]!r}")
    return _TRUTHS[text.strip().lower()]


def _factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,6})?", text.strip()):
        raise ValueError(f"expected a number such as 1 or 1.25, but found {text[:40]!r}")
    return float(text)


FACTOR = Scalar(_factor, float, "a number such as 1.25", json_schema.NUMBER)
TEXT = Scalar(_text, str, 'text ("" for none)', json_schema.TEXT)
WORD = Scalar(_word, str, "a name", json_schema.TEXT)
BOOLEAN = Scalar(
    _truth, bool, "true or false", {"type": ["boolean", "string"], "pattern": json_schema.any_spelling(_TRUTHS)}
)
CPU = Scalar(quantities.parse_cpu, _number, "cores, such as 0.5 or 500m", json_schema.CPU)
GPU = Scalar(quantities.parse_gpu, _number, "devices, such as 0.5 or 2", json_schema.GPU)
SIZE = Scalar(quantities.parse_size, quantities.format_size, "a size such as 256Mi", json_schema.SIZE)
BANDWIDTH = Scalar(
    quantities.parse_bandwidth, quantities.format_bandwidth, "a rate such as 100Mbit", json_schema.BANDWIDTH
)
PERCENT = Scalar(quantities.parse_percent, quantities.format_percent, "a percentage such as 15%", json_schema.PERCENT)
DURATION = Scalar(quantities.parse_duration, quantities.format_duration, "a duration such as 30s", json_schema.DURATION)


def whole_number(least: int, most: int) -> Scalar:
    def parse(text: str) -> int:
        match = re.fullmatch(r"([+-]?[0-9]{1,20})(\.0{0,2})?", text.strip().replace("_", ""))
        if not match or not least <= int(match[1]) <= most:
            raise ValueError(f"expected a whole number from {least:,} to {most:,}, but found {text[:40]}")
        return int(match[1])

    return Scalar(parse, int, "a whole number", json_schema.whole_number(least, most))


def one_of(choices: Collection[str], build: Callable[[str], Any] = str) -> Scalar:
    """Return the shape of a word from `choices`, which may be slow to list and is consulted only when parsing."""

    def parse(text: str) -> Any:
        for spelling in (text.strip(), text.strip().lower()):
            if spelling in choices:
                return build(spelling)
        raise ValueError(
            f"{text[:40]!r} is not one of {', '.join(choices)}; {did_you_mean(text, choices)}".rstrip("; ")
        )

    return Scalar(parse, str, "a word", {"type": "string"})


def choice(kind: type[StrEnum]) -> Scalar:
    """Return the shape of an enum's value, in which `-` and `_` are interchangeable."""
    words = one_of([each.value for each in kind], kind)
    joint = "-" if any("-" in each for each in kind) else "_"
    return Scalar(lambda text: words.parse(re.sub("[-_]", joint, text)), str, "a word", json_schema.words(kind))


def name(rule: NameRule) -> Scalar:
    return Scalar(
        lambda text: rule.check(text.strip()),
        str,
        "a name",
        {"type": ["string", "number"], "pattern": f"^{rule.pattern}$"},
    )


def at_least(shape: Scalar, least: float) -> Scalar:
    def parse(text: str) -> Any:
        if (value := shape.parse(text)) < least:
            raise ValueError(f"{text} is too little; the least is {shape.spell(least)}")
        return value

    return Scalar(parse, shape.spell, shape.example, shape.json_schema)


def at_most(shape: Scalar, most: float) -> Scalar:
    def parse(text: str) -> Any:
        if (value := shape.parse(text)) > most:
            raise ValueError(f"{text} is too much; the most is {shape.spell(most)}")
        return value

    return Scalar(parse, shape.spell, shape.example, shape.json_schema)


def or_word(shape: Scalar, word: str, meaning: object, also: tuple[str, ...] = ()) -> Scalar:
    """Extend `shape` so that `word`, or any word in `also`, is read as the value `meaning`."""
    return Scalar(
        lambda text: meaning if text.strip().lower() in (word, *also) else shape.parse(text),
        lambda value: word if value == meaning else shape.spell(value),
        f"{shape.example}, or {word}",
        json_schema.either(shape.schema(), json_schema.words([word], also)),
    )


def or_unlimited(shape: Scalar) -> Scalar:
    return or_word(shape, UNLIMITED, None, also=("none",))
