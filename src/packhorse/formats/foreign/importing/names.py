"""Turns other systems' names into the closest names that Packhorse allows."""

import hashlib
import re

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.model.names import JOB_NAME

_LONGEST = 63


def plain_name(text: str) -> str:
    """Return a valid name for a job, a part, a volume or a secret.

    A name that has to be cut gets a hash, so that two long names stay distinct.
    """
    name = re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-_")
    return name if JOB_NAME.allows(name) else with_hash(name, text)


def with_hash(name: str, original: str) -> str:
    """Return `name` with a short hash of `original` at its end."""
    mark = hashlib.sha256(original.encode(errors="replace")).hexdigest()[:6]
    return f"{name[: _LONGEST - len(mark) - 1]}-{mark}".lstrip("-")


def job_name(text: str, source: Entry) -> str:
    if (name := plain_name(text)) != text:
        source.assume(f"the name {name}, since {text[:70]!r} is not one that Packhorse allows")
    return name
