"""What outside schedulers and frameworks send, and what they are told."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from packhorse.model.decision import Funnel
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.names import JOB_NAME, MACHINE_NAME
from packhorse.model.plan import MOST_PLACEMENTS
from packhorse.wire.api.jobs import JobDocument
from packhorse.wire.api.rebalance import JobName

LONGEST_POLL_S = 2.0  # well within the time after which a silent scheduler counts as absent

_Number = Annotated[int, Meta(ge=0, le=2**62)]
_Count = Annotated[int, Meta(ge=0, le=10 * MAX_REPLICAS)]
_Name = Annotated[str, Meta(pattern=f"^{JOB_NAME.pattern}$")]
_Machine = Annotated[str, Meta(pattern=f"^{MACHINE_NAME.pattern}$")]
_Label = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=100)]
_Cost = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Labels = Annotated[list[_Label], Meta(max_length=16)]
_Assignments = Annotated[list[_Number], Meta(max_length=MOST_PLACEMENTS)]


class SyncRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    replica: _Label
    epoch: _Number = 0  # these two are from the last reply; without them, the reply is a snapshot
    revision: _Number = 0
    wait_s: Annotated[float, Meta(ge=0, le=LONGEST_POLL_S)] = 0  # for a job to place


class CellRecord(Struct, frozen=True, gc=False):
    kind: str
    record: Any


class WaitingJob(Struct, frozen=True, kw_only=True):
    namespace: str
    name: str
    version: int
    tasks: list[int]  # those that may be placed now, or the first of them
    waiting: int


class CellUpdate(Struct, frozen=True, kw_only=True):
    epoch: int
    revision: int
    counters: Any
    settings: Any = None  # only a snapshot has them; its records take the place of all earlier ones
    records: list[CellRecord]
    behind: bool = False  # there are more records, so ask again before planning
    waiting: list[WaitingJob]  # for this replica to place, the most urgent first


class MachineScore(Struct, frozen=True, forbid_unknown_fields=True):
    machine: _Machine
    parts: Annotated[list[_Cost], Meta(max_length=16)]  # one for each of the plan's `part_names`; lower is better


class TaskPlacement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    task: _Count
    machine: _Machine
    gpus: Annotated[list[_Count], Meta(max_length=64)] = []  # without them, the master chooses
    victims: _Assignments = []  # to preempt
    awaits: _Assignments = []  # already leaving, and their room is counted on
    # The rest is only for the record.
    feasible_count: _Count = 0
    ranking: Annotated[list[MachineScore], Meta(max_length=4)] = []  # the winner, then the runners-up
    narrowed_to: Annotated[list[_Count], Meta(max_length=16)] = []  # one for each of the plan's `ranked_by`


class PlanRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Without placements it says that there is no room, or else why the job is `declined`."""

    namespace: _Name
    job: _Name
    version: _Number
    placements: Annotated[list[TaskPlacement], Meta(max_length=MOST_PLACEMENTS)] = []
    all_or_nothing: bool = False
    declined: Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]*$", max_length=300)] = ""
    revision: _Number | None = None  # of the copy that it was made from
    # The rest is only for the record.
    policy: _Label = "custom"
    part_names: _Labels = []
    ranked_by: _Labels = []
    funnel: Funnel | None = None


class TaskOnMachine(Struct, frozen=True):
    task: int
    machine: str


class PlanConflict(Struct, frozen=True):
    task: int
    machine: str
    reason: str


class PlanResult(Struct, frozen=True, kw_only=True):
    namespace: str
    job: str
    accepted: list[TaskOnMachine]
    conflicts: list[PlanConflict]


class SchedulerStatus(Struct, frozen=True, kw_only=True):
    name: str
    replicas: int  # that are present
    waiting_tasks: int
    open_offers: int
    dominant_share: float


class FrameworkRequest(Struct, frozen=True, forbid_unknown_fields=True):
    task: JobDocument  # only room that would hold one of its tasks is offered


class Quantities(Struct, frozen=True, forbid_unknown_fields=True):
    cpu_milli: _Number = 0
    memory_bytes: _Number = 0
    disk_bytes: _Number = 0
    gpu_milli: _Number = 0


class ResourceOffer(Struct, frozen=True, kw_only=True):
    id: str
    machine: str
    attributes: dict[str, str]  # as constraints see them
    free: Quantities
    expires_in_s: float


class OpenOffers(Struct, frozen=True, kw_only=True):
    offers: list[ResourceOffer]
    waiting: list[WaitingJob]  # the framework's jobs that need an offer: those that were preempted, say


class AcceptRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The tasks take the offer's room in this order, as far as it goes. The rest wait for another offer."""

    waiting: Annotated[list[JobName], Meta(max_length=100)] = []
    jobs: Annotated[list[JobDocument], Meta(max_length=100)] = []  # to submit, or to update


class DeclineRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    for_s: Annotated[float, Meta(ge=0, le=86_400)] = 5.0
    everywhere: bool = False  # not just this machine
    unless: Quantities | None = None  # this much is free
