"""Finds jobs and their tasks by label, so that an affinity rule costs the same however many jobs it selects."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from packhorse.cell.columns import Rows
from packhorse.cell.job_state import JobState
from packhorse.cell.occupants import Occupants
from packhorse.cell.task_rows import TaskRows
from packhorse.model.attempt import Assignment
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.rules import Affinity

_Label = tuple[str, str, str]  # the namespace, the key and the value
_Selector = tuple[tuple[str, str], ...]
_Key = TypeVar("_Key")
_MOST_SELECTIONS = 1024


class Neighbours:
    """The live assignments that one rule concerns."""

    def __init__(self, rule: Affinity) -> None:
        self.rule = rule
        self.jobs = Counter[JobKey]()
        self._places = TaskRows({})

    def places_apart_from(self, job: JobState) -> Rows:
        """Return the places among the occupants of those that belong to other jobs."""
        return self._places.as_array(job.assignments.keys() if job.key in self.jobs else set())

    def add(self, assignment: Assignment, place: int) -> None:
        self._places.extend([assignment.id], [place])
        self.jobs[assignment.job] += 1

    def remove(self, assignment: Assignment) -> None:
        self._places.discard(assignment.id)
        self.jobs[assignment.job] -= 1
        if not self.jobs[assignment.job]:
            del self.jobs[assignment.job]


class LabelIndex:
    """An index of jobs by their labels, and of live assignments by the rules that concern them.

    A rule is filed under the first of its labels, since it can select only jobs that have that one.
    """

    def __init__(self, occupants: Occupants) -> None:
        self._occupants = occupants
        self._jobs: dict[_Label, dict[JobKey, JobState]] = {}
        self._labels: dict[JobKey, list[_Label]] = {}  # of each job that has a label or a hard anti-affinity
        # The tasks that have some labels, for the selectors that have been asked for lately, the oldest first.
        self._selected: dict[_Label, dict[_Selector, Neighbours]] = {}
        self._selections: dict[tuple[_Label, _Selector], None] = {}
        # The tasks that have a hard anti-affinity, by its selector and its domain.
        self._repelling: dict[_Label, dict[tuple[_Selector, str], Neighbours]] = {}

    def __contains__(self, key: JobKey) -> bool:
        return key in self._labels

    def put(self, job: JobState) -> None:
        """Index every version of a job that may still have tasks."""
        self.remove(job.key)
        if specs := [spec for spec in job.specs.values() if spec.labels or spec.anti_affinity]:
            self._labels[job.key] = list(dict.fromkeys(label for spec in specs for label in _labels_of(spec)))
            for label in self._labels[job.key]:
                self._jobs.setdefault(label, {})[job.key] = job

    def remove(self, key: JobKey) -> None:
        for label in self._labels.pop(key, ()):
            del self._jobs[label][key]
            if not self._jobs[label]:
                del self._jobs[label]

    def add_task(self, spec: JobSpec, assignment: Assignment) -> None:
        """Note an assignment that has become an occupant. `spec` is of its version."""
        for label, key, rule in _repulsions(spec):
            self._repelling.setdefault(label, {}).setdefault(key, Neighbours(rule))
        for group in self._groups_of(spec):
            group.add(assignment, self._occupants.place_of[assignment.id])

    def remove_task(self, spec: JobSpec, assignment: Assignment) -> None:
        for group in self._groups_of(spec):
            group.remove(assignment)
        for label, key, _ in _repulsions(spec):
            if not self._repelling[label][key].jobs:
                _discard(self._repelling, label, key)

    def may_match(self, namespace: str, labels: dict[str, str]) -> Iterator[JobState]:
        """Return the jobs that may have all of these labels in some version. The caller must check."""
        return iter(min((self._jobs.get((namespace, *label), {}) for label in labels.items()), key=len).values())

    def selected_by(self, namespace: str, rule: Affinity) -> Neighbours:
        """Return the tasks that have the rule's labels."""
        label, selector = _filing(namespace, rule)
        self._selections[label, selector] = self._selections.pop((label, selector), None)
        if (group := self._selected.get(label, {}).get(selector)) is None:
            group = self._selected.setdefault(label, {})[selector] = Neighbours(rule)
            for job in self.may_match(namespace, rule.labels):
                for each in (each for each in job.live() if rule.selects(job.specs[each.version].labels)):
                    group.add(each, self._occupants.place_of[each.id])
            if len(self._selections) > _MOST_SELECTIONS:
                del self._selections[oldest := next(iter(self._selections))]
                _discard(self._selected, *oldest)
        return group

    def repelling(self, spec: JobSpec) -> list[Neighbours]:
        """Return, for each hard anti-affinity to a job with this spec's labels, the tasks that have that rule."""
        found = (each for label in _labels_of(spec) for each in self._repelling.get(label, {}).items())
        # They are sorted, so that reasons do not depend on the order of loading.
        return [group for _, group in sorted(each for each in found if each[1].rule.selects(spec.labels))]

    def _groups_of(self, spec: JobSpec) -> list[Neighbours]:
        candidates = (group for label in _labels_of(spec) for group in self._selected.get(label, {}).values())
        selecting = [group for group in candidates if group.rule.selects(spec.labels)]
        return selecting + [self._repelling[label][key] for label, key, _ in _repulsions(spec)]


def _labels_of(spec: JobSpec) -> Iterator[_Label]:
    return ((spec.namespace, *label) for label in spec.labels.items())


def _filing(namespace: str, rule: Affinity) -> tuple[_Label, _Selector]:
    selector = tuple(sorted(rule.labels.items()))
    return (namespace, *selector[0]), selector


def _repulsions(spec: JobSpec) -> list[tuple[_Label, tuple[_Selector, str], Affinity]]:
    """Return the spec's distinct hard anti-affinities, each with where it is filed."""
    hard = {(_filing(spec.namespace, rule), rule.within): rule for rule in spec.anti_affinity if rule.weight is None}
    return [(label, (selector, within), rule) for ((label, selector), within), rule in hard.items()]


def _discard(groups: dict[_Label, dict[_Key, Neighbours]], label: _Label, key: _Key) -> None:
    del groups[label][key]
    if not groups[label]:
        del groups[label]
