"""Finds jobs by label, so that affinity costs nothing for the jobs that it does not concern."""

from collections.abc import Iterator

from packhorse.cell.job_state import JobState
from packhorse.model.job import JobKey

_Label = tuple[bool, str, str, str]  # whether it is repelled rather than borne; the namespace, key and value


class LabelIndex:
    """It covers every version of a job that may still have tasks, so callers check each version themselves."""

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
        return iter(min((self._jobs.get((False, namespace, *label), {}) for label in labels.items()), key=len).values())

    def may_repel(self, namespace: str, labels: dict[str, str]) -> Iterator[JobState]:
        found: dict[JobKey, JobState] = {}
        for label in labels.items():
            found |= self._jobs.get((True, namespace, *label), {})
        return (found[key] for key in sorted(found))  # the order in which they were loaded must not show in reasons
