"""What outside schedulers, frameworks, holders of slots and managers of VMs ask of a cell."""

from enum import StrEnum
from typing import NamedTuple

from packhorse.model.attempt import Assignment
from packhorse.model.event import Event
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import MachineSpec
from packhorse.model.offer import Offer, OfferedRoom
from packhorse.model.plan import Plan, PlanVerdict


class WaitingTasks(NamedTuple):
    job: JobKey
    version: int
    tasks: list[int]  # those that may be placed now, or the first of them
    waiting: int


class AskForWork(Event[list[WaitingTasks]], frozen=True):
    """A replica is there, and asks for its share of the waiting work."""

    scheduler: str
    replica: str


class Propose(Event[PlanVerdict], frozen=True):
    """A plan without placements says that there is no room, or else why the job is `declined`."""

    plan: Plan
    all_or_nothing: bool = False
    declined: str = ""
    revision: int | None = None  # of the copy that it was made from


class Register(Event[None], frozen=True):
    """A framework wants offers of room in which such a task would fit."""

    scheduler: str
    task: JobSpec


class Deregister(Event[None], frozen=True):
    scheduler: str


class AskForOffers(Event[tuple[list[Offer], list[WaitingTasks]]], frozen=True):
    scheduler: str


class Accept(Event[list[tuple[JobKey, PlanVerdict]]], frozen=True):
    """The jobs' waiting tasks take the offer's room, in this order, as far as it goes."""

    scheduler: str
    offer: str
    jobs: list[JobSpec | JobKey]  # a spec is submitted first


class Decline(Event[None], frozen=True):
    scheduler: str
    offer: str
    for_s: float
    everywhere: bool = False  # not just its machine
    unless: OfferedRoom | None = None  # this much is free


class TakeLease(Event[Assignment], frozen=True):
    function: JobSpec
    term_s: float
    idle: bool = False


class RenewLease(Event[Assignment], frozen=True):
    function: JobKey
    id: int
    idle: bool | None = None  # None leaves it as it is


class ReleaseLease(Event[None], frozen=True):
    function: JobKey
    id: int


class RegisterHosts(Event[None], frozen=True):
    hosts: list[MachineSpec]


class VmNews(StrEnum):
    STARTED = "started"
    MIGRATED = "migrated"  # it has started here, and left wherever else it was
    VACATED = "vacated"  # it is gone from here, and is to be placed again


class ReportVm(Event[None], frozen=True):
    job: JobKey
    task: int
    news: VmNews
    host: str


class MigrateVm(Event[None], frozen=True):
    job: JobKey
    task: int
    to: str | None = None  # None is the best host


class ReleaseVm(Event[None], frozen=True):
    job: JobKey
    task: int
