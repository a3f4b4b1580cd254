"""The migration that keeps an existing cell's namespaces as open as they were."""

import json
import tarfile
from contextlib import closing

import pytest
from sqlalchemy import text

from packhorse.cell.cell import Cell
from packhorse.master.history.replay_program import ReplayRequest, verify
from packhorse.model.namespace import initial_default
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.store import upgrades
from packhorse.store.backup import _copy
from packhorse.store.database import transaction
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store

OLD_GRANTS = ("process", "container", "host-ports", "host-network", "host-mounts", "privileged", "slots")


@pytest.fixture
def empty(new_engine):
    """A database in format 0008."""
    with transaction(new_engine) as connection:
        upgrades.upgrade(connection, "0008")
    return new_engine


@pytest.fixture
def released(empty, tmp_path):
    """The last release's sample, which has jobs in `team` and in a `default` that was never changed."""
    with tarfile.open("tests/frozen/0008/directories.tar.gz") as archive:
        (tmp_path / "sample.db").write_bytes(archive.extractfile("master/cell.db").read())
    sample = open_sqlite(tmp_path / "sample.db")
    with transaction(sample) as reading, transaction(empty) as writing:
        _copy(reading, writing, tables_of=writing)
    sample.dispose()
    return empty


def store_namespace(engine, name, **spec):
    with transaction(engine) as connection:
        record = json.dumps({"spec": {"name": name} | spec})
        connection.execute(text("INSERT INTO namespaces VALUES (:name, :record)"), {"name": name, "record": record})


def upgraded(engine):
    with closing(Store(engine)) as store:
        return Cell(store.take_over(), Settings(), 0)


def settings_of(cell, name):
    spec = cell.tenants[name].spec
    return spec.grants, spec.isolation, spec.min_host_port, spec.max_priority


def test_namespaces_with_jobs_stay_open_and_the_history_still_verifies(released):
    store_namespace(released, "idle", grants=["process"])
    upgraded(released)
    cell = upgraded(released)  # a second start changes nothing more
    assert settings_of(cell, "default") == ((*OLD_GRANTS, "metadata"), False, 1, 399)
    assert settings_of(cell, "team") == (("container", "metadata"), False, 1, 299)
    assert settings_of(cell, "idle") == (("process",), True, 1, 299)
    team = cell.tenants["team"]
    assert (team.spec.quota["production"].cpu_milli, team.record.created_revision > 0) == (4000, True)
    *_, verification = verify(released, ReplayRequest(cell.counters.decision), Policies())
    assert (verification.checked > 0, verification.different) == (True, 0)


def test_a_default_that_an_operator_has_narrowed_stays_narrow(released):
    store_namespace(released, "default", grants=[], max_priority=199)
    assert settings_of(upgraded(released), "default") == (("metadata",), False, 1, 199)


def test_a_cell_without_jobs_keeps_its_grants_and_is_isolated(released):
    with transaction(released) as connection:
        for table in ("assignments", "volumes", "jobs", "namespaces", "usage"):
            connection.execute(text(f"DELETE FROM {table}"))
    assert settings_of(upgraded(released), "default") == (OLD_GRANTS, True, 1, 399)


def test_an_empty_database_gets_a_new_cells_default(empty):
    assert upgraded(empty).tenants["default"].spec == initial_default()


def test_the_reasons_of_failed_updates_lose_the_names_of_machines_and_nothing_else(released):
    reason = "no task became healthy for 10m ({} had not fetched the artifact m1; its agent's log may say why)"
    with transaction(released) as connection:
        job = json.loads(connection.scalar(text("SELECT record FROM jobs WHERE name = 'web'")))
        job["spec"]["env"] = {"NOTE": reason.format("m1")}
        job["reversion"] = {"version": 1, "reason": reason.format("m1")}
        job["rollout"] = {"fallback": 1, "since_s": 0, "healthy_before": 2, "promoted": True}
        job["rollout"]["halted"] = reason.format("m1")
        connection.execute(text("UPDATE jobs SET record = :record WHERE name = 'web'"), {"record": json.dumps(job)})
    (job,) = (each.job for key, each in upgraded(released).jobs.items() if key.name == "web")
    assert job.reversion.reason == job.rollout.halted == reason.format("a machine")
    assert job.spec.env == {"NOTE": reason.format("m1")}
