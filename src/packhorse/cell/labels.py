"""Finds jobs by label, so that affinity rules cost nothing for the jobs that they do not concern."""

from collections.abc import Iterator

from packhorse.cell.job_state import JobState
from packhorse.model.job import JobKey

# Whether the job has a hard anti-affinity to the label instead of having it, then the namespace, the key and the value.
_Label = tuple[bool, str, str, str]


class LabelIndex:
    """An index of jobs by their labels, and by the labels that their hard anti-affinity rules select.

    A lookup returns candidates, which may not match. The index covers every version of a job that may still have tasks,
    so callers must check each version themselves.
    """

    def __init__(self) -> None:
        self._jobs: dict[_Label, dict[JobKey, JobState]] = {}
        self._entries: dict[JobKey, list[_Label]] = {}

    def __contains__(self, key: JobKey) -> bool:
        return key in self._entries

    def put(self, job: JobState) -> None:
        self.remove(job.key)
        entries: dict[_Label, None] = {}
        for spec in job.specs.values():
            repelled = [next(iter(rule.labels.items())) for rule in spec.anti_affinity if rule.weight is None]
            entries |= {(False, spec.namespace, *label): None for label in spec.labels.items()}
            entries |= {(True, spec.namespace, *label): None for label in repelled}
        for entry in entries:
            self._jobs.setdefault(entry, {})[job.key] = job
            self._entries.setdefault(job.key, []).append(entry)

    def remove(self, key: JobKey) -> None:
        for entry in self._entries.pop(key, ()):
            del self._jobs[entry][key]
            if not self._jobs[entry]:
                del self._jobs[entry]

    def may_match(self, namespace: str, labels: dict[str, str]) -> Iterator[JobState]:
        """Return the jobs that may have all of these labels."""
        return iter(min((self._jobs.get((False, namespace, *label), {}) for label in labels.items()), key=len).values())

    def may_repel(self, namespace: str, labels: dict[str, str]) -> Iterator[JobState]:
        """Return the jobs that may have a hard anti-affinity to a job with these labels."""
        found: dict[JobKey, JobState] = {}
        for label in labels.items():
            found |= self._jobs.get((True, namespace, *label), {})
        return (found[key] for key in sorted(found))  # sorted, so that reasons do not depend on the order of loading
