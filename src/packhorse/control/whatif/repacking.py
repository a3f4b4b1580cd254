"""A change of policy moves no task, so its effect is shown by placing all of the cell's work afresh."""

from msgspec import structs

from packhorse.control.whatif.fork import Fork, ForkContext
from packhorse.model.capture import Capture
from packhorse.model.move import Round
from packhorse.model.settings import Settings


def repacked(capture: Capture, settings: Settings, context: ForkContext) -> Fork:
    """Tasks that have finished stay so, and those with a volume stay with it. No room is lent yet."""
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
