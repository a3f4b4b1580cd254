"""Draws charts as SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

_LABELS_PX, _BARS_PX, _NOTES_PX, _ROW_PX = 230, 380, 150, 30
_AXIS_PX, _PLOT_WIDTH_PX, _PLOT_HEIGHT_PX, _LEGEND_PX = 70, 560, 300, 190
_COLOURS = "#3b6ea5", "#d9822b", "#3d9970", "#a5527f", "#8a6d3b"


class Bar(NamedTuple):
    """One bar of a chart, with a `label` on its left and a `note` on its right."""

    label: str
    value: float
    note: str


class _Drawing:
    """A white sheet with a title."""

    def __init__(self, title: str, width: int, height: int) -> None:
        frame = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}", "role": "img"}
        self._svg = Element("svg", frame | {"font-family": "sans-serif", "font-size": "14", "fill": "#222"})
        self.add("title", title)
        self.add("rect", width=width, height=height, fill="white")
        self.add("text", title, x=12, y=_ROW_PX - 6, font_weight="bold")

    def add(self, tag: str, text: str | None = None, **attributes: object) -> None:
        spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        SubElement(self._svg, tag, spelled).text = text

    def __bytes__(self) -> bytes:
        svg: bytes = tostring(self._svg, encoding="utf-8", xml_declaration=True)
        return svg


def bar_chart(title: str, bars: Sequence[Bar]) -> bytes:
    chart = _Drawing(title, _LABELS_PX + _BARS_PX + _NOTES_PX, _ROW_PX * (len(bars) + 2))
    for row, bar in enumerate(bars):
        top = _ROW_PX * (row + 1.5)
        length = round(_BARS_PX * bar.value / max(each.value for each in bars))
        chart.add("text", bar.label, x=_LABELS_PX - 10, y=top + 15, text_anchor="end")
        chart.add("rect", x=_LABELS_PX, y=top, width=length, height=20, fill=_COLOURS[0])
        chart.add("text", bar.note, x=_LABELS_PX + length + 8, y=top + 15)
    return bytes(chart)


def line_chart(title: str, hours: float, lines: Mapping[str, Sequence[float]]) -> bytes:
    """Draw named lines whose values are evenly spaced over this many hours. The last is a reference, and is dashed."""
    top, right = 2 * _ROW_PX, _AXIS_PX + _PLOT_WIDTH_PX
    bottom = top + _PLOT_HEIGHT_PX
    chart = _Drawing(title, right + _LEGEND_PX, bottom + 2 * _ROW_PX)
    highest = max(max(map(max, lines.values())), 1)
    step = max(_round_step(highest), 1)
    highest = step * math.ceil(highest / step)
    for mark in range(round(highest / step) + 1):
        y = bottom - _PLOT_HEIGHT_PX * mark * step / highest
        chart.add("line", x1=_AXIS_PX, x2=right, y1=y, y2=y, stroke="#ddd")
        chart.add("text", f"{mark * step:,.0f}", x=_AXIS_PX - 8, y=y + 5, text_anchor="end")
    unit, length = ("days", hours / 24) if hours >= 72 else ("hours", max(hours, 0.01))
    for mark in range(int(length / (step := _round_step(length))) + 1):
        x = _AXIS_PX + _PLOT_WIDTH_PX * mark * step / length
        chart.add("text", f"{mark * step:g}", x=round(x, 1), y=bottom + 20, text_anchor="middle")
    chart.add("text", unit, x=_AXIS_PX + _PLOT_WIDTH_PX / 2, y=bottom + 45, text_anchor="middle")
    for row, ((name, values), colour) in enumerate(zip(lines.items(), cycle(_COLOURS))):
        pen = {"stroke": "#555", "stroke_dasharray": "4 3"} if row == len(lines) - 1 else {"stroke": colour}
        xs = (_AXIS_PX + _PLOT_WIDTH_PX * (at + 0.5) / len(values) for at in range(len(values)))
        points = (f"{x:.1f},{bottom - _PLOT_HEIGHT_PX * y / highest:.1f}" for x, y in zip(xs, values, strict=True))
        chart.add("polyline", None, points=" ".join(points), fill="none", stroke_width=1.5, **pen)
        chart.add("line", None, x1=right + 15, x2=right + 35, y1=(y := top + 22 * row), y2=y, stroke_width=2, **pen)
        chart.add("text", name, x=right + 42, y=y + 5)
    return bytes(chart)


def _round_step(length: float) -> float:
    """Return a round distance between marks that gives an axis of this length at most seven steps."""
    power = 10.0 ** math.floor(math.log10(length / 7))
    return next(each * power for each in (1, 2, 5, 10) if 7 * each * power >= length)
