"""Restricts a system job to the nodes that its pods are meant for.

A DaemonSet's pods do not show its node affinity, and static pods have no rules at all. If the remaining rules would
admit other machines too, the machines get a label that separates those with such a pod from those without.
"""

from collections import defaultdict
from collections.abc import Collection

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.formats.foreign.kubernetes.cluster.notes import Notes
from packhorse.model.constraint import Constraint, Test
from packhorse.model.job import JobSpec
from packhorse.model.machine import Machine
from packhorse.scheduler.static_filters import admitted


class DaemonConstraints:
    """Adds such a constraint to each system job that needs one, and the matching labels to the machines."""

    def __init__(self, empty: Cell, notes: Notes) -> None:
        self._cell, self._notes = empty, notes
        self._labels: defaultdict[int, dict[str, str]] = defaultdict(dict)  # by row

    def constrained(self, spec: JobSpec, nodes: Collection[str]) -> JobSpec:
        rows = {self._cell.machines[name].number for name in nodes}
        if not (others := set(admitted(self._cell, spec).nonzero()[0].tolist()) - rows):
            return spec
        # Only the smaller group is labelled, so a machine that is added later is treated like the majority.
        word, labelled_rows, op = (
            ("without", others, "not exists") if len(others) < len(rows) else ("with", rows, "exists")
        )
        label = f"{word}/{spec.namespace}/{spec.name}"
        for row in labelled_rows:
            self._labels[row][label] = "true"
        self._notes.assumed("job", "DaemonSet or static pods, not wanted on the nodes that lack them", str(spec.key))
        return structs.replace(spec, constraints=(*spec.constraints, Constraint((Test(label, op),))))

    def labelled(self, machine: Machine) -> Machine:
        labels = machine.spec.labels | self._labels[machine.number]
        return structs.replace(machine, spec=structs.replace(machine.spec, labels=labels))
