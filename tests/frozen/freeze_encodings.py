"""Pins the tags, field names and enum values of everything that is stored or sent.

Run `python -m tests.frozen.freeze_encodings` before a release, to pin new names. It never removes a line.
"""

from pathlib import Path
from typing import get_args

from msgspec import inspect

from packhorse.agent.state import Identity, Setup
from packhorse.drivers.process.keeper_link import RunRecord, RunRequest
from packhorse.model.capture import Capture
from packhorse.model.change import KINDS, Checkpoint
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.retention import AssetEntry
from packhorse.wire import link

PINNED = Path(__file__).with_name("encodings.txt")


def encodings():
    roots = {f"change:{kind.tag}": kind.type for kind in KINDS.values()}
    roots |= {f"link:{kind.__struct_config__.tag}": kind for kind in get_args(link.FromAgent | link.FromMaster)}
    roots |= {"checkpoint": Checkpoint, "snapshot": Capture, "keeper:request": RunRequest, "keeper:record": RunRecord}
    roots |= {
        "agent:identity": Identity,
        "agent:setup": Setup,
        "agent:assignment": LocalAssignment,
        "agent:asset": AssetEntry,
    }
    numbers = {f"recording:{kind.number} {kind.tag}" for kind in KINDS.values() if kind.number is not None}
    return numbers | {line for name, kind in roots.items() for line in _lines(name, inspect.type_info(kind))}


def _lines(path, info):
    """Yields "PATH NAME" for each name that the encoding holds. A field of an array is named by its position."""
    if isinstance(info, inspect.EnumType):
        yield from (f"{path} ={member.value}" for member in info.cls)
    by_position = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
    for position, field in enumerate(getattr(info, "fields", ())):
        name = position if by_position else field.encode_name
        yield f"{path} {name}"
        yield from _lines(f"{path}.{name}", field.type)
    inner = [getattr(info, name, None) for name in ("type", "item_type", "key_type", "value_type")]
    for each in (*filter(None, inner), *getattr(info, "types", ()), *getattr(info, "item_types", ())):
        if getattr(each, "cls", None) not in KINDS:  # A change is described only once, under its tag.
            yield from _lines(path, each)


def pinned():
    rows = map(str.split, PINNED.read_text().splitlines())
    return {f"{path} {name}" for path, *names in rows for name in names}


if __name__ == "__main__":
    by_path = {}
    for path, name in sorted(map(str.split, pinned() | encodings())):
        by_path.setdefault(path, []).append(name)
    PINNED.write_text("".join(f"{path} {' '.join(names)}\n" for path, names in by_path.items()))
