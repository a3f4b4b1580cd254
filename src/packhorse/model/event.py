"""Events: everything that can happen to a cell, and the ways a request can be refused."""

from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from packhorse.model.access import Credential
from packhorse.model.change import Keyring
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.inventory import Inventory
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import AgentVersion, MachineSpec
from packhorse.model.move import Move
from packhorse.model.namespace import NamespaceSpec
from packhorse.model.order import Report
from packhorse.model.secret import Secret
from packhorse.model.taint import Taint
from packhorse.model.usage import Loans, Sample, Use
from packhorse.model.webhook import Webhook

Answer_co = TypeVar("Answer_co", covariant=True)


class Now(NamedTuple):
    """The wall clock labels records, and rules what people set by date. Every timeout runs on the monotonic one."""

    wall_s: float
    monotonic_s: float


class Event(Struct, Generic[Answer_co], frozen=True):
    """Something that happens to a cell, or is asked of it. The type argument is what handling the event returns.

    Each kind of event has one row in `control/handlers.py`.
    """


class Submit(Event[None], frozen=True):
    specs: list[JobSpec]
    again: bool = False  # run them afresh even if nothing changed
    with_canaries: bool = True
    is_rollback: bool = False  # for the record
    secrets: tuple[Secret, ...] = ()  # set if the jobs are admitted; each is named once


class Scale(Event[None], frozen=True):
    job: JobKey
    replicas: int


class Stop(Event[None], frozen=True):
    job: JobKey


class Restart(Event[None], frozen=True):
    job: JobKey


class Promote(Event[None], frozen=True):
    job: JobKey


class Remove(Event[None], frozen=True):
    job: JobKey


class ReleaseVolumes(Event[None], frozen=True):
    job: JobKey
    task: int | None  # None is every task


class AttachVolume(Event[None], frozen=True):
    """Give a volume that is only being kept to a task, which releases any that it has."""

    id: int
    job: JobKey
    task: int


class DeleteVolume(Event[None], frozen=True):
    """Of one that is only being kept."""

    id: int
    namespace: str


class IssueToken(Event[None], frozen=True):
    credential: Credential


class RotateKeyring(Event[None], frozen=True):
    """New tokens of the masters' own, with the keyring that holds them."""

    keyring: Keyring
    credentials: list[Credential]


class RequestCompleted(Event[None], frozen=True):
    """A request that may be sent again has been carried out."""

    record: IdempotencyRecord


class RevokeToken(Event[None], frozen=True):
    subject: str
    namespaces: tuple[str, ...] | None = None  # the token's, for the record


class PutNamespace(Event[None], frozen=True):
    spec: NamespaceSpec
    summary: str = ""  # of what it changes, for the record


class RemoveNamespace(Event[None], frozen=True):
    name: str


class PutSecret(Event[None], frozen=True):
    secret: Secret


class RemoveSecret(Event[None], frozen=True):
    namespace: str
    name: str


class PushErrorRate(Event[None], frozen=True):
    """What outside monitoring says of a namespace's services."""

    namespace: str
    percent: float


class PutWebhook(Event[None], frozen=True):
    webhook: Webhook
    after: int | None = None  # the `seq` to go on from


class RemoveWebhook(Event[None], frozen=True):
    name: str


class WebhookDelivered(Event[None], frozen=True):
    webhook: Webhook
    seq: int


class TookOver(Event[None], frozen=True):
    """The first that a new leader hears."""

    release: str
    policies: dict[str, int]  # their versions


class Enrol(Event[None], frozen=True):
    """An agent that holds the join token asks for its credential to be accepted."""

    machine: str
    digest: str


class Connected(Event[None], frozen=True):
    spec: MachineSpec
    reports: list[Report] = []
    agent: AgentVersion = AgentVersion()


class StatusReported(Event[None], frozen=True):
    """Any word from a machine, with or without news."""

    machine: str
    reports: list[Report] = []


class InventoryReported(Event[None], frozen=True):
    """What a machine holds has changed."""

    inventory: Inventory


class UsageReported(Event[None], frozen=True):
    """What a machine's attempts use, and what they keep."""

    machine: str
    uses: list[Use] = []
    loans: Loans | None = None


class Seed(Event[None], frozen=True):
    """History from elsewhere. Intervals that have been measured already are left as they are."""

    job: JobKey
    samples: list[Sample]


class Rebalance(Event[None], frozen=True):
    """These moves replace any that have yet to begin."""

    moves: list[Move]


class Disconnected(Event[None], frozen=True):
    machine: str


class Drain(Event[None], frozen=True):
    machines: list[str]
    draining: bool = True
    deadline_s: float | None = None


class Cordon(Event[None], frozen=True):
    machines: list[str]
    cordoned: bool = True


class Abandon(Event[None], frozen=True):
    machines: list[str]


class RemoveMachine(Event[None], frozen=True):
    machine: str


class Retaint(Event[None], frozen=True):
    """A taint replaces any of the operator's that has the same key."""

    machine: str
    add: list[Taint] = []
    remove_keys: list[str] = []


class Tick(Event[None], frozen=True):
    """Time has passed. Expected about once a second."""

    crowded: bool = False  # more agents are calling than the master can let in


class RefusedError(Exception):
    """A request that was not carried out, not even in part. The message says what to do."""


class NotFoundError(RefusedError):
    pass


class BusyError(RefusedError):
    """A bound was met. The same request may succeed later."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
