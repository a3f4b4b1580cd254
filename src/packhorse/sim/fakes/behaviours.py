"""Tracks how each version of each job behaves on its machines, as the scenario's `behave` fields say."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.formats.scenario.events import Behaviour, ScenarioEvent
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.order import Template


class Behaviours:
    """Maps versions to behaviours. A version without its own behaviour takes that of the latest version before it."""

    def __init__(self) -> None:
        self._versions: dict[JobKey, dict[int, Behaviour]] = {}
        self._specs: dict[JobKey, dict[int, JobSpec]] = {}
        self._next_runs: dict[JobKey, Behaviour] = {}

    def of(self, template: Template) -> Behaviour:
        """Return a task's behaviour. Each run of a scheduled job is a new version that behaves like the last."""
        return self._latest(template.job, template.version) or Behaviour()

    def submitted(self, job: JobState, event: ScenarioEvent) -> None:
        """Note a submission. A version that restarts nothing keeps the old behaviour, unless the event gives one."""
        version, versions = job.job.version, self._versions.setdefault(job.key, {})
        self._specs.setdefault(job.key, {})[version] = job.spec
        if job.job.next_run and event.spec:  # the edit waits, so the current run keeps its behaviour
            self._next_runs[job.key] = structs.replace(Behaviour(), **event.behave)
            return
        inherits = not event.behave and (len(job.current) > 1 or not event.spec)
        earlier = self._latest(job.key, version - 1) if inherits else None
        versions[version] = structs.replace(versions.get(version) or earlier or Behaviour(), **event.behave)

    def recorded(self, job: Job) -> None:
        """Apply the behaviour of an edit that was waiting for a scheduled job's next run, once that run begins."""
        if not job.next_run and (behaviour := self._next_runs.pop(job.key, None)) and job.run_since == job.version:
            self._versions[job.key].setdefault(job.version, behaviour)

    def change(self, key: JobKey, fields: Mapping[str, Any]) -> None:
        versions = self._versions.get(key, {})
        versions |= {version: structs.replace(each, **fields) for version, each in versions.items()}

    def reverted(self, job: Job) -> bool:
        """Give a reverted job the behaviour of the version that it went back to. Return whether the revert is new."""
        versions = self._versions[job.key]
        if is_new := job.version not in versions:
            specs = reversed(self._specs[job.key].items())
            alike = [version for version, spec in specs if spec.runs_like(job.spec)]
            good = next((version for version in alike if version not in job.failed_versions), alike[0])
            versions[job.version] = self._latest(job.key, good) or Behaviour()
        return is_new

    def _latest(self, key: JobKey, version: int) -> Behaviour | None:
        versions = self._versions.get(key, {})
        return next((versions[each] for each in range(version, 0, -1) if each in versions), None)
