"""Keeps a system job to the nodes that its pods are for.

A DaemonSet's pods do not show its node affinity, and static pods have no rules at all. So where the rules that are
left would admit more machines, the machines get a label that tells the two sorts apart.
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


class Confinement:
    def __init__(self, empty: Cell, notes: Notes) -> None:
        self._cell, self._notes = empty, notes
        self._labels: defaultdict[int, dict[str, str]] = defaultdict(dict)  # by row

    def confined(self, spec: JobSpec, nodes: Collection[str]) -> JobSpec:
        rows = {self._cell.machines[name].number for name in nodes}
        if not (others := set(admitted(self._cell, spec).nonzero()[0].tolist()) - rows):
            return spec
        # The exceptions are marked, so a machine that is added later is treated as most are.
        word, marked, op = ("without", others, "not exists") if len(others) < len(rows) else ("with", rows, "exists")
        label = f"{word}/{spec.namespace}/{spec.name}"
        for row in marked:
            self._labels[row][label] = "true"
        self._notes.assumed("job", "DaemonSet or static pods, not wanted on the nodes that lack them", str(spec.key))
        return structs.replace(spec, constraints=(*spec.constraints, Constraint((Test(label, op),))))

    def labelled(self, machine: Machine) -> Machine:
        labels = machine.spec.labels | self._labels[machine.number]
        return structs.replace(machine, spec=structs.replace(machine.spec, labels=labels))
