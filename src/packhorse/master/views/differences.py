"""Lists how two documents differ, such as two versions of a job file."""

from collections.abc import Iterator
from typing import Any

from packhorse.wire import api


def differences(old: Any, new: Any, path: str = "") -> Iterator[api.FieldChange]:
    if isinstance(old or {}, dict) and isinstance(new or {}, dict) and dict in (type(old), type(new)):
        for key in (new or {}) | (old or {}):
            yield from differences((old or {}).get(key), (new or {}).get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield api.FieldChange(field=path, old=old, new=new)
