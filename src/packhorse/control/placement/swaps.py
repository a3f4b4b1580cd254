"""Updates a task in the very room that it holds, when grown charges or lent room leave no other way.

The new version takes over what the old one held, so the machine is no worse off. Without this rule, the update that
would cure an overfull machine could never start.
"""

from packhorse.cell.job_state import JobState
from packhorse.control.placement.verify import verify
from packhorse.control.transaction.context import RuleContext
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.job import BUILT_IN_SCHEDULER
from packhorse.model.plan import Placement, Plan
from packhorse.model.recording import CallPurpose

POLICY = "in-place@1"


def swap(ctx: RuleContext, job: JobState, old: Assignment) -> bool:
    """Replace the outdated assignment in place if the verifier accepts that, and return whether it did."""
    if accepted := verify(ctx.cell, plan := plan_for(job, old)).accepted:
        with ctx.decisions.scheduler_call(CallPurpose.SWAP, job, [old.task], old.id):
            ctx.assignments.stop(old, StopCause.UPDATED)
            ctx.assignments.place(job, plan, accepted, None)
    return bool(accepted)


def plan_for(job: JobState, old: Assignment) -> Plan:
    placement = Placement(old.task, old.machine, old.gpus, old.ports, feasible_count=1, awaits=(old.id,))
    return Plan(
        job=job.key,
        version=job.job.version,
        scheduler=BUILT_IN_SCHEDULER,
        policy=POLICY,
        placements=[placement],
        replaces=old.id,
    )
