"""Changes: the only way the cell's state moves. The store writes the same values that the cell applies."""

from msgspec import Struct

from packhorse.model.attempt import Assignment
from packhorse.model.decision import Decision
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix


class Counters(Struct, kw_only=True):
    """Where the cell's sequences stand. Saved with every commit."""

    salt: int  # random, chosen once, so that cells differ in their ids and ports
    epoch: int = 0  # rises each time a master takes the cell
    revision: int = 0  # rises with each commit
    arrival: int = 0
    assignment: int = 0
    decision: int = 0


class Credential(Struct, frozen=True, kw_only=True):
    """The hash of a token, and what it is good for."""

    subject: str  # "admin", "join" or "machine:NAME"; each has one token at a time
    digest: str


class JobRemoved(Struct, frozen=True):
    job: JobKey


class AssignmentDropped(Struct, frozen=True, gc=False):
    """An ended assignment that a later one has made irrelevant. Its decisions remain."""

    job: JobKey
    id: int


# A record stands for its own creation or replacement.
Change = Job | JobRemoved | Machine | Assignment | AssignmentDropped | Decision | Credential | Mix


class Batch(Struct, frozen=True):
    """What one transaction commits."""

    counters: Counters
    changes: list[Change]


class Snapshot(Struct, kw_only=True):
    """All that a master needs to take over a cell."""

    counters: Counters
    mix: Mix = Mix()
    credentials: list[Credential] = []
    machines: list[Machine] = []
    jobs: list[Job] = []
    earlier_specs: dict[JobKey, dict[int, JobSpec]] = {}  # versions that assignments still refer to
    assignments: list[Assignment] = []
    pending_causes: dict[JobKey, dict[int, str]] = {}  # of tasks whose last decision is PENDING
