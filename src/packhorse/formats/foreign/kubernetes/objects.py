"""The objects of a set of manifests, by kind and name."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from packhorse.formats.foreign.importing.entry import Entry

_SELECTING = ("Service", "PodDisruptionBudget")
_SHADOWED = ("Service", "Job", "CronJob", "Deployment", "StatefulSet", "DaemonSet", "Secret")
_OWN_GROUPS = ("", "apps", "batch", "extensions", "policy", "autoscaling")


class Object(NamedTuple):
    kind: str
    namespace: str  # empty if it names none
    name: str
    entry: Entry

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def is_beside(self, other: "Object") -> bool:
        """One that names no namespace may be meant for any."""
        return self.namespace == other.namespace or not (self.namespace and other.namespace)


class Objects:
    def __init__(self, documents: Iterable[Entry]) -> None:
        self.all: list[Object] = []
        self._by_kind: dict[str, list[Object]] = {}
        self._by_name: dict[tuple[str, str], list[Object]] = {}
        self._by_label: dict[tuple[str, tuple[str, str] | None], list[int]] = {}  # by one that its selector wants
        for document in documents:
            self._add(document)
        wanted = {at: _wanted_labels(each) for at, each in enumerate(self.all) if each.kind in _SELECTING}
        counts = Counter(label for labels in wanted.values() for label in labels)
        for at, labels in wanted.items():
            rarest = min(labels, key=counts.__getitem__, default=None)
            self._by_label.setdefault((self.all[at].kind, rarest), []).append(at)

    def selecting(self, kind: str, labels: dict[str, str], beside: Object) -> Iterator[Object]:
        """Those whose selector may hold for these labels, in the order of the files."""
        places = (at for label in (None, *labels.items()) for at in self._by_label.get((kind, label), ()))
        return (self.all[at] for at in sorted(places) if self.all[at].is_beside(beside))

    def of_kind(self, kind: str) -> list[Object]:
        return self._by_kind.get(kind, [])

    def find(self, kind: str, name: str, beside: Object | None = None) -> Object | None:
        """Of two alike, the later, as `kubectl apply` would leave it."""
        found = reversed(self._by_name.get((kind, name), ()))
        return next((each for each in found if beside is None or each.is_beside(beside)), None)

    def _add(self, entry: Entry, kind: str = "") -> None:
        items: list[Entry] = []
        with entry.converting():
            kind = entry["kind"].text(kind) or entry["kind"].required()
            if (group := entry["apiVersion"].text().rpartition("/")[0]) not in _OWN_GROUPS and kind in _SHADOWED:
                kind = f"{kind}.{group}"  # such as Knative's Service, or Volcano's Job
            entry.skip("status")
            metadata = entry["metadata"]
            metadata.skip("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink")
            if kind.endswith("List") and entry["items"].is_given:
                items = list(entry["items"])
            else:
                name = metadata["name"].text() or metadata["generateName"].text().rstrip("-.")
                self.all.append(found := Object(kind, metadata["namespace"].text(), name, entry))
                self._by_kind.setdefault(kind, []).append(found)
                self._by_name.setdefault((kind, name), []).append(found)
        for each in items:
            self._add(each, kind.removesuffix("List"))


def _wanted_labels(found: Object) -> list[tuple[str, str]]:
    value = found.entry.peek()
    for step in ("spec", "selector", "matchLabels")[: 2 if found.kind == "Service" else 3]:
        value = value.get(step) if isinstance(value, dict) else None
    return [(key, str(each)) for key, each in value.items()] if isinstance(value, dict) else []


def selects(selector: Entry, labels: dict[str, str]) -> bool:
    """For a selector with `matchLabels` and `matchExpressions`."""

    def holds(expression: Entry) -> bool:
        operator = expression["operator"].choice(("In", "NotIn", "Exists", "DoesNotExist"))
        value, values = labels.get(expression["key"].required()), expression["values"].texts()
        found = value in values if operator.endswith("In") else value is not None
        return found == (operator in ("In", "Exists"))

    results = [holds(each) for each in selector["matchExpressions"]]
    return selector.is_given and selector["matchLabels"].pairs().items() <= labels.items() and all(results)
