"""Changes, which are the only way in which a cell's replicated state moves.

The leader applies each change to its cell, the store writes the same value, and standbys apply it in their turn. A
record, such as a `Job`, stands for its own creation or replacement. Each kind of change is declared once, below.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, field

from packhorse.model.access import Credential
from packhorse.model.attempt import Assignment, Orphan, OrphansGone
from packhorse.model.audit import AuditEntry
from packhorse.model.change_kind import ChangeKind, Column, Delete, Storage, Table
from packhorse.model.decision import Decision
from packhorse.model.idempotency import IdempotencyExpired, IdempotencyRecord
from packhorse.model.inventory import Inventory, Volume
from packhorse.model.job import Job, JobKey, JobSpec
from packhorse.model.machine import Machine
from packhorse.model.mix import Mix
from packhorse.model.move import Round
from packhorse.model.namespace import Eviction, Namespace
from packhorse.model.network import MachineListeners, NetworkSettings
from packhorse.model.offer import Offer, OfferEnded
from packhorse.model.recording import LastAssignments, SchedulerCall, Term
from packhorse.model.secret import Secret
from packhorse.model.settings import Settings
from packhorse.model.sign_in import SignInSettings
from packhorse.model.usage import Compliance, Loans, UsageDay, UsageExpired
from packhorse.model.webhook import Webhook, WebhookRemoved


class Counters(Struct, kw_only=True):
    """The cell's sequence numbers and its clock. They are saved with every commit."""

    salt: int  # random, chosen once, so that cells differ in their ids and ports
    epoch: int = 0  # rises each time a master takes the cell
    revision: int = 0  # rises with each commit
    arrival: int = 0  # this and the next three are the last numbers that were given out
    assignment: int = 0
    decision: int = 0
    audit_entry: int = field(default=0, name="deed")
    time_s: float = 0.0  # cell time
    clock_skew_s: float = 0.0  # cell time minus wall time


class Keyring(Struct, frozen=True):
    """The cell's certificate authority, admin token and join token, encrypted with the cell's key."""

    sealed: bytes


class ClockStepped(Struct, frozen=True):
    """A change that only forces a commit, so that a new time or clock skew in the counters is saved."""


class CredentialRevoked(Struct, frozen=True):
    """A change that deletes a subject's credential."""

    subject: str


class NamespaceRemoved(Struct, frozen=True):
    """A change that deletes a namespace, with its evictions and its usage history."""

    name: str


class SecretRemoved(Struct, frozen=True):
    """A change that deletes a secret."""

    namespace: str
    name: str


class VolumeRemoved(Struct, frozen=True):
    """A change that deletes the record of a volume."""

    machine: str
    id: int


class Pinned(Struct, frozen=True):
    """A change that adds image digests to versions of a job. Nothing else ever alters a recorded version."""

    job: JobKey
    specs: dict[int, JobSpec]  # the altered specs, by version


class JobRemoved(Struct, frozen=True):
    """A change that deletes a job, with its versions and its usage history."""

    job: JobKey
    assignments: tuple[int, ...] = ()  # the ids of those that it still had, which have all ended


class AssignmentDropped(Struct, frozen=True, gc=False):
    """A change that deletes an ended assignment which is no longer needed. Its decisions remain."""

    job: JobKey
    id: int


Change = (
    (Namespace | NamespaceRemoved | Credential | CredentialRevoked | Secret | SecretRemoved | Keyring)
    | (NetworkSettings | MachineListeners | SignInSettings)
    | (Job | Pinned | JobRemoved | Assignment | AssignmentDropped | Eviction | Orphan | OrphansGone | Mix | Round)
    | (Machine | Inventory | Volume | VolumeRemoved | Loans | UsageDay | UsageExpired | Compliance)
    | (Decision | AuditEntry | SchedulerCall | Term | LastAssignments | Webhook | WebhookRemoved)
    | (Offer | OfferEnded | IdempotencyRecord | IdempotencyExpired | ClockStepped)
)

_NAME, _MACHINE = Column("name", "text"), Column("machine", "text")
_ID, _ASSIGNMENT = Column("id", "bigint"), Column("assignment", "bigint")
_OF_JOB = {"namespace": "job.namespace", "name": "job.name"}

# Some tags and tables have other names than their classes. Stored data has those names, so they cannot follow.
# The records are in the order in which a cell is loaded, so each comes after those that it refers to.
_RECORDS = (
    ChangeKind(Keyring, "Keyring", Table("keyring"), "keyring"),
    ChangeKind(NetworkSettings, "NetworkSettings", Table("network"), "network"),
    ChangeKind(SignInSettings, "SignInSettings", Table("sign_in"), "sign_in"),
    ChangeKind(Mix, "Mix", Table("mixes"), "mix", number=14),
    ChangeKind(Compliance, "Compliance", Table("compliance"), "compliance", number=19),
    ChangeKind(Round, "Round", Table("rounds"), "round"),
    ChangeKind(Namespace, "Namespace", Table("namespaces", (_NAME,)), "namespaces", number=11),
    ChangeKind(
        Job,
        "Job",
        Table("jobs", (Column("namespace", "text", "spec.namespace"), Column("name", "text", "spec.name"))),
        "jobs",
        number=3,
    ),
    ChangeKind(Credential, "Credential", Table("credentials", (Column("subject", "text"),)), "credentials"),
    ChangeKind(Machine, "Machine", Table("machines", (Column("number", "bigint"),)), "machines", number=6),
    ChangeKind(Inventory, "Holdings", Table("holdings", (_MACHINE,)), "inventory", number=7),
    ChangeKind(MachineListeners, "MachineListeners", Table("listeners", (_MACHINE,)), "listeners"),
    ChangeKind(Volume, "Volume", Table("volumes", (_ID,)), "volumes", number=9),
    ChangeKind(
        Eviction,
        "Eviction",
        Table("evictions", (_ASSIGNMENT,), (Column("namespace", "text"), Column("expires", "double", "expires_s"))),
        "evictions",
        number=13,
    ),
    ChangeKind(Secret, "Secret", Table("secrets", (Column("namespace", "text"), _NAME)), "secrets"),
    ChangeKind(
        IdempotencyRecord,
        "Receipt",
        Table("receipts", (Column("holder", "text"), Column("key", "text")), (Column("at", "double", "at_s"),)),
        "idempotency",
    ),
    ChangeKind(
        UsageDay,
        "UsageDay",
        Table("usage", (*(Column(name, "text", path) for name, path in _OF_JOB.items()), Column("day", "integer"))),
        "usage",
    ),
    ChangeKind(Loans, "Loans", Table("loans", (_MACHINE,)), "loans", number=8),
    ChangeKind(Orphan, "Stray", Table("strays", (_ASSIGNMENT,)), "orphans"),
    ChangeKind(Webhook, "Webhook", Table("webhooks", (_NAME,), (Column("delivered", "bigint"),)), "webhooks"),
    ChangeKind(Offer, "Offer", Storage.NONE, "offers", number=17),
    ChangeKind(Assignment, "Assignment", Table("assignments", (_ID,)), "assignments", number=0),
)
_REMOVALS = (
    ChangeKind(AssignmentDropped, "AssignmentDropped", (Delete("assignments", {"id": "id"}),), number=1),
    ChangeKind(
        JobRemoved, "JobRemoved", tuple(Delete(table, _OF_JOB) for table in ("jobs", "job_versions", "usage")), number=4
    ),
    ChangeKind(VolumeRemoved, "VolumeRemoved", (Delete("volumes", {"id": "id"}),), number=10),
    ChangeKind(
        NamespaceRemoved,
        "NamespaceRemoved",
        (
            Delete("namespaces", {"name": "name"}),
            Delete("evictions", {"namespace": "name"}),
            Delete("usage", {"namespace": "name"}),
        ),
        number=12,
    ),
    ChangeKind(CredentialRevoked, "CredentialRevoked", (Delete("credentials", {"subject": "subject"}),)),
    ChangeKind(SecretRemoved, "SecretRemoved", (Delete("secrets", {"namespace": "namespace", "name": "name"}),)),
    ChangeKind(WebhookRemoved, "WebhookRemoved", (Delete("webhooks", {"name": "name"}),)),
    ChangeKind(IdempotencyExpired, "ReceiptsExpired", (Delete("receipts", {"at": "before_s"}, below=True),)),
    ChangeKind(UsageExpired, "UsageExpired", (Delete("usage", {"day": "before_day"}, below=True),)),
    ChangeKind(OrphansGone, "StraysGone", Storage.CUSTOM),
    ChangeKind(OfferEnded, "OfferEnded", Storage.NONE, number=18),
)
_OTHERS = (
    ChangeKind(Pinned, "Pinned", Storage.CUSTOM, number=5),
    ChangeKind(Decision, "Decision", Storage.CUSTOM),
    ChangeKind(AuditEntry, "Deed", Storage.CUSTOM),
    ChangeKind(Term, "Term", Table("terms", (Column("epoch", "bigint"),)), number=15),
    ChangeKind(SchedulerCall, "Trial", Storage.NONE, number=2),
    ChangeKind(LastAssignments, "Turns", Storage.NONE, number=16),
    ChangeKind(ClockStepped, "ClockStepped", Storage.NONE),
)


class _Kinds(dict[type, ChangeKind]):
    def __missing__(self, unknown: type) -> ChangeKind:
        raise TypeError(f"{unknown.__name__} is not a kind of change; declare it in model/change.py")


KINDS: Mapping[type, ChangeKind] = _Kinds({kind.type: kind for kind in (*_RECORDS, *_REMOVALS, *_OTHERS)})


class Batch(Struct, frozen=True):
    """The changes that one transaction commits, and the counters after them."""

    counters: Counters
    changes: list[Change]


class Snapshot(Struct, kw_only=True):
    """All the records that a master needs to take over a cell."""

    counters: Counters
    mix: Mix = Mix()
    keyring: Keyring | None = None
    network: NetworkSettings = NetworkSettings()
    sign_in: SignInSettings = SignInSettings()
    idempotency: list[IdempotencyRecord] = field(default_factory=list, name="receipts")  # oldest first
    credentials: list[Credential] = []
    namespaces: list[Namespace] = []
    secrets: list[Secret] = []
    webhooks: list[Webhook] = []
    evictions: list[Eviction] = []
    machines: list[Machine] = []
    inventory: list[Inventory] = field(default_factory=list, name="holdings")
    listeners: list[MachineListeners] = []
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
    pending_causes: dict[JobKey, dict[int, str]] = {}  # by job and task, for the tasks whose last decision is PENDING

    def records(self) -> Iterator[Change]:
        """Yield every record, in an order in which a cell can apply them."""
        for kind in _RECORDS:
            held = getattr(self, kind.snapshot_field)
            yield from held if isinstance(held, list) else filter(None, [held])

    def add(self, records: Iterable[Change]) -> None:
        for record in records:
            name = KINDS[type(record)].snapshot_field
            if isinstance(held := getattr(self, name), list):
                held.append(record)
            else:
                setattr(self, name, record)


class Checkpoint(Struct, frozen=True):
    """The starting point of a replay: the part of a cell that steers placement, just after a commit."""

    records: Snapshot
    settings: Settings = Settings()
    last_assignments: LastAssignments = field(default=LastAssignments([]), name="turns")
