"""Writes YAML as a person would, with short collections on one line and multi-line text as a block."""

import re
from collections.abc import Iterable
from typing import Any, TextIO

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_SHORT = 90
# These need quotes: text that YAML 1.1 reads as a number or a boolean, and text that the library would write without
# quotes and then misread.
_NEEDS_QUOTES = re.compile(r"(?i)y|n|yes|no|on|off|=|[0-9][0-9_:.]*|[:?<].*|-")


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent(self, data: Any) -> None:
        """Write the top level of a document in block style, however short it is."""
        node = self.represent_data(data)
        node.flow_style = False
        self.serializer.serialize(node)

    def text(self, text: str) -> Any:
        if text.isprintable():
            style = "'" if _NEEDS_QUOTES.fullmatch(text) else None
        else:
            style = "|" if text.replace("\n", "").isprintable() and text[0] not in " \n" else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def mapping(self, fields: dict[str, Any]) -> Any:
        return self.represent_mapping("tag:yaml.org,2002:map", fields, _is_short(fields, fields.values()))

    def sequence(self, items: list[Any]) -> Any:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, _is_short(items, items))


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(dict, _Representer.mapping)
_Representer.add_representer(list, _Representer.sequence)


def _is_short(whole: object, values: Iterable[object]) -> bool:
    is_flat = not any((each and isinstance(each, dict | list)) or "\n" in str(each) for each in values)
    return is_flat and len(repr(whole)) <= _SHORT


def write_yaml(documents: Iterable[object], stream: TextIO) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.width, yaml.default_flow_style = _Representer, 2**20, False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump_all(documents, stream)
