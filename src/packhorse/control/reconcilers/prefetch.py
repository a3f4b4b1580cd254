"""A task with a volume is replaced in place, so it serves on until its machine has fetched the new version.

Holding an image of that name would prove nothing: the tag may have moved or gone, or the login be wrong. So the
machine is sent on an errand, and lists the errand's receipt among what it holds once it has succeeded.
"""

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.order import receipt_for


def awaits_assets(cell: Cell, job: JobState, old: Assignment) -> bool:
    """Only in a rollout, whose deadline ends the wait. Going back from one that failed waits for nothing."""
    volume = job.volume(old.task)
    if not (job.job.rollout and (job.spec.image or job.spec.artifacts) and volume and volume.made):
        return False
    receipt = receipt_for(job.job)
    return not any(receipt in each.names for each in cell.locality.of(cell.machines[volume.machine].number).cached)


def awaiting_assets(cell: Cell, job: JobState) -> list[Assignment]:
    """The outdated tasks that wait so."""
    old = (each for each in job.live() if each.active and each.version not in job.current)
    return [each for each in old if awaits_assets(cell, job, each)] if job.spec.volumes else []


def assets_text(job: JobState) -> str:
    return ", ".join([*job.spec.assets.images, *(f"the artifact {path}" for path in job.spec.artifacts)])
