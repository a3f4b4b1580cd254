"""Defines the events that come from outside schedulers, frameworks, holders of slots and managers of VMs."""

from enum import StrEnum
from typing import NamedTuple

from packhorse.model.attempt import Assignment
from packhorse.model.event import Event
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import MachineSpec
from packhorse.model.offer import Offer, OfferedRoom
from packhorse.model.plan import Plan, PlanVerdict


class WaitingTasks(NamedTuple):
    """The tasks of one job that an outside scheduler is asked to place."""

    job: JobKey
    version: int
    tasks: list[int]  # the tasks that may be placed now, or the first of them if there are many
    waiting: int  # how many of the job's tasks wait in all


class AskForWork(Event[list[WaitingTasks]], frozen=True):
    """A replica of an outside scheduler asks for its share of the waiting jobs. That also shows it to be alive."""

    scheduler: str
    replica: str


class Propose(Event[PlanVerdict], frozen=True):
    """An outside scheduler proposes a plan.

    A plan without placements means that there is no room, unless `declined` gives another reason.
    """

    plan: Plan
    all_or_nothing: bool = False  # one conflict refuses the whole plan
    declined: str = ""
    revision: int | None = None  # the revision of the copy of the cell that the plan was made from


class Register(Event[None], frozen=True):
    """A framework asks to be offered room in which `task` would fit."""

    scheduler: str
    task: JobSpec


class Deregister(Event[None], frozen=True):
    """A framework wants no more offers."""

    scheduler: str


class AskForOffers(Event[tuple[list[Offer], list[WaitingTasks]]], frozen=True):
    """A framework asks for its open offers and its waiting jobs."""

    scheduler: str


class Accept(Event[list[tuple[JobKey, PlanVerdict]]], frozen=True):
    """A framework accepts an offer. The jobs' waiting tasks take its room in this order, until it is used up."""

    scheduler: str
    offer: str
    jobs: list[JobSpec | JobKey]  # a job that is given as a spec is submitted first


class Decline(Event[None], frozen=True):
    """A framework declines an offer, and wants no offer of that machine for `for_s`."""

    scheduler: str
    offer: str
    for_s: float
    everywhere: bool = False  # it wants no offer of any machine
    unless: OfferedRoom | None = None  # it still wants an offer if this much is free


class TakeLease(Event[Assignment], frozen=True):
    """Place one slot of a function, and lease it to the caller for `term_s`."""

    function: JobSpec
    term_s: float
    idle: bool = False


class RenewLease(Event[Assignment], frozen=True):
    """Extend a slot's lease by its term."""

    function: JobKey
    id: int  # the id of the slot's assignment
    idle: bool | None = None  # None leaves it as it is


class ReleaseLease(Event[None], frozen=True):
    """Give a slot back."""

    function: JobKey
    id: int


class RegisterHosts(Event[None], frozen=True):
    """Add or update hosts, which are machines that run VMs and have no agent."""

    hosts: list[MachineSpec]


class VmNews(StrEnum):
    """What a manager of VMs can report about a VM on a host."""

    STARTED = "started"
    MIGRATED = "migrated"  # it has started on this host, and has left its previous one
    VACATED = "vacated"  # it has left this host, and is to be placed again


class ReportVm(Event[None], frozen=True):
    """A manager of VMs reports what has happened to a VM on a host."""

    job: JobKey
    task: int
    news: VmNews
    host: str


class MigrateVm(Event[None], frozen=True):
    """Assign a VM to another host."""

    job: JobKey
    task: int
    to: str | None = None  # None lets the scheduler choose


class ReleaseVm(Event[None], frozen=True):
    """Remove a VM from its group, and free its room."""

    job: JobKey
    task: int
