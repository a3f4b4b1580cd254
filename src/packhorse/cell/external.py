"""Tracks the schedulers that run outside the master."""

from packhorse.model.job import BUILT_IN_SCHEDULER, JobSpec
from packhorse.model.offer import Offer

ABSENT_AFTER_S = 5.0  # a replica that has not called for this long counts as gone


class ExternalSchedulers:
    """Which outside schedulers are present, what their jobs hold, and which offers are open."""

    def __init__(self) -> None:
        self.heard: dict[str, dict[str, float]] = {}  # when each last called, by scheduler and replica; not replicated
        self.held: dict[str, list[int]] = {}  # by scheduler, with the same amounts as `Tenant.held`
        self.offers: dict[str, Offer] = {}  # by id
        self.stood_in_for = False  # set in a what-if, where the built-in scheduler places their jobs too

    def place(self, spec: JobSpec) -> bool:
        """Whether an outside scheduler places this job."""
        return spec.scheduler != BUILT_IN_SCHEDULER and not self.stood_in_for

    def replicas(self, scheduler: str, now_s: float) -> list[str]:
        """Return the names of the scheduler's replicas that are present."""
        return sorted(name for name, at_s in self.heard.get(scheduler, {}).items() if now_s - at_s < ABSENT_AFTER_S)

    def has_a_scheduler(self, spec: JobSpec, now_s: float) -> bool:
        """Whether the scheduler that places this job is present. The built-in one always is."""
        return not self.place(spec) or bool(self.replicas(spec.scheduler, now_s))
