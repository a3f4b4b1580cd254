"""Delays the update of a task that has a volume until its machine has fetched the new version's assets.

Such a task is replaced in place, so the old version serves on in the meantime. It is not enough that the machine has an
image of that name: the tag may have moved or gone, or the login may be wrong. So the machine is sent a prefetch, and it
lists that prefetch's receipt in its inventory once the fetch has succeeded.
"""

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.model.attempt import Assignment
from packhorse.model.order import receipt_for


def awaits_assets(cell: Cell, job: JobState, old: Assignment) -> bool:
    """Return whether the outdated assignment must keep running because its machine has no receipt yet.

    A task waits only during a rollout, whose deadline ends the wait. The revert of a failed rollout does not wait.
    """
    volume = job.volume(old.task)
    if not (job.job.rollout and (job.spec.image or job.spec.artifacts) and volume and volume.made):
        return False
    receipt = receipt_for(job.job)
    return not any(receipt in each.names for each in cell.locality.of(cell.machines[volume.machine].number).cached)


def awaiting_assets(cell: Cell, job: JobState) -> list[Assignment]:
    """Return the job's outdated assignments whose machines have yet to fetch the new version."""
    old = (each for each in job.live() if each.active and each.version not in job.current)
    return [each for each in old if awaits_assets(cell, job, each)] if job.spec.volumes else []


def assets_text(job: JobState) -> str:
    return ", ".join([*job.spec.assets.images, *(f"the artifact {path}" for path in job.spec.artifacts)])
