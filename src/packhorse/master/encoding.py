"""Turns NumPy's values into Python's own wherever data leaves the master.

An element of a NumPy array behaves like a number for the type checker and for arithmetic, so it can spread unnoticed.
msgspec refuses to encode it, and SQLite would store it as raw bytes.
"""

from typing import TypeVar

import msgspec
import numpy as np

from packhorse.model.change import Batch

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def to_builtin(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"cannot encode a {type(value).__name__}")


REPLY_ENCODERS = dict.fromkeys((np.generic, np.ndarray), to_builtin)
to_json = msgspec.json.Encoder(enc_hook=to_builtin).encode
to_msgpack = msgspec.msgpack.Encoder(enc_hook=to_builtin).encode


def without_numpy(record: _Struct) -> _Struct:
    """Return the record itself, or an equal copy with Python values if the record holds a NumPy value anywhere."""
    return msgspec.msgpack.decode(to_msgpack(record), type=type(record)) if _holds_numpy(record) else record


def batch_without_numpy(batch: Batch) -> Batch:
    if not _holds_numpy(batch):
        return batch
    return Batch(without_numpy(batch.counters), [without_numpy(each) for each in batch.changes])


def _holds_numpy(value: object) -> bool:
    try:
        msgspec.msgpack.encode(value)
    except TypeError:
        return True
    return False
