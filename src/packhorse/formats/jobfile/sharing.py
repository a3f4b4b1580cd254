"""Defines the job fields for sharing a cell: priority, purchase option, preemption and quota."""

from collections.abc import Callable
from typing import Any

from packhorse.formats.schema import json_schema, scalars
from packhorse.formats.schema.scalars import BOOLEAN, DURATION, PERCENT, whole_number
from packhorse.formats.schema.shapes import Field, Findings, Record, Scalar
from packhorse.model.job import Kind, OverQuota, Preemption, Purchase
from packhorse.model.priority import MAX_PRIORITY, NAMESPACES_HIGHEST, PRODUCTION_PRIORITY, Band

_HIGHEST = "highest"


def priority_shape(of_band: Callable[[Band], int]) -> Scalar:
    """Return the shape of a priority. `of_band` gives the number that a band's name stands for."""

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
        "budget": Field(
            PERCENT,
            "The job's tasks are not preempted once this share of the namespace's tasks has been.",
            "budget_percent",
            default="the namespace's setting",
        ),
        "window": Field(
            DURATION,
            "How long the preemption of one of the job's tasks counts against the budget.",
            "window_s",
            default="the namespace's setting",
        ),
        "error_rate_limit": Field(
            ERROR_RATE_LIMIT,
            "The job's tasks are not preempted while the namespace's error rate is above this. `off` disables the "
            "rule.",
            "error_rate_percent",
            default="the namespace's setting",
        ),
        "notice": Field(
            DURATION,
            "The time between SIGTERM and SIGKILL when a task is evicted.",
            "notice_s",
            default="`stop_grace`, and at least the namespace's `spot_notice` for spot work",
        ),
        "evict_others": Field(
            BOOLEAN, "Whether the job preempts tasks of lower priority. Otherwise it waits for free room."
        ),
    },
)
SHARING_FIELDS = {
    "priority": Field(
        _PRIORITY,
        "A number from 0 to 399, `best-effort` (0), `batch` (100), `production` (200), `monitoring` (300), or the "
        "`highest` that the namespace allows. A higher priority goes first.",
        default="`production` for a service, `batch` for batch and spot work, `highest` for a system job",
    ),
    "purchase": Field(scalars.choice(Purchase), "The purchase option: `on_demand`, `spot`, `reserved` or `internal`."),
    "stateful": Field(
        BOOLEAN,
        "Whether the tasks hold state. Rebalancing does not move such tasks, and their preemptions count against "
        "the budget for longer.",
        default="`true` for a job with volumes, otherwise `false`",
    ),
    "preemption": Field(_PREEMPTION, "The job's own terms for preemption, within the namespace's `job_bounds`."),
    "over_quota": Field(
        scalars.choice(OverQuota), "What happens if the job exceeds its quota: `refuse`, or for a batch job, `queue`."
    ),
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
