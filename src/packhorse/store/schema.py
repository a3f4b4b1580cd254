"""The tables as they are now. `migrations` builds them, and a test holds the two together.

A state table has its key in columns and the record as JSON, since the master reads it only once, whole.
The record is there to be queried, so it has real columns. docs/guides/history.md describes them.
"""

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# SQLite stores rows in key order only for a key that is declared exactly INTEGER, which there has 64 bits.
Serial = BigInteger().with_variant(Integer(), "sqlite")

cell = Table(
    "cell",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("epoch", BigInteger, nullable=False),
    Column("counters", Text, nullable=False),
    Column("revision", BigInteger, nullable=False, server_default="0"),
)
# Masters of different versions share these three, so their columns never change.
lease = Table(
    "lease",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("epoch", BigInteger, nullable=False),
    Column("holder", Text, nullable=False),
    Column("beat", BigInteger, nullable=False),
)
masters = Table(
    "masters",
    metadata,
    Column("url", Text, primary_key=True),
    Column("version", Text, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("revision", BigInteger),
    Column("wants_key", Text),
    Column("parcel", Text),
)
keyring = Table(
    "keyring",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
feed = Table(
    "feed",
    metadata,
    Column("revision", Serial, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("record", Text, nullable=False),
)
idempotency = Table(
    "receipts",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("record", Text, nullable=False),
)
mixes = Table(
    "mixes",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
credentials = Table(
    "credentials",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
namespaces = Table(
    "namespaces",
    metadata,
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
secrets = Table(
    "secrets",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
evictions = Table(
    "evictions",
    metadata,
    Column("assignment", Serial, primary_key=True, autoincrement=False),
    Column("namespace", Text, nullable=False),
    Column("expires", Double, nullable=False),
    Column("record", Text, nullable=False),
    Index("evictions_by_expiry", "expires"),
)
machines = Table(
    "machines",
    metadata,
    Column("number", Serial, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
inventory = Table(
    "holdings",
    metadata,
    Column("machine", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
volumes = Table(
    "volumes",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
loans = Table(
    "loans",
    metadata,
    Column("machine", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
usage = Table(
    "usage",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("day", Integer, primary_key=True),
    Column("record", Text, nullable=False),
)
compliance = Table(
    "compliance",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
rounds = Table(
    "rounds",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
jobs = Table(
    "jobs",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
job_versions = Table(
    "job_versions",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("spec", Text, nullable=False),
)
assignments = Table(
    "assignments",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
_PLACED, _PREEMPTED = text("machine IS NOT NULL"), text("preempted_by IS NOT NULL")
decisions = Table(
    "placement_decisions",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("task", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("grounds", Text, nullable=False),
    Column("assignment", BigInteger),
    Column("machine", Text),
    Column("scheduler", Text),
    Column("policy", Text),
    Column("feasible_count", Integer),
    Column("score", Double),
    Column("priority", Integer),
    Column("purchase", Text),
    Column("preempted_by", Text),
    *(Column(name, Text) for name in ("region", "zone", "physical_host")),
    *(Column(name, BigInteger) for name in ("cpu_milli", "memory_bytes", "disk_bytes", "gpu_milli")),
    *(Column(name, BigInteger) for name in ("charged_cpu_milli", "charged_memory_bytes", "charged_gpu_milli")),
    Column("constraints", Text),
    CheckConstraint("(machine IS NOT NULL) = (outcome IN ('placed', 'migrated'))", name="machine_when_placed"),
    Index("decisions_by_task", "namespace", "job", "task", "seq"),
    Index("decisions_by_time", "at", "seq"),
    Index("decisions_by_machine", "machine", "at", sqlite_where=_PLACED, postgresql_where=_PLACED),
    Index("preemptions_by_time", "at", "seq", sqlite_where=_PREEMPTED, postgresql_where=_PREEMPTED),
)
exports = Table(
    "exports",
    metadata,
    Column("file", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("decision", BigInteger, nullable=False),  # the last in it, or 0
    Index("exports_by_decision", "decision"),
)
occupancy = Table(
    "occupancy",
    metadata,
    Column("assignment", Serial, primary_key=True, autoincrement=False),
    Column("namespace", Text, nullable=False),
    Column("job", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("task", Integer, nullable=False),
    Column("machine", Text, nullable=False),
    Column("physical_host", Text),
    Column("purchase", Text),
    Column("cpu_milli", BigInteger),
    Column("memory_bytes", BigInteger),
    Column("gpu_milli", BigInteger),
    Column("revision", BigInteger, nullable=False),
    Column("opened_by", BigInteger, nullable=False),
    Column("opened", Double, nullable=False),
    Column("released_by", BigInteger),
    Column("released", Double),
    Column("closed", Double),
    Column("span", Integer, nullable=False),
    Index("occupancy_by_machine", "machine", "span", "opened"),
)
orphans = Table(
    "strays",
    metadata,
    Column("assignment", Serial, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
audit_entries = Table(
    "deeds",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("token", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("namespace", Text),
    Column("subject", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Index("deeds_by_time", "at", "seq"),
)
terms = Table(
    "terms",
    metadata,
    Column("epoch", Serial, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)
webhooks = Table(
    "webhooks",
    metadata,
    Column("name", Text, primary_key=True),
    Column("delivered", BigInteger, nullable=False),
    Column("record", Text, nullable=False),
)
recording, checkpoints = (
    Table(
        name,
        metadata,
        Column("revision", Serial, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("decision", BigInteger, nullable=False),  # the last so far
        Column("content", LargeBinary, nullable=False),
    )
    for name in ("recording", "checkpoints")
)
