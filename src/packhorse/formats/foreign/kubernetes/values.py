"""Reads the keys and values of ConfigMaps and Secrets."""

import base64
import binascii

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.kubernetes.objects import Object

_PLAIN = {"ConfigMap": "data", "Secret": "stringData"}
_ENCODED = {"ConfigMap": "binaryData", "Secret": "data"}


def keys_of(holder: Object) -> list[str]:
    sections = (holder.entry[names[holder.kind]] for names in (_ENCODED, _PLAIN))
    return list(dict.fromkeys(each.key for section in sections for each in section.fields()))


def value_of(holder: Object, key: str) -> bytes | None:
    holder.entry.skip("type", "immutable")
    plain, encoded = (holder.entry[names[holder.kind]] for names in (_PLAIN, _ENCODED))
    if not (plain.has(key) or encoded.has(key)):
        return None
    if plain[key].is_given or not encoded[key].is_given:
        encoded[key].skip()
        return plain[key].text().encode()
    return _decoded(encoded[key])


def _decoded(source: Entry) -> bytes:
    try:
        return base64.b64decode("".join(source.text().split()), validate=True)
    except (binascii.Error, ValueError):
        source.give_up("this is not base64; encode it, or move it to a field that takes plain text")
