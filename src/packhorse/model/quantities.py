"""Parses and formats amounts such as `500m`, `2Gi` and `1h30m`. Everything else counts in plain numbers."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
WHOLE_GPU_MILLI = 1000
LONGEST_DURATION_S = 3650 * 86_400  # the longest that a user may give

_AMOUNT = re.compile(r"\+?((?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:[eE][+-]?[0-9]{1,2})?)\s*([A-Za-z/]*)")
_DECIMAL = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {"ki": KIB, "mi": MIB, "gi": GIB, "ti": TIB, "pi": 2**50}
_BYTES = {"b": 1} | {prefix + b: size for prefix, size in (_DECIMAL | _BINARY).items() for b in ("", "b")}
_BITS = {prefix + unit: size for prefix, size in _DECIMAL.items() for unit in ("bit", "bit/s", "bps")}
_CORES = {"": 1000, "m": 1} | dict.fromkeys(("core", "cores", "cpu", "cpus", "vcpu", "vcpus"), 1000)
_MILLISECONDS = {
    **dict.fromkeys(("ms",), 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1000),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000),
}
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*([a-z]+)\s*")


class QuantityError(ValueError):
    """The text is not a valid amount. The message offers a fix."""


def _split(text: str, example: str) -> tuple[Decimal, str]:
    text = text.strip()
    if match := _AMOUNT.fullmatch(text):
        return Decimal(match[1]), match[2]
    if _AMOUNT.fullmatch(text.removeprefix("-")):
        raise QuantityError(f"{text} is negative; write an amount such as {example}")
    if _AMOUNT.fullmatch(text.replace(",", ".")):
        raise QuantityError(f"{text} has a comma; write decimals with a point and no thousands separator")
    raise QuantityError(f"{text[:40]!r} is not an amount; write one such as {example}")


def _thousandths(text: str, amount: Decimal, what: str) -> int:
    if amount != int(amount):
        raise QuantityError(f"{text} is finer than a thousandth of a {what}; round it")
    if amount > 10**9:
        raise QuantityError(f"{text} is more than a million {what}s")
    return int(amount)


def parse_cpu(text: str) -> int:
    """Parse `0.5` or `500m` into thousandths of a core."""
    number, unit = _split(text, "0.5 or 500m")
    if unit.lower() not in _CORES:
        raise QuantityError(f"{unit!r} is not a unit of CPU; write cores, such as 0.5 or 500m")
    return _thousandths(text, number * _CORES[unit.lower()], "core")


def parse_gpu(text: str) -> int:
    """Parse one task's request, such as `0.5` or `2`, into thousandths of a device."""
    number, unit = _split(text, "0.5 or 2")
    if unit not in ("", "m"):
        raise QuantityError(f"{text} is not a number of devices; for device memory, use gpu_memory")
    milli = _thousandths(text, number * _CORES[unit], "device")
    if milli > WHOLE_GPU_MILLI and milli % WHOLE_GPU_MILLI:
        whole = milli // WHOLE_GPU_MILLI
        raise QuantityError(f"a task takes part of one device or whole devices; write {whole} or {whole + 1}")
    return milli


def parse_gpu_total(text: str) -> int:
    """Parse a total over many tasks into thousandths of a device. Unlike a request, it may be `2.5`."""
    number, unit = _split(text, "8 or 2.5")
    if unit:
        raise QuantityError(f"{text[:40]!r} is not a number of devices; write one such as 8 or 2.5")
    return _thousandths(text, number * WHOLE_GPU_MILLI, "device")


def parse_size(text: str) -> int:
    """Parse `256Mi` or `1.5 GB` into bytes. A unit is required, since no guess is safe."""
    number, unit = _split(text, "256Mi or 2Gi")
    if number == 0:
        return 0
    if not unit:
        likely = f"{number:f}Gi" if number <= 32 else f"{number:f}Mi" if number < MIB else format_size(int(number))
        raise QuantityError(f"{number:f} needs a unit; did you mean {likely}?")
    if unit == "m":
        raise QuantityError(f"m means thousandths, not megabytes; did you mean {number:f}Mi?")
    if unit.lower() not in _BYTES:
        raise QuantityError(f"{unit!r} is not a unit of size; use Ki, Mi, Gi, Ti, or K, M, G, T")
    size = math.ceil(number * _BYTES[unit.lower()])
    if size > 2**56:
        raise QuantityError(f"{text} is more than the largest size, 64Pi")
    return size


def parse_bandwidth(text: str) -> int:
    """Parse `100Mbit`, `1Gbps` or `12MB/s` into bits a second."""
    number, unit = _split(text, "100Mbit")
    if number == 0:
        return 0
    if unit.endswith(("B/s", "Bps")) and unit[:-2].lower() in _BYTES:
        scale = 8 * _BYTES[unit[:-2].lower()]
    elif (bits := unit.lower().replace("b/s", "bps")) in _BITS:
        scale = _BITS[bits]
    elif unit in ("K", "M", "G", "T"):
        scale = _DECIMAL[unit.lower()]
    else:
        raise QuantityError(f"bandwidth needs a rate; write {number:f}Mbit, or {number:f}MB/s for bytes")
    if number * scale > 10**16:
        raise QuantityError(f"{text} is more than the largest bandwidth, 10Pbit")
    return math.ceil(number * scale)


def parse_duration(text: str) -> float:
    """Parse `30s` or `1h30m` into seconds."""
    text = text.strip().lower()
    if text == "0":
        return 0.0
    if re.fullmatch(r"[0-9.]{1,20}", text):
        raise QuantityError(f"{text} needs a unit; did you mean {text}s?")
    parts = _DURATION_PART.findall(text[:100])
    if not parts or _DURATION_PART.sub("", text[:101]) or any(unit not in _MILLISECONDS for _, unit in parts):
        raise QuantityError(f"{text[:40]!r} is not a duration; write one such as 30s, 10m or 1h30m")
    seconds = round(sum(Decimal(number) * _MILLISECONDS[unit] for number, unit in parts)) / 1000
    if seconds > LONGEST_DURATION_S:
        longest = format_duration(LONGEST_DURATION_S)
        raise QuantityError(f"{text[:40]} is more than the longest duration, {longest} (ten years)")
    return seconds


def _exact(amount: int, units: Mapping[str, int]) -> str:
    """Return the shortest spelling that parses back to exactly `amount`, with two decimals at most if possible."""
    spellings = [
        f"{Decimal(amount) / size:f}{unit}"
        for unit, size in units.items()
        if amount * 100 % size == 0 and (amount >= size or size == min(units.values()))
    ]
    return min(
        spellings,
        key=len,
        default=f"{Decimal(amount) / min(units.values()):f}{min(units, key=units.__getitem__)}",
    )


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 task` or `1,200 tasks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_thousandths(milli: int) -> str:
    return f"{Decimal(milli) / 1000:f}"


def format_size(size: int) -> str:
    units = {
        "Ti": TIB,
        "Gi": GIB,
        "Mi": MIB,
        "Ki": KIB,
        "T": 10**12,
        "G": 10**9,
        "M": 10**6,
        "K": 10**3,
        "B": 1,
    }
    return _exact(size, units) if size else "0"


def format_bandwidth(bits: int) -> str:
    return _exact(bits, {"Gbit": 10**9, "Mbit": 10**6, "Kbit": 10**3}) if bits else "0"


def format_duration(seconds: float) -> str:
    left, parts = round(seconds * 1000), []
    for unit in ("d", "h", "m", "s", "ms"):
        count, left = divmod(left, _MILLISECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def parse_percent(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,6})?) ?(%?)", text.strip())
    if not match or float(match[1]) > 100:
        raise QuantityError(f"{text[:40]!r} is not a percentage; write one from 0% to 100%")
    if not match[2] and (number := float(match[1])):
        raise QuantityError(
            f"{match[1]} needs a % sign; did you mean {format_percent(number * 100 if number < 1 else number)}?"
        )
    return float(match[1])


def format_percent(percent: float) -> str:
    return f"{percent:.6f}".rstrip("0").rstrip(".") + "%"


def round_size_down(size: int) -> int:
    """Round a size down to one that is short to write."""
    step = GIB if size >= 100 * GIB else GIB // 4 if size >= 4 * GIB else MIB if size >= MIB else 1
    return size - size % step
