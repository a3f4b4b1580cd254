"""Gives a log line its event key and the fields that it is about."""

import logging

from packhorse.model.job import JobKey

OTHER = "other"  # the key of a line that has none, such as a library's


def event(key: str, /, **fields: object) -> dict[str, object]:
    """For a logging call's `extra`. Keys are public, and docs/reference/metrics.md lists them."""
    if isinstance(job := fields.get("job"), JobKey):
        fields = {"namespace": job.namespace} | fields | {"job": job.name}
    return {"event": key, "fields": fields}


def key_and_fields(record: logging.LogRecord) -> tuple[str, dict[str, object]]:
    return getattr(record, "event", OTHER), getattr(record, "fields", {})
