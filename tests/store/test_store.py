import gzip
import random
import shutil
import subprocess
import sys
from contextlib import closing, suppress

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from packhorse.control.admission import quota
from packhorse.files import SetupError
from packhorse.master.ha.backups import restore
from packhorse.model import event as events
from packhorse.store import schema, upgrades
from packhorse.store.database import AwayError, DeposedError, StoreError, UnusableError, transaction
from packhorse.store.postgres import open_postgres
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.rigs.harness import Harness, job_spec, key, machine


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cell.db"


def run_sql(store, statement):
    with transaction(store.engine) as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def test_the_migrations_build_the_schema(store):
    store.take_over()
    with store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_commits_are_durable_whatever_the_servers_default(path, postgres):
    with closing(Store(open_sqlite(path))) as store:
        assert [run_sql(store, f"PRAGMA {name}") for name in ("journal_mode", "synchronous")] == ["wal", 2]
    with closing(Store(open_postgres(postgres.new_database() + "?options=-csynchronous_commit%3Doff"))) as store:
        assert run_sql(store, "SHOW synchronous_commit") == "on"


def picture(harness):
    jobs = {
        name: (each.job, each.assignments, list(each.scheduling.waiting)) for name, each in harness.cell.jobs.items()
    }
    books = {
        name: (each.record, each.held, each.running, quota.used(harness.cell, each, "batch"))
        for name, each in harness.cell.tenants.items()
    }
    return jobs, books, harness.cell.machines, harness.cell.columns.free[: len(harness.cell.machines)].tolist()


@pytest.mark.parametrize("seed", range(8))
def test_a_restart_at_any_moment_finds_the_same_cell_and_does_nothing(store, seed):
    harness, rng = Harness(machine("a", gpus=1), machine("b"), store=store), random.Random(seed)
    for _ in range(40):
        name = rng.choice(["service", "batch", "system"])
        fields = {"resources": {"cpu": rng.choice([1, 3, 9]), "gpu": rng.choice([0, 0, 0.5])}, "ports": {"http": {}}}
        spec = job_spec(name, kind=name, replicas=1 if name == "system" else rng.randrange(5), **fields)
        choices = [events.Submit([spec])] * 2 + [
            events.Scale(key(name), 3),
            events.Stop(key(name)),
            events.Remove(key(name)),
        ]
        with suppress(events.RefusedError):
            harness.handle(rng.choice(choices))
        harness.namespace(preemption_budget=rng.choice(["15%", "100%"]))
        if rng.random() < 0.6:
            harness.obey_once()
        before, decisions = picture(harness), len(harness.decisions)
        causes = {name: dict(each.scheduling.causes) for name, each in harness.cell.jobs.items()}
        harness.restart()
        harness.settle()
        assert picture(harness) == before
        # Other jobs may have used up another resource since, but the same reason is never recorded twice.
        assert all(causes[each.job][each.task] != each.cause for each in harness.decisions[decisions:])


def test_decisions_read_back_as_written_and_cannot_be_changed(store):
    harness = Harness(machine("a", cpu=1000, memory_gib=40), store=store)
    harness.run(kind="batch", replicas=341)
    found = store.decisions(harness.job().job, list(range(341)), 5)
    assert [each for task in found.values() for each in task] == harness.decisions
    assert {each.outcome for each in harness.decisions} == {"placed", "pending"}
    for statement in ("DELETE FROM placement_decisions", "UPDATE placement_decisions SET task = 1"):
        with pytest.raises(StoreError, match="append-only"):
            run_sql(store, statement)


def test_a_name_used_again_does_not_inherit_decisions(store):
    harness = Harness(store=store)
    harness.run()
    harness.handle(events.Stop(key("web")), events.Remove(key("web")), events.Submit([job_spec(command="other")]))
    assert store.decisions(harness.job().job, [0], 5) == {0: harness.decisions[1:]}
    assert [each.spec.command for each in store.take_over().jobs] == ["other"]


@pytest.fixture
def later_migration(tmp_path, monkeypatch):
    """Return a function that adds format 9000, which has one more table, to the formats that this release knows."""

    def add():
        migrations = shutil.copytree(upgrades._MIGRATIONS, tmp_path / "migrations")
        (migrations / "versions/v9000_later.py").write_text(
            "from alembic import op\n"
            f"revision, down_revision = '9000', {upgrades.formats()[-1]!r}\n"
            "def upgrade(): op.execute('CREATE TABLE later (id INTEGER)')\n"
        )
        monkeypatch.setattr(upgrades, "_MIGRATIONS", migrations)
        upgrades.formats.cache_clear()

    yield add
    upgrades.formats.cache_clear()


def test_a_later_migration_keeps_the_cell_and_waits_for_a_takeover_if_the_database_is_shared(store, later_migration):
    Harness(machine("a"), store=store).run()
    later_migration()
    newer = Store(store.engine)
    assert (store.read(upgrades.format_of) == "9000") is not store.shared
    assert [job.key for job in newer.take_over().jobs] == [key("web")]
    assert run_sql(store, "SELECT count(*) FROM later") == 0


def test_a_database_from_before_the_baseline_is_refused_with_the_way_to_upgrade_it(store):
    run_sql(store, "UPDATE alembic_version SET version_num = '0007'")
    with pytest.raises(UnusableError, match=r"it is in format 0007, .* commit e862d5f"):
        Store(store.engine)


def test_a_backup_from_before_the_baseline_is_refused_with_the_way_to_upgrade_it(path, tmp_path):
    with closing(Store(open_sqlite(path))) as store:
        run_sql(store, "UPDATE alembic_version SET version_num = '0007'")
    (backup := tmp_path / "cell.backup").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(SetupError, match=r"cannot restore .*: it is in format 0007, .* commit e862d5f"):
        restore(tmp_path / "restored", None, backup)


@pytest.mark.real
def test_the_store_loads_no_postgresql_driver_for_sqlite():
    program = "import sys, packhorse.master.main, packhorse.store.backup; sys.exit('psycopg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_deposed_master_commits_nothing(store):
    harness = Harness(store=store)
    store.take_over()
    with pytest.raises(StoreError, match="another master"):
        harness.run()
    assert store.take_over().jobs == []


def test_a_database_from_a_newer_release_is_refused_and_its_leader_is_left_alone(store):
    store.claim("newer")
    run_sql(store, "UPDATE alembic_version SET version_num = '9999'")
    for attempt in (lambda: Store(store.engine), store.load, lambda: store.claim("older")):
        with pytest.raises(StoreError, match="newer Packhorse"):
            attempt()
    assert store.lease() == (1, "newer", 0)


def test_a_commit_that_is_repeated_applies_once_and_a_gap_is_noticed(store):
    harness = Harness(machine("a"), store=store)
    harness.controller.handle(events.Submit([job_spec()]), harness.now)
    batch = harness.controller.step(harness.now).batch
    for _ in range(2):
        store.commit(batch)
    assert len(store.decisions(harness.job().job, [0], 5)[0]) == 1
    batch.counters.revision += 2
    with pytest.raises(StoreError, match="lost commits"):
        store.commit(batch)


def test_of_two_that_saw_the_same_lease_one_takes_it_and_neither_if_it_was_renewed(store):
    first = store.claim("a")
    seen = store.lease()
    store.renew(first.epoch)
    assert store.claim("b", seen) is None
    seen = store.lease()
    assert [bool(store.claim(name, seen)) for name in "bc"] == [True, False]
    with pytest.raises(DeposedError):
        store.renew(first.epoch)
    store.resign(first.epoch)
    assert store.lease() == (2, "b", 0)


def test_a_writer_that_froze_in_a_transaction_cannot_keep_the_cell(postgres):
    url = postgres.new_database()
    with closing(Store(open_postgres(url))) as store, psycopg.connect(url) as frozen:
        store.take_over()
        frozen.execute("UPDATE cell SET revision = 99")
        assert store.take_over().counters.epoch == 2
        with pytest.raises(psycopg.OperationalError):
            frozen.commit()


def test_any_text_that_a_job_may_hold_reads_back(store):
    harness = Harness(machine("a"), store=store)
    harness.run(env={"A": "'; -- \\ \" %s %(rows)s \U0001f40e \u2028"}, files={"f": "a\tb\r\n"})
    assert store.take_over().jobs == [harness.job().job]
    harness.restart()
    harness.run("odd", constraints='a == "\0"')
    assert [each.outcome for each in store.decisions(harness.job("odd").job, [0], 5)[0]] == ["pending"]


def test_a_server_that_says_nothing_is_given_up_on(postgres, monkeypatch):
    monkeypatch.setattr("packhorse.store.postgres._Connection.answer_timeout_s", 0.3)
    engine = open_postgres(postgres.url())
    with pytest.raises(AwayError, match="has not answered"), transaction(engine) as connection:
        connection.exec_driver_sql("SELECT pg_sleep(5)")
    with transaction(engine) as connection:
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
    engine.dispose()
