"""Changes: the only way the cell's state moves. The store writes the same values that the cell applies."""

from msgspec import Struct, field

from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Orphan, OrphansGone
from packhorse.model.audit import AuditEntry
from packhorse.model.decision import Decision
from packhorse.model.idempotency import IdempotencyExpired, IdempotencyRecord
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix
from packhorse.model.move import Round
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.offer import Offer, OfferEnded
from packhorse.model.recording import LastAssignments, SchedulerCall, Term
from packhorse.model.secret import Secret
from packhorse.model.settings import Settings
from packhorse.model.usage import Compliance, Loans, UsageDay, UsageExpired
from packhorse.model.webhook import Webhook, WebhookRemoved


class Counters(Struct, kw_only=True):
    """Where the cell's sequences stand. Saved with every commit."""

    salt: int  # random, chosen once, so that cells differ in their ids and ports
    epoch: int = 0  # rises each time a master takes the cell
    revision: int = 0  # rises with each commit
    arrival: int = 0
    assignment: int = 0
    decision: int = 0
    audit_entry: int = field(default=0, name="deed")
    time_s: float = 0.0  # cell time
    clock_skew_s: float = 0.0  # cell time less wall time


class Keyring(Struct, frozen=True):
    """What every master needs: the cell's authority and its own two tokens, under the cell's key."""

    sealed: bytes


class ClockStepped(Struct, frozen=True):
    """Nothing has changed but the counters' clock, which has a new skew or a new time to commit."""


class CredentialRevoked(Struct, frozen=True):
    subject: str


class NamespaceRemoved(Struct, frozen=True):
    name: str


class SecretRemoved(Struct, frozen=True):
    namespace: str
    name: str


class VolumeRemoved(Struct, frozen=True):
    machine: str
    id: int


class Pinned(Struct, frozen=True):
    """The only change ever made to a version that is on record."""

    job: JobKey
    specs: dict[int, JobSpec]


class JobRemoved(Struct, frozen=True):
    job: JobKey


class AssignmentDropped(Struct, frozen=True, gc=False):
    """An ended assignment that a later one has made irrelevant. Its decisions remain."""

    job: JobKey
    id: int


# A record stands for its own creation or replacement.
_OfWork = Job | Assignment | Decision | Eviction | Mix | Volume
_OfUse = Loans | UsageDay | Compliance | Round
_OfHistory = Orphan | AuditEntry | Term | Webhook
Record = (
    _OfWork | _OfUse | _OfHistory | Machine | Inventory | Namespace | Credential | Secret | Keyring | IdempotencyRecord
)
_Expiry = IdempotencyExpired | UsageExpired | OrphansGone
Removal = JobRemoved | CredentialRevoked | NamespaceRemoved | SecretRemoved | VolumeRemoved | WebhookRemoved | _Expiry
Change = (
    Record | Removal | AssignmentDropped | ClockStepped | Pinned | SchedulerCall | LastAssignments | Offer | OfferEnded
)

# How the standby feed and the scheduler sync name each kind. A tag never changes, though its class may be renamed.
TAGS: dict[type, str] = {
    Assignment: "Assignment",
    AssignmentDropped: "AssignmentDropped",
    SchedulerCall: "Trial",
    Job: "Job",
    JobRemoved: "JobRemoved",
    Pinned: "Pinned",
    Machine: "Machine",
    Inventory: "Holdings",
    Loans: "Loans",
    Volume: "Volume",
    VolumeRemoved: "VolumeRemoved",
    Namespace: "Namespace",
    NamespaceRemoved: "NamespaceRemoved",
    Eviction: "Eviction",
    Mix: "Mix",
    Term: "Term",
    LastAssignments: "Turns",
    Offer: "Offer",
    OfferEnded: "OfferEnded",
    Decision: "Decision",
    UsageDay: "UsageDay",
    Compliance: "Compliance",
    Round: "Round",
    Orphan: "Stray",
    AuditEntry: "Deed",
    Webhook: "Webhook",
    Credential: "Credential",
    Secret: "Secret",
    Keyring: "Keyring",
    IdempotencyRecord: "Receipt",
    IdempotencyExpired: "ReceiptsExpired",
    UsageExpired: "UsageExpired",
    OrphansGone: "StraysGone",
    CredentialRevoked: "CredentialRevoked",
    SecretRemoved: "SecretRemoved",
    WebhookRemoved: "WebhookRemoved",
    ClockStepped: "ClockStepped",
}

# All that steers placement. The recording stores each with its kind's place here, so this only grows at its end.
STEERING: tuple[type, ...] = (
    *(
        Assignment,
        AssignmentDropped,
        SchedulerCall,
        Job,
        JobRemoved,
        Pinned,
        Machine,
        Inventory,
        Loans,
        Volume,
        VolumeRemoved,
    ),
    *(Namespace, NamespaceRemoved, Eviction, Mix, Term, LastAssignments, Offer, OfferEnded),
)


class Batch(Struct, frozen=True):
    """What one transaction commits."""

    counters: Counters
    changes: list[Change]


class Snapshot(Struct, kw_only=True):
    """All that a master needs to take over a cell."""

    counters: Counters
    mix: Mix = Mix()
    keyring: Keyring | None = None
    idempotency: list[IdempotencyRecord] = field(default_factory=list, name="receipts")  # oldest first
    credentials: list[Credential] = []
    namespaces: list[Namespace] = []
    secrets: list[Secret] = []
    webhooks: list[Webhook] = []
    evictions: list[Eviction] = []
    machines: list[Machine] = []
    inventory: list[Inventory] = field(default_factory=list, name="holdings")
    volumes: list[Volume] = []
    loans: list[Loans] = []
    usage: list[UsageDay] = []
    compliance: Compliance = Compliance()
    round: Round = Round()
    jobs: list[Job] = []
    earlier_specs: dict[JobKey, dict[int, JobSpec]] = {}  # versions that assignments still refer to
    assignments: list[Assignment] = []
    orphans: list[Orphan] = field(default_factory=list, name="strays")
    offers: list[Offer] = []
    pending_causes: dict[JobKey, dict[int, str]] = {}  # of tasks whose last decision is PENDING


class Checkpoint(Struct, frozen=True):
    """Where a replay can begin: as much of a cell as steers placement, just after a commit."""

    records: Snapshot
    settings: Settings = Settings()
    turns: LastAssignments = LastAssignments([])
