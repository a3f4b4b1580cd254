"""The fields of a job file that say on what terms it shares the cell."""

from collections.abc import Callable
from typing import Any

from packhorse.formats.schema import json_schema, scalars
from packhorse.formats.schema.scalars import BOOLEAN, DURATION, PERCENT, whole_number
from packhorse.formats.schema.shapes import Field, Findings, Record, Scalar
from packhorse.model.job import Kind, OverQuota, Preemption, Purchase
from packhorse.model.priority import MAX_PRIORITY, NAMESPACES_HIGHEST, PRODUCTION_PRIORITY, Band

_HIGHEST = "highest"


def priority_shape(of_band: Callable[[Band], int]) -> Scalar:
    def parse(text: str) -> int:
        if (word := text.strip().lower().replace("_", "-")) in list(Band):
            return of_band(Band(word))
        try:
            return int(whole_number(0, MAX_PRIORITY).parse(text))
        except ValueError:
            raise ValueError(f"write a number from 0 to {MAX_PRIORITY}, or one of {', '.join(Band)}") from None

    schema = json_schema.either(json_schema.whole_number(0, MAX_PRIORITY), json_schema.words(Band))
    return Scalar(parse, int, "a band or a number", schema)


_PRIORITY = scalars.or_word(priority_shape(lambda band: band.lowest), _HIGHEST, NAMESPACES_HIGHEST)
ERROR_RATE_LIMIT = scalars.or_word(PERCENT, "off", 100.0, also=("false",))
_PREEMPTION = Record(
    Preemption,
    {
        "budget": Field(PERCENT, "Its tasks are spared once this much of its namespace has gone.", "budget_percent"),
        "window": Field(DURATION, "How long a preemption of its tasks counts against the budget.", "window_s"),
        "error_rate_limit": Field(ERROR_RATE_LIMIT, "Above this, its tasks are spared.", "error_rate_percent"),
        "notice": Field(DURATION, "The time between SIGTERM and SIGKILL when it is evicted.", "notice_s"),
        "evict_others": Field(BOOLEAN, "false: it waits for free room."),
    },
)
SHARING_FIELDS = {
    "priority": Field(_PRIORITY, "Higher goes first. A band's name, 0-399, or the namespace's `highest`."),
    "purchase": Field(scalars.choice(Purchase), "on_demand, spot, reserved or internal."),
    "stateful": Field(BOOLEAN, "Its preemptions count against the budget for longer."),
    "preemption": Field(_PREEMPTION, "Its own terms, within the namespace's bounds."),
    "over_quota": Field(scalars.choice(OverQuota), "For a batch job: refuse, or queue."),
}


def fill_sharing(values: dict[str, Any]) -> None:
    kind = values.get("kind", Kind.SERVICE)
    values.setdefault("stateful", bool(values.get("volumes")))
    if kind is Kind.BATCH or values.get("purchase") is Purchase.SPOT:
        values.setdefault("priority", Band.BATCH.lowest)
    values.setdefault("priority", NAMESPACES_HIGHEST if kind is Kind.SYSTEM else PRODUCTION_PRIORITY)


def review_sharing(values: dict[str, Any], kind: Kind | None) -> Findings:
    purchase, priority = values.get("purchase"), values.get("priority", 0)
    if purchase is Purchase.SPOT and not 0 <= priority < PRODUCTION_PRIORITY:
        yield "priority", f"spot work runs below production; write a priority under {PRODUCTION_PRIORITY}, or none"
    if purchase is Purchase.RESERVED and kind is Kind.SYSTEM:
        yield "purchase", "a system job runs on every machine, so it cannot keep to reserved room"
    if values.get("over_quota") is OverQuota.QUEUE and kind not in (None, Kind.BATCH):
        yield "over_quota", "only a batch job can queue for quota; remove this, or add kind: batch"
