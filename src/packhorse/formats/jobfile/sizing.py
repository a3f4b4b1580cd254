"""Defines the job fields that say what tasks are charged, and whether they may be moved."""

import re
from typing import Any

from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import BOOLEAN, DURATION, PERCENT, at_least, at_most
from packhorse.formats.schema.shapes import Field, Findings, Record, Scalar
from packhorse.model.job import Kind, Purchase
from packhorse.model.settings import AS_NEEDED
from packhorse.model.sizing import DAY_S, HISTORY_DAYS, Observe, Sizing


def _percentile(text: str) -> float:
    match = re.fullmatch(r"[pP]?([0-9]{1,3}(?:\.[0-9]{1,4})?) ?%?", text.strip())
    if not match or not 50 <= float(match[1]) <= 100:
        raise ValueError("write a percentile from 50 to 100, such as 95 or 99.5")
    return float(match[1])


def _goal(text: str) -> float:
    if not 50 <= (percent := float(PERCENT.parse(text))) < 100:
        raise ValueError("a compliance goal is at least 50% and under 100%, such as 99.9%")
    return percent


GOAL = Scalar(_goal, PERCENT.spell, "a percentage such as 99.9%", PERCENT.json_schema)
LEND_AFTER = scalars.or_word(at_least(DURATION, 1), "never", None, also=("off", "false"))
REBALANCE_EVERY = scalars.or_word(
    scalars.or_word(at_least(DURATION, 5), "auto", AS_NEEDED), "never", None, also=("off", "false")
)
SLOT_LIFE = at_least(DURATION, 1)
USAGE_EVERY = at_most(at_least(DURATION, 1), 300)
_SPAN = at_most(at_least(DURATION, 1), HISTORY_DAYS * DAY_S)
_OBSERVE = Record(
    Observe,
    {
        "percentile": Field(
            Scalar(_percentile, lambda each: each if each % 1 else int(each), "a number such as 95"),
            "The CPU charge is this percentile of the measured use, from 50 to 100.",
        ),
        "window": Field(
            at_least(_SPAN, DAY_S),
            "How much history the charge is computed from, rounded up to whole days.",
            "window_s",
        ),
        "margin": Field(PERCENT, "The memory charge is the peak use plus this margin.", "margin_percent"),
        "history": Field(
            _SPAN, "The job is charged its request until it has been measured for this long.", "history_s"
        ),
    },
)
SIZING_FIELDS = {
    "sizing": Field(
        scalars.choice(Sizing), "`observed` charges a task its measured use. `declared` always charges its request."
    ),
    "observe": Field(_OBSERVE, "The settings of observed sizing."),
    "movable": Field(
        BOOLEAN,
        "Whether rebalancing may restart a task on another machine. Set it for batch work only if the work can resume.",
        default="`true` for a service, otherwise `false`",
    ),
}


def fill_sizing(values: dict[str, Any]) -> None:
    if values.get("purchase") is Purchase.RESERVED:
        values["sizing"] = Sizing.DECLARED


def review_sizing(values: dict[str, Any], kind: Kind | None) -> Findings:
    if values.get("purchase") is Purchase.RESERVED and values.get("sizing") is Sizing.OBSERVED:
        yield "sizing", "reserved work is always declared; remove this, or change purchase"
    ties = {"a system job": kind is Kind.SYSTEM, "a stateful job": values.get("stateful"), "a gang": values.get("gang")}
    ties |= {"a job with volumes": values.get("volumes"), "an at_most_once job": values.get("at_most_once")}
    if values.get("movable") and (tie := next((what for what, holds in ties.items() if holds), None)):
        yield "movable", f"{tie} is never moved; remove this"
