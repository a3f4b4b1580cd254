"""Parses Kubernetes quantities, in which a bare number is cores or bytes, and `m` is always a thousandth."""

import math
import re
from fractions import Fraction

from packhorse.model.quantities import MIB

_SCALES = {"n": Fraction(1, 10**9), "u": Fraction(1, 10**6), "m": Fraction(1, 1000), "": Fraction(1)}
_SCALES |= {unit: Fraction(1000**power) for power, unit in enumerate("kMGTPE", 1)}
_SCALES |= {f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE]([+-]?[0-9]{1,2})|([a-zA-Z]{0,2}))")
_MOST = 2**56


def quantity(text: str) -> Fraction:
    found = _QUANTITY.fullmatch(text.strip())
    if found is None or (found[3] or "") not in _SCALES:
        raise ValueError(f"{text[:40]!r} is not a quantity; write one such as 2, 500m, 100M or 1.5Gi")
    if (amount := Fraction(found[1]) * Fraction(10) ** int(found[2] or 0) * _SCALES[found[3] or ""]) > _MOST:
        raise ValueError(f"{text[:40]} is more than any machine has")
    return amount


def thousandths(text: str) -> int:
    return math.ceil(quantity(text) * 1000)


def whole(text: str) -> int:
    return math.ceil(quantity(text))


def memory(text: str) -> int:
    """Parse memory into bytes. Kubernetes prints 1.2Gi as `1288490188800m`, but `100m` is refused as a mistake."""
    if 0 < (size := whole(text)) < MIB:
        likely = re.sub(r"[a-zA-Z]*$", "Mi", text.strip(), count=1)
        raise ValueError(f"{text} is {float(quantity(text)):g} bytes, too little to run in; did you mean {likely}?")
    return size
