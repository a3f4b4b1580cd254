"""The tables as they are now. `migrations` builds them, and a test checks that the two agree.

A state table holds one kind of record, and follows from that kind's declaration in `model/change.py`. It has the key in
columns and the record as JSON, since the master reads it only once, whole. The tables of history are there to be
queried, so they have real columns, which docs/guides/history.md describes.
"""

from typing import Any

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
from sqlalchemy.types import TypeEngine

from packhorse.model import change_kind
from packhorse.model.change import KINDS
from packhorse.model.namespace import Eviction

metadata = MetaData()

# SQLite stores rows in key order only for a key that is declared exactly INTEGER, which there has 64 bits.
Serial = BigInteger().with_variant(Integer(), "sqlite")
_TYPES: dict[str, TypeEngine[Any]] = {"text": Text(), "integer": Integer(), "bigint": BigInteger(), "double": Double()}


def _state_table(declared: change_kind.Table) -> Table:
    key = [
        Column(name, Serial if kind == "bigint" else _TYPES[kind], primary_key=True, autoincrement=False)
        for name, kind, _ in declared.key or [change_kind.Column("id", "integer")]
    ]
    others = [Column(name, _TYPES[kind], nullable=False) for name, kind, _ in declared.others]
    return Table(declared.name, metadata, *key, *others, Column("record", Text, nullable=False))


state_tables = {
    kind.type: _state_table(kind.storage) for kind in KINDS.values() if isinstance(kind.storage, change_kind.Table)
}
Index("evictions_by_expiry", state_tables[Eviction].c.expires)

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
feed = Table(
    "feed",
    metadata,
    Column("revision", Serial, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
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
_PREEMPTED = text("preempted_by IS NOT NULL")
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
    Column("segment", Serial, nullable=False),  # see occupancy.py
    Index("occupancy_by_machine", "segment", "machine"),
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
