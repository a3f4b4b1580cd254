"""Builds format 0009, in which a namespace is closed by default, and keeps an existing cell's jobs working.

A namespace that has jobs stays open, and may still reach a cloud's metadata service, until an operator closes it.
The stored reasons of failed updates lose the names of machines, which not every reader may see.
The history's indexes by machine give way to one that is cheap to write.
"""

import json
import re
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

revision = "0009"
down_revision = "0008"

# Format 0008 stores no record of `default` until its settings are changed. These are the settings that it implies.
_DEFAULT = {
    "name": "default",
    "max_priority": 399,
    "grants": ["process", "container", "host-ports", "host-network", "host-mounts", "privileged", "slots"],
}
_NAMED_MACHINE = re.compile(r"^(no task became healthy for [^(]+\()\S+(?= had not fetched )")


def upgrade() -> None:
    op.create_table(
        "network", Column("id", Integer, primary_key=True, autoincrement=False), Column("record", Text, nullable=False)
    )
    op.create_table(
        "sign_in", Column("id", Integer, primary_key=True, autoincrement=False), Column("record", Text, nullable=False)
    )
    op.create_table("listeners", Column("machine", Text, primary_key=True), Column("record", Text, nullable=False))
    _index_occupancy_in_segments()
    if op.get_bind().scalar(text("SELECT revision FROM cell")):
        _keep_namespaces_as_they_are()
        _take_machines_out_of_reasons()


def _index_occupancy_in_segments() -> None:
    op.drop_index("decisions_by_machine")
    op.drop_index("occupancy_by_machine")
    op.alter_column("occupancy", "span", new_column_name="segment")
    if op.get_bind().dialect.name == "postgresql":  # SQLite's integers have 64 bits already
        op.alter_column("occupancy", "segment", type_=BigInteger)
    op.execute("UPDATE occupancy SET segment = assignment / 4096")
    op.create_index("occupancy_by_machine", "occupancy", ["segment", "machine"])


def _keep_namespaces_as_they_are() -> None:
    database = op.get_bind()
    records: dict[str, Any] = {"default": {"spec": dict(_DEFAULT)}}
    records |= {
        name: json.loads(record) for name, record in database.execute(text("SELECT name, record FROM namespaces"))
    }
    for name in database.scalars(text("SELECT DISTINCT namespace FROM jobs")).all():
        spec = records[name]["spec"]
        spec |= {"isolation": False, "grants": [*spec["grants"], "metadata"]}
    database.execute(text("DELETE FROM namespaces"))
    database.execute(
        text("INSERT INTO namespaces (name, record) VALUES (:name, :record)"),
        [{"name": name, "record": json.dumps(record)} for name, record in records.items()],
    )


def _take_machines_out_of_reasons() -> None:
    database = op.get_bind()
    found = database.execute(text("SELECT namespace, name, record FROM jobs WHERE record LIKE '% had not fetched %'"))
    for namespace, name, record in found.all():
        job = json.loads(record)
        for part, field in (("rollout", "halted"), ("reversion", "reason")):
            if reason := (job.get(part) or {}).get(field):
                job[part][field] = _NAMED_MACHINE.sub(r"\1a machine", reason)
        database.execute(
            text("UPDATE jobs SET record = :record WHERE namespace = :namespace AND name = :name"),
            {"record": json.dumps(job), "namespace": namespace, "name": name},
        )
