"""Turns NumPy's values into Python's own wherever data leaves the master.

An element of a NumPy array behaves like a number for the type checker and for arithmetic, so it can spread unnoticed.
msgspec refuses to encode it.
"""

import msgspec
import numpy as np


def to_builtin(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"cannot encode a {type(value).__name__}")


REPLY_ENCODERS = dict.fromkeys((np.generic, np.ndarray), to_builtin)
to_json = msgspec.json.Encoder(enc_hook=to_builtin).encode
to_msgpack = msgspec.msgpack.Encoder(enc_hook=to_builtin).encode
