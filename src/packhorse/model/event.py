"""Defines events, which are all that can happen to a cell, and the errors with which a request can be refused."""

from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from packhorse.model.access import Credential
from packhorse.model.audit import Action
from packhorse.model.change import Keyring
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.inventory import Inventory
from packhorse.model.job import JobKey, JobSpec
from packhorse.model.machine import AgentVersion, MachineSpec
from packhorse.model.move import Move
from packhorse.model.namespace import NamespaceSpec
from packhorse.model.network import MachineListeners
from packhorse.model.order import Report
from packhorse.model.secret import Secret
from packhorse.model.sign_in import SignInSettings
from packhorse.model.taint import Taint
from packhorse.model.usage import Loans, Sample, Use
from packhorse.model.viewer import SEES_NOTHING, Viewer, Wording
from packhorse.model.webhook import Webhook

Answer_co = TypeVar("Answer_co", covariant=True)


class Now(NamedTuple):
    """One reading of both clocks.

    The wall clock dates records, and drives what people set by date. Every timeout runs on the monotonic clock.
    """

    wall_s: float
    monotonic_s: float


class Event(Struct, Generic[Answer_co], frozen=True):
    """Something that happens to a cell, or is asked of it. The type argument is what handling the event returns.

    Each kind of event has one row in `control/handlers.py`.
    """


class Submit(Event[None], frozen=True):
    """Create these jobs, or update those that exist."""

    specs: list[JobSpec]
    again: bool = False  # start a new run even if nothing has changed
    with_canaries: bool = True
    is_rollback: bool = False  # only for the audit log
    secrets: tuple[Secret, ...] = ()  # they are set only if the jobs are admitted; each name occurs once


class Scale(Event[None], frozen=True):
    """Change how many tasks a job has."""

    job: JobKey
    replicas: int


class Stop(Event[None], frozen=True):
    """Stop a job's tasks, and keep its record."""

    job: JobKey


class Restart(Event[None], frozen=True):
    """Restart a job's tasks."""

    job: JobKey


class Promote(Event[None], frozen=True):
    """Approve a rollout's canaries, so that the other tasks are updated."""

    job: JobKey


class Remove(Event[None], frozen=True):
    """Delete a job's record."""

    job: JobKey


class ReleaseVolumes(Event[None], frozen=True):
    """Take volumes away from their tasks, so that the tasks can run on other machines."""

    job: JobKey
    task: int | None  # None means every task


class AttachVolume(Event[None], frozen=True):
    """Give a released volume to a task. Any volume that the task already has is released."""

    id: int
    job: JobKey
    task: int


class DeleteVolume(Event[None], frozen=True):
    """Delete a released volume."""

    id: int
    namespace: str


class IssueToken(Event[None], frozen=True):
    """Accept a new token."""

    credential: Credential


class RotateKeyring(Event[None], frozen=True):
    """Replace the masters' own tokens, and the keyring that holds them."""

    keyring: Keyring
    credentials: list[Credential]


class RequestCompleted(Event[None], frozen=True):
    """A request with an idempotency key has been carried out, and its answer is to be kept."""

    record: IdempotencyRecord


class RevokeToken(Event[None], frozen=True):
    """Stop accepting a subject's token."""

    subject: str
    namespaces: tuple[str, ...] | None = None  # the token's namespaces, only for the audit log


class Trust(Event[None], frozen=True):
    """Open every task's ports to some address ranges, or close them again."""

    ranges: tuple[str, ...]  # in CIDR notation
    trusted: bool


class BeginSession(Event[None], frozen=True):
    """Accept the token of a new session."""

    credential: Credential


class EndSession(Event[None], frozen=True):
    """Stop accepting a session's token."""

    credential: Credential


class PutSignIn(Event[int], frozen=True):
    """Replace the settings of single sign-on. The answer is the number of sessions that this ends."""

    settings: SignInSettings
    earlier: SignInSettings = SignInSettings()  # the settings that it replaces, only for the audit log


class Audit(Event[None], frozen=True):
    """Write to the audit log something that changes nothing in the cell, such as a refused request."""

    by: str
    action: Action
    namespace: str | None
    subject: str
    detail: str


class PutNamespace(Event[None], frozen=True):
    """Create a namespace, or replace its settings."""

    spec: NamespaceSpec
    summary: str = ""  # what it changes, only for the audit log


class RemoveNamespace(Event[None], frozen=True):
    """Delete a namespace."""

    name: str


class PutSecret(Event[None], frozen=True):
    """Create a secret, or replace its value."""

    secret: Secret


class RemoveSecret(Event[None], frozen=True):
    """Delete a secret."""

    namespace: str
    name: str


class PushErrorRate(Event[None], frozen=True):
    """Outside monitoring reports the error rate of a namespace's services."""

    namespace: str
    percent: float


class PutWebhook(Event[None], frozen=True):
    """Create or replace a webhook."""

    webhook: Webhook
    after: int | None = None  # delivery starts after the event with this `seq`


class RemoveWebhook(Event[None], frozen=True):
    """Delete a webhook."""

    name: str


class WebhookDelivered(Event[None], frozen=True):
    """A webhook's receiver has accepted every event up to `seq`."""

    webhook: Webhook
    seq: int


class TookOver(Event[None], frozen=True):
    """This master has become the leader. It is the first event that a leader handles."""

    release: str  # the Packhorse release that it runs
    policies: dict[str, int]  # the version of each policy, by name


class Enrol(Event[None], frozen=True):
    """An agent that holds the join token asks the cell to accept the agent's own token."""

    machine: str
    digest: str  # the hash of the agent's token


class Connected(Event[None], frozen=True):
    """An agent has connected. It describes its machine, and reports the assignments that it has."""

    spec: MachineSpec
    reports: list[Report] = []
    agent: AgentVersion = AgentVersion()


class StatusReported(Event[None], frozen=True):
    """A machine has sent a message. Even without reports, that shows that the machine is alive."""

    machine: str
    reports: list[Report] = []


class Heard(Event[None], frozen=True):
    """These machines have answered a poll, and had nothing new to say."""

    machines: list[str]


class LinksLost(Event[None], frozen=True):
    """The master has lost the connections of these machines by its own fault, so their agents need time to return."""

    machines: list[str]


class ListenersReported(Event[None], frozen=True):
    """An agent has reported the ports that are in use on its machine without having been given out."""

    report: MachineListeners


class InventoryReported(Event[None], frozen=True):
    """The images, artifacts or volumes on a machine have changed."""

    inventory: Inventory


class UsageReported(Event[None], frozen=True):
    """A machine reports what its attempts use, and their reservations."""

    machine: str
    uses: list[Use] = []
    loans: Loans | None = None


class Seed(Event[None], frozen=True):
    """Add usage history from another system. Intervals that have already been measured are left as they are."""

    job: JobKey
    samples: list[Sample]


class Rebalance(Event[None], frozen=True):
    """Start a round of moves. They replace any moves that have not begun yet."""

    moves: list[Move]


class Disconnected(Event[None], frozen=True):
    """An agent's connection has closed."""

    machine: str


class Drain(Event[None], frozen=True):
    """Start moving every task off these machines, or stop doing so."""

    machines: list[str]
    draining: bool = True
    deadline_s: float | None = None  # tasks that are still there after this long are evicted


class Cordon(Event[None], frozen=True):
    """Stop placing new tasks on these machines, or allow it again."""

    machines: list[str]
    cordoned: bool = True


class Abandon(Event[None], frozen=True):
    """Declare these silent machines lost at once."""

    machines: list[str]


class RemoveMachine(Event[None], frozen=True):
    """Take a machine out of the cell."""

    machine: str


class Retaint(Event[None], frozen=True):
    """Change the taints that the operator has set on a machine. A new taint replaces one with the same key."""

    machine: str
    add: list[Taint] = []
    remove_keys: list[str] = []


class Tick(Event[None], frozen=True):
    """Time has passed. The controller expects this about once a second."""

    crowded: bool = False  # more agents are connecting than the master can accept
    stalled: bool = False  # what agents say is being held up inside the master


class RefusedError(Exception):
    """A request was not carried out, not even in part. The message says what to do.

    A message that names a machine must be given as a `Wording`. `str` then gives the words that anyone may read.
    """

    def __init__(self, message: str | Wording) -> None:
        super().__init__(message if isinstance(message, str) else message(SEES_NOTHING))
        self._message = message

    def text_for(self, viewer: Viewer) -> str:
        return self._message if isinstance(self._message, str) else self._message(viewer)

    def after(self, opening: str) -> "RefusedError":
        """Return a refusal that gives this one as its reason."""
        return RefusedError(lambda viewer: f"{opening}: {self.text_for(viewer)}")


class NotPermittedError(RefusedError):
    """A job asks for something that its namespace may not have."""

    def __init__(self, namespace: str, message: str) -> None:
        super().__init__(message)
        self.namespace = namespace


class NotFoundError(RefusedError):
    """A request names something that does not exist."""


class BusyError(RefusedError):
    """A request would pass a limit on load. The same request may succeed later."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
