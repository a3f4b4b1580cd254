"""Shows the effect of a policy by placing all of the cell's work afresh, since a change of policy moves no task."""

from msgspec import structs

from packhorse.control.whatif.fork import Fork, ForkContext
from packhorse.model.capture import Capture
from packhorse.model.move import Round
from packhorse.model.settings import Settings


def repacked(capture: Capture, settings: Settings, context: ForkContext) -> Fork:
    """Return a fork in which every live task has been placed again under these settings.

    Finished tasks stay finished, and a task that has a volume stays with it. The fork starts with no room lent.
    """
    records = capture.records
    emptied = structs.replace(
        records,
        jobs=[structs.replace(job, booking=None, rollout=None) for job in records.jobs],
        assignments=[each for each in records.assignments if not each.live],
        pending_causes={},
        loans=[],
        round=Round(),
    )
    tasks = len(records.assignments) - len(emptied.assignments)
    context = context._replace(stage=f"placing afresh by {settings.policy_name}", tasks=tasks)
    return Fork(structs.replace(capture, records=emptied, settings=settings), context)
