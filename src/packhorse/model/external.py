"""What outside schedulers, frameworks, holders of slots and managers of VMs ask of a cell."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import MachineSpec
from packhorse.model.offer import OfferedRoom
from packhorse.model.plan import Plan


class Attend(Struct, frozen=True):
    """A replica is there, and asks for its share of the waiting work."""

    scheduler: str
    replica: str


class Wanted(NamedTuple):
    job: JobKey
    version: int
    tasks: list[int]  # those that may be placed now, or the first of them
    waiting: int


class Propose(Struct, frozen=True):
    """A plan without placements says that there is no room, or else why the job is `declined`."""

    plan: Plan
    all_or_nothing: bool = False
    declined: str = ""
    revision: int | None = None  # of the copy that it was made from


class Register(Struct, frozen=True):
    """A framework wants offers of room in which such a task would fit."""

    scheduler: str
    task: JobSpec


class Deregister(Struct, frozen=True):
    scheduler: str


class AskForOffers(Struct, frozen=True):
    scheduler: str


class Accept(Struct, frozen=True):
    """The jobs' waiting tasks take the offer's room, in this order, as far as it goes."""

    scheduler: str
    offer: str
    jobs: list[JobSpec | JobKey]  # a spec is submitted first


class Decline(Struct, frozen=True):
    scheduler: str
    offer: str
    for_s: float
    everywhere: bool = False  # not just its machine
    unless: OfferedRoom | None = None  # this much is free


class TakeLease(Struct, frozen=True):
    function: JobSpec
    term_s: float
    idle: bool = False


class RenewLease(Struct, frozen=True):
    function: JobKey
    id: int
    idle: bool | None = None  # None leaves it as it is


class ReleaseLease(Struct, frozen=True):
    function: JobKey
    id: int


class RegisterHosts(Struct, frozen=True):
    hosts: list[MachineSpec]


class VmNews(StrEnum):
    STARTED = "started"
    MIGRATED = "migrated"  # it has started here, and left wherever else it was
    VACATED = "vacated"  # it is gone from here, and is to be placed again


class ReportVm(Struct, frozen=True):
    job: JobKey
    task: int
    news: VmNews
    host: str


class MigrateVm(Struct, frozen=True):
    job: JobKey
    task: int
    to: str | None = None  # None is the best host


class ReleaseVm(Struct, frozen=True):
    job: JobKey
    task: int


_Scheduling = Attend | Propose | Register | Deregister | AskForOffers | Accept | Decline
OutsideEvent = _Scheduling | TakeLease | RenewLease | ReleaseLease | RegisterHosts | ReportVm | MigrateVm | ReleaseVm
