"""What a cell knows of the schedulers that run outside its master."""

from packhorse.model.job import BUILT_IN_SCHEDULER, JobSpec
from packhorse.model.offer import Offer

ABSENT_AFTER_S = 5.0


class ExternalSchedulers:
    def __init__(self) -> None:
        self.heard: dict[str, dict[str, float]] = {}  # by scheduler and replica; each master hears for itself
        self.held: dict[str, list[int]] = {}  # by scheduler, as `Tenant.held`
        self.offers: dict[str, Offer] = {}
        self.stood_in_for = False  # in a fork, where the built-in engine does their work

    def place(self, spec: JobSpec) -> bool:
        return spec.scheduler != BUILT_IN_SCHEDULER and not self.stood_in_for

    def replicas(self, scheduler: str, now_s: float) -> list[str]:
        """Those that are present."""
        return sorted(name for name, at_s in self.heard.get(scheduler, {}).items() if now_s - at_s < ABSENT_AFTER_S)

    def has_a_scheduler(self, spec: JobSpec, now_s: float) -> bool:
        return not self.place(spec) or bool(self.replicas(spec.scheduler, now_s))
