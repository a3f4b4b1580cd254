"""Attaches an event key and structured fields to a log record."""

import logging

from packhorse.model.job import JobKey

OTHER = "other"  # the key of a line that has none, such as a library's


def event(key: str, /, **fields: object) -> dict[str, object]:
    """Return the `extra` argument for a logging call. Keys are public, and docs/reference/metrics.md lists them."""
    if isinstance(job := fields.get("job"), JobKey):
        fields = {"namespace": job.namespace} | fields | {"job": job.name}
    return {"event": key, "fields": fields}


def key_and_fields(record: logging.LogRecord) -> tuple[str, dict[str, object]]:
    return getattr(record, "event", OTHER), getattr(record, "fields", {})
