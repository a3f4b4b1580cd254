"""Builds format 0008, the first format that was released, in an empty database.

Released databases have exactly this schema, so this file never changes. It imports nothing from `schema.py`, which
describes the latest format. To change a table, add a migration beside this one.
"""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, CheckConstraint, Column, Double, Integer, LargeBinary, Text, text

revision = "0008"
down_revision = None

# SQLite stores rows in key order only for a key that is declared exactly INTEGER, which has 64 bits there.
_SERIAL = BigInteger().with_variant(Integer(), "sqlite")
_DECISIONS = "placement_decisions"


def upgrade() -> None:
    _create_master_tables()
    _create_state_tables()
    _create_decisions()
    _create_other_history_tables()
    _make_decisions_append_only()


def _key(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=True, autoincrement=False) for name in names]


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _create_master_tables() -> None:
    op.create_table(
        "cell",
        *_key(Integer, "id"),
        *_required(BigInteger, "epoch"),
        *_required(Text, "counters"),
        Column("revision", BigInteger, nullable=False, server_default="0"),
    )
    op.create_table(
        "lease",
        *_key(Integer, "id"),
        *_required(BigInteger, "epoch"),
        *_required(Text, "holder"),
        *_required(BigInteger, "beat"),
    )
    op.execute("INSERT INTO lease (id, epoch, holder, beat) VALUES (1, 0, '', 0)")
    op.create_table(
        "masters",
        *_key(Text, "url"),
        *_required(Text, "version"),
        *_required(BigInteger, "beat"),
        *_optional(BigInteger, "revision"),
        *_optional(Text, "wants_key", "parcel"),
    )
    op.create_table("feed", *_key(_SERIAL, "revision"), *_required(Double, "at"), *_required(Text, "record"))


def _create_state_tables() -> None:
    columns_before_record = {
        "assignments": _key(_SERIAL, "id"),
        "compliance": _key(Integer, "id"),
        "credentials": _key(Text, "subject"),
        "evictions": _key(_SERIAL, "assignment") + _required(Text, "namespace") + _required(Double, "expires"),
        "holdings": _key(Text, "machine"),
        "jobs": _key(Text, "namespace", "name"),
        "keyring": _key(Integer, "id"),
        "loans": _key(Text, "machine"),
        "machines": _key(_SERIAL, "number"),
        "mixes": _key(Integer, "id"),
        "namespaces": _key(Text, "name"),
        "receipts": _key(Text, "holder", "key") + _required(Double, "at"),
        "rounds": _key(Integer, "id"),
        "secrets": _key(Text, "namespace", "name"),
        "strays": _key(_SERIAL, "assignment"),
        "usage": _key(Text, "namespace", "name") + _key(Integer, "day"),
        "volumes": _key(_SERIAL, "id"),
        "webhooks": _key(Text, "name") + _required(BigInteger, "delivered"),
    }
    for table, columns in columns_before_record.items():
        op.create_table(table, *columns, *_required(Text, "record"))
    op.create_index("evictions_by_expiry", "evictions", ["expires"])
    op.create_table(
        "job_versions", *_key(Text, "namespace", "name"), *_key(Integer, "version"), *_required(Text, "spec")
    )


def _create_decisions() -> None:
    op.create_table(
        _DECISIONS,
        *_key(_SERIAL, "seq"),
        *_required(Text, "id"),
        *_required(Double, "at"),
        *_required(BigInteger, "revision"),
        *_required(Text, "namespace", "job"),
        *_required(Integer, "version", "task"),
        *_required(Text, "outcome", "cause", "grounds"),
        *_optional(BigInteger, "assignment"),
        *_optional(Text, "machine", "scheduler", "policy"),
        *_optional(Integer, "feasible_count"),
        *_optional(Double, "score"),
        *_optional(Integer, "priority"),
        *_optional(Text, "purchase", "preempted_by", "region", "zone", "physical_host"),
        *_optional(BigInteger, "cpu_milli", "memory_bytes", "disk_bytes", "gpu_milli"),
        *_optional(BigInteger, "charged_cpu_milli", "charged_memory_bytes", "charged_gpu_milli"),
        *_optional(Text, "constraints"),
        CheckConstraint("(machine IS NOT NULL) = (outcome IN ('placed', 'migrated'))", name="machine_when_placed"),
    )
    op.create_index("decisions_by_task", _DECISIONS, ["namespace", "job", "task", "seq"])
    op.create_index("decisions_by_time", _DECISIONS, ["at", "seq"])
    for name, columns, where in (
        ("decisions_by_machine", ["machine", "at"], text("machine IS NOT NULL")),
        ("preemptions_by_time", ["at", "seq"], text("preempted_by IS NOT NULL")),
    ):
        op.create_index(name, _DECISIONS, columns, sqlite_where=where, postgresql_where=where)


def _create_other_history_tables() -> None:
    op.create_table(
        "occupancy",
        *_key(_SERIAL, "assignment"),
        *_required(Text, "namespace", "job"),
        *_required(Integer, "version", "task"),
        *_required(Text, "machine"),
        *_optional(Text, "physical_host", "purchase"),
        *_optional(BigInteger, "cpu_milli", "memory_bytes", "gpu_milli"),
        *_required(BigInteger, "revision", "opened_by"),
        *_required(Double, "opened"),
        *_optional(BigInteger, "released_by"),
        *_optional(Double, "released", "closed"),
        *_required(Integer, "span"),
    )
    op.create_index("occupancy_by_machine", "occupancy", ["machine", "span", "opened"])
    op.create_table(
        "deeds",
        *_key(_SERIAL, "seq"),
        *_required(Double, "at"),
        *_required(BigInteger, "revision"),
        *_required(Text, "token", "action"),
        *_optional(Text, "namespace"),
        *_required(Text, "subject", "detail"),
    )
    op.create_index("deeds_by_time", "deeds", ["at", "seq"])
    op.create_table("terms", *_key(_SERIAL, "epoch"), *_required(Text, "record"))
    for table in ("recording", "checkpoints"):
        op.create_table(
            table,
            *_key(_SERIAL, "revision"),
            *_required(Double, "at"),
            *_required(BigInteger, "decision"),
            *_required(LargeBinary, "content"),
        )
    op.create_table("exports", *_key(Text, "file"), *_required(Double, "at"), *_required(BigInteger, "decision"))
    op.create_index("exports_by_decision", "exports", ["decision"])


def _make_decisions_append_only() -> None:
    """Refuse every change to a decision, except deleting one that has been exported and has no occupancy row."""
    message = f"'{_DECISIONS} is append-only'"
    must_stay = (
        "OLD.seq > (SELECT coalesce(max(decision), 0) FROM exports) "
        "OR EXISTS (SELECT 1 FROM occupancy WHERE assignment = OLD.assignment)"
    )
    if op.get_bind().dialect.name == "sqlite":
        for name, timing in (
            ("update", f"BEFORE UPDATE ON {_DECISIONS}"),
            ("delete", f"BEFORE DELETE ON {_DECISIONS} WHEN {must_stay}"),
            # REPLACE deletes the old row without firing the delete trigger.
            ("replace", f"BEFORE INSERT ON {_DECISIONS} WHEN EXISTS (SELECT 1 FROM {_DECISIONS} WHERE seq = NEW.seq)"),
        ):
            op.execute(f"CREATE TRIGGER decisions_refuse_{name} {timing} BEGIN SELECT RAISE(ABORT, {message}); END")
        return
    op.execute(f"CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE {message}; END $$")
    op.execute(
        f"CREATE TRIGGER decisions_refuse_change BEFORE UPDATE OR TRUNCATE ON {_DECISIONS} "
        "EXECUTE FUNCTION refuse_change()"
    )
    op.execute(
        "CREATE FUNCTION refuse_delete() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN IF {must_stay} THEN RAISE {message}; END IF; RETURN OLD; END $$"
    )
    op.execute(
        f"CREATE TRIGGER decisions_refuse_delete BEFORE DELETE ON {_DECISIONS} "
        "FOR EACH ROW EXECUTE FUNCTION refuse_delete()"
    )
