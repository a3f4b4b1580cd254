"""Pins each image tag to one digest for a job's version.

The master never talks to a registry. Each machine resolves the tag with its own engine and reports the digest. The
first report wins, and no machine starts the task until it is told which digest that was.
"""

from collections.abc import Mapping

from msgspec import structs

from packhorse.cell.job_state import JobState
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment
from packhorse.model.change import Pinned
from packhorse.model.image import is_pin
from packhorse.model.job import JobSpec


def take_pins(ctx: RuleContext, assignment: Assignment, offered: Mapping[str, str]) -> None:
    """Pin the tags that are still unpinned to the digests that a machine offers, and send the job's orders again."""
    job = ctx.cell.jobs[assignment.job]
    spec = job.specs[assignment.version]
    if pins := {image: offered[image] for image in spec.assets.unpinned if is_pin(offered.get(image, ""), image)}:
        alike = {version: each for version, each in job.specs.items() if each.runs_like(spec)}
        ctx.log.record(Pinned(job.key, {v: structs.replace(each, pins=each.pins | pins) for v, each in alike.items()}))
        ctx.log.record(job.job)
        for sibling in job.live():
            if sibling.version in alike and sibling.active:
                ctx.dispatch.run(sibling)


def with_pins_in_use(known: JobState, spec: JobSpec) -> JobSpec:
    """Return the spec with the pins of an earlier version that runs like it, so that it restarts no task."""
    for version, earlier in sorted(known.specs.items(), reverse=True):
        if version >= known.job.run_since and earlier.runs_like(pinned := structs.replace(spec, pins=earlier.pins)):
            return pinned
    return spec
