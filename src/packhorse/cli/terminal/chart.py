"""Draws a horizontal bar chart as SVG."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

_LABELS_PX, _BARS_PX, _NOTES_PX, _ROW_PX = 230, 380, 150, 30


class Bar(NamedTuple):
    """One bar of a chart, with a `label` on its left and a `note` on its right."""

    label: str
    value: float
    note: str


def bar_chart(title: str, bars: Sequence[Bar]) -> bytes:
    width, height = _LABELS_PX + _BARS_PX + _NOTES_PX, _ROW_PX * (len(bars) + 2)
    frame = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}", "role": "img"}
    chart = Element("svg", frame | {"font-family": "sans-serif", "font-size": "14", "fill": "#222"})

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        SubElement(chart, tag, spelled).text = text

    add("title", title)
    add("rect", width=width, height=height, fill="white")
    add("text", title, x=12, y=_ROW_PX - 6, font_weight="bold")
    for row, bar in enumerate(bars):
        top = _ROW_PX * (row + 1.5)
        length = round(_BARS_PX * bar.value / max(each.value for each in bars))
        add("text", bar.label, x=_LABELS_PX - 10, y=top + 15, text_anchor="end")
        add("rect", x=_LABELS_PX, y=top, width=length, height=20, fill="#3b6ea5")
        add("text", bar.note, x=_LABELS_PX + length + 8, y=top + 15)
    svg: bytes = tostring(chart, encoding="utf-8", xml_declaration=True)
    return svg
