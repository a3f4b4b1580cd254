"""Defines the requests of outside schedulers and frameworks, and the replies to them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from packhorse.model.decision import Funnel
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.names import JOB_NAME, MACHINE_NAME
from packhorse.model.plan import MOST_PLACEMENTS
from packhorse.wire.api.jobs import JobDocument
from packhorse.wire.api.rebalance import JobName

LONGEST_POLL_S = 2.0  # This is well within the time after which a silent scheduler counts as absent.

_Number = Annotated[int, Meta(ge=0, le=2**62)]
_Count = Annotated[int, Meta(ge=0, le=10 * MAX_REPLICAS)]
_Name = Annotated[str, Meta(pattern=f"^{JOB_NAME.pattern}$")]
_Machine = Annotated[str, Meta(pattern=f"^{MACHINE_NAME.pattern}$")]
_Label = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=100)]
_Cost = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Labels = Annotated[list[_Label], Meta(max_length=16)]
_Assignments = Annotated[list[_Number], Meta(max_length=MOST_PLACEMENTS)]


class SyncRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A scheduler replica's request for the cell's changes and for jobs to place."""

    replica: _Label
    epoch: _Number = 0  # Send the last reply's epoch and revision. Without them, the reply is a snapshot.
    revision: _Number = 0
    wait_s: Annotated[float, Meta(ge=0, le=LONGEST_POLL_S)] = 0  # how long to wait for a job to place


class CellRecord(Struct, frozen=True, gc=False):
    """One record of the cell's state, with the tag of its kind."""

    kind: str
    record: Any


class WaitingJob(Struct, frozen=True, kw_only=True):
    """A job that has tasks for an outside scheduler or a framework to place."""

    namespace: str
    name: str
    version: int
    tasks: list[int]  # the tasks that may be placed now, or the first of them
    waiting: int


class CellUpdate(Struct, frozen=True, kw_only=True):
    """A snapshot of the cell, or its changes since the scheduler's last sync."""

    epoch: int
    revision: int
    counters: Any
    settings: Any = None  # Only a snapshot has settings. A snapshot's records replace all earlier records.
    records: list[CellRecord]
    behind: bool = False  # If this is true, more records follow, so sync again before planning.
    waiting: list[WaitingJob]  # the jobs for this replica to place, most urgent first


class MachineScore(Struct, frozen=True, forbid_unknown_fields=True):
    """A machine's score, split into its parts."""

    machine: _Machine
    parts: Annotated[list[_Cost], Meta(max_length=16)]  # one for each of the plan's `part_names`; lower is better


class TaskPlacement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The proposed placement of one task."""

    task: _Count
    machine: _Machine
    gpus: Annotated[list[_Count], Meta(max_length=64)] = []  # If this is empty, the master chooses the devices.
    victims: _Assignments = []  # assignments to preempt
    awaits: _Assignments = []  # assignments that are already leaving, and whose room this placement needs
    # The remaining fields only explain the decision in the history.
    feasible_count: _Count = 0
    ranking: Annotated[list[MachineScore], Meta(max_length=4)] = []  # the winner, then the runners-up
    narrowed_to: Annotated[list[_Count], Meta(max_length=16)] = []  # one for each of the plan's `ranked_by`


class PlanRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A scheduler's plan for one job.

    A plan without placements says that there is no room, or else why the job is `declined`.
    """

    namespace: _Name
    job: _Name
    version: _Number
    placements: Annotated[list[TaskPlacement], Meta(max_length=MOST_PLACEMENTS)] = []
    all_or_nothing: bool = False
    declined: Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]*$", max_length=300)] = ""
    revision: _Number | None = None  # the revision of the scheduler's copy of the cell
    # The remaining fields only explain the decision in the history.
    policy: _Label = "custom"
    part_names: _Labels = []
    ranked_by: _Labels = []
    funnel: Funnel | None = None


class TaskOnMachine(Struct, frozen=True):
    task: int
    machine: str


class PlanConflict(Struct, frozen=True):
    """A proposed placement that the master rejected, and the reason."""

    task: int
    machine: str
    reason: str


class PlanResult(Struct, frozen=True, kw_only=True):
    """The placements of a plan that the master accepted, and those that it rejected."""

    namespace: str
    job: str
    accepted: list[TaskOnMachine]
    conflicts: list[PlanConflict]


class SchedulerStatus(Struct, frozen=True, kw_only=True):
    """The state of one outside scheduler or framework."""

    name: str
    replicas: int  # replicas that are present
    waiting_tasks: int
    open_offers: int
    dominant_share: float


class FrameworkRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A framework's registration."""

    task: JobDocument  # a sample job; the framework is offered only room that would hold one of its tasks


class Quantities(Struct, frozen=True, forbid_unknown_fields=True):
    """Amounts of the resources that offers cover."""

    cpu_milli: _Number = 0
    memory_bytes: _Number = 0
    disk_bytes: _Number = 0
    gpu_milli: _Number = 0


class ResourceOffer(Struct, frozen=True, kw_only=True):
    """Free room on one machine that is offered to a framework."""

    id: str
    machine: str
    attributes: dict[str, str]  # the machine's attributes, as constraints see them
    free: Quantities
    expires_in_s: float


class OpenOffers(Struct, frozen=True, kw_only=True):
    """A framework's open offers."""

    offers: list[ResourceOffer]
    waiting: list[WaitingJob]  # the framework's jobs that need an offer, for example after a preemption


class AcceptRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The jobs to place in an offer. Their tasks take its room in this order, and the rest wait for another offer."""

    waiting: Annotated[list[JobName], Meta(max_length=100)] = []
    jobs: Annotated[list[JobDocument], Meta(max_length=100)] = []  # jobs to submit or update


class DeclineRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How long, and on which machines, a framework wants no offer like the one that it declines."""

    for_s: Annotated[float, Meta(ge=0, le=86_400)] = 5.0
    everywhere: bool = False  # whether this applies to every machine, and not only the offer's
    unless: Quantities | None = None  # Make an offer anyway if this much is free.
