"""Decodes each distinct set of placement rules among a cluster's pods only once."""

from collections.abc import Iterator
from typing import Any

import msgspec

from packhorse.formats.foreign.kubernetes.cluster.listing import Spec, canonical

_RULE_FIELDS = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")


class PlacementRules:
    """The fields of a pod that say where it may go. Pods with equal rules share one instance."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.label_keys = frozenset(_selected_keys(fields))  # the pod labels that its selectors test


class RuleCache:
    """Returns the same Rules for all pods whose rules are equal."""

    def __init__(self) -> None:
        self._by_text: dict[tuple[bytes, ...], PlacementRules] = {}
        self._by_meaning: dict[bytes, PlacementRules] = {}

    def of(self, spec: Spec, affinity: bytes | None = None) -> PlacementRules:
        raws = spec.node_selector, affinity or spec.affinity, spec.tolerations, spec.topology_spread_constraints
        if (rules := self._by_text.get(texts := tuple(map(bytes, raws)))) is None:
            fields = {name: value for name, text in zip(_RULE_FIELDS, texts, strict=True) if (value := _decode(text))}
            rules = self._by_text[texts] = self._by_meaning.setdefault(canonical(fields), PlacementRules(fields))
        return rules

    def of_daemon(self, spec: Spec) -> tuple[PlacementRules, str]:
        """Return a daemon pod's rules, and the node that it is meant for.

        The DaemonSet controller replaces the template's node affinity with that node's name.
        """
        affinity, node = _decode(bytes(spec.affinity)), ""
        match affinity:
            case {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}:
                match required:
                    case {"nodeSelectorTerms": [{"matchFields": [{"values": [str(node)]}]}, *_]}:
                        del affinity["nodeAffinity"]
        return self.of(spec, canonical(affinity)), node


def _decode(text: bytes) -> Any:
    return msgspec.json.decode(text.decode(errors="replace"))


def _selected_keys(value: Any, *, in_selector: bool = False) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _selected_keys(each, in_selector=in_selector)
    elif isinstance(value, dict):
        for name, each in value.items():
            if in_selector and name == "matchLabels" and isinstance(each, dict):
                yield from each
            elif in_selector and name == "key":
                yield str(each)
            else:
                yield from _selected_keys(each, in_selector=in_selector or name == "labelSelector")
