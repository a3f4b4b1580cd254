"""Pins each tag to one digest for a job's version.

The master never talks to a registry. Machines resolve the tag with their own engines, report what it meant, and
start nothing until they are told which digest won. The first to report wins.
"""

from collections.abc import Mapping

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.transaction.transaction import Transaction
from packhorse.model.attempt import Assignment
from packhorse.model.change import Pinned
from packhorse.model.image import is_pin
from packhorse.model.job import JobSpec


def take_pins(txn: Transaction, assignment: Assignment, offered: Mapping[str, str]) -> None:
    job = txn.cell.jobs[assignment.job]
    spec = job.specs[assignment.version]
    if pins := {image: offered[image] for image in spec.assets.unpinned if is_pin(offered.get(image, ""), image)}:
        alike = {version: each for version, each in job.specs.items() if each.runs_like(spec)}
        txn.log.record(Pinned(job.key, {v: structs.replace(each, pins=each.pins | pins) for v, each in alike.items()}))
        txn.log.record(job.job)
        for each in job.live():
            if each.version in alike and each.active:
                txn.dispatch.run(each)


def with_pins_in_use(known: JobState, spec: JobSpec) -> JobSpec:
    """A version that restarts nothing runs the very images that are running."""
    for version, earlier in sorted(known.specs.items(), reverse=True):
        if version >= known.job.run_since and earlier.runs_like(pinned := structs.replace(spec, pins=earlier.pins)):
            return pinned
    return spec
