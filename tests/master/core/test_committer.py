import asyncio
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from packhorse.master.core import committer
from packhorse.master.processes import child, writer
from packhorse.store.database import DeposedError
from packhorse.store.recording import batches_after
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.control.external.test_leases import lease
from tests.rigs.harness import Harness, machine
from tests.rigs.real import until
from tests.rigs.standalone_agent import soon


def opened(path):
    store = Store(open_sqlite(path))
    store.claim("master", salt=7)
    return store


def work(store):
    """Run work of every kind, and return the batches that it committed."""
    batches, commit = [], store.commit
    store.commit = lambda batch: (batches.append(batch), commit(batch))
    harness = Harness(machine("a"), machine("b", dedicated_to="slots"), store=store)
    harness.namespace("slots")
    for number in range(10):
        lease(harness, namespace="slots", cpu=0.1, ttl="2s")
        harness.run(f"j{number}", priority=20 * number, resources={"cpu": 1}, ports={"http": {}})
        harness.obey()
        harness.wait(1)
    return batches


def contents(path):
    with closing(sqlite3.connect(path)) as database:
        return [
            re.sub(r"\.0\b", "", line)
            for line in database.iterdump()
            if not line.startswith(('INSERT INTO "lease"', 'INSERT INTO "checkp', 'INSERT INTO "recording"'))
        ]


def writers():
    return [
        each for each in psutil.Process().children() if each.status() != "zombie" and writer.__name__ in each.cmdline()
    ]


def keeping(pen, store):
    return asyncio.create_task(pen.keep_a_process(Path(store.engine.url.database), lambda: True))


async def with_a_writer(store, first):
    pen = committer.Committer(store)
    await pen.commit(first)
    pen.keeping = keeping(pen, store)
    async with asyncio.timeout(60):
        while not (pen._process and pen._process.is_ready):
            await asyncio.sleep(0.02)
    return pen


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setattr(committer, "restart_pause_s", lambda *_: 600)
    with closing(opened(tmp_path / "plain.db")) as plain, closing(opened(tmp_path / "busy.db")) as busy:
        busy.take_over()
        yield work(plain), busy
    until(lambda: not writers())


@pytest.mark.real
def test_the_process_writes_what_the_thread_would_and_may_die_at_any_time(stores, tmp_path):
    (first, *rest), store = stores
    by_thread, commit = [], store.commit
    store.commit = lambda batch: (by_thread.append(batch), commit(batch))

    async def play():
        pen = await with_a_writer(store, first)
        for batch in rest[:-3]:
            await pen.commit(batch)
        (process,) = writers()
        process.kill()
        for batch in rest[-3:]:
            await pen.commit(batch)

    asyncio.run(play())
    assert [each.counters for each in by_thread] == [each.counters for each in (first, *rest[-3:])]
    with closing(Store(open_sqlite(tmp_path / "plain.db"))) as plain:
        assert store.read(batches_after, 0) == plain.read(batches_after, 0)
    assert contents(tmp_path / "busy.db") == contents(tmp_path / "plain.db")


@pytest.mark.real
def test_the_process_is_fenced_too(stores):
    (first, second, *_), store = stores

    async def play():
        pen = await with_a_writer(store, first)
        store.take_over()
        with pytest.raises(DeposedError):
            await pen.commit(second)
        assert writers()

    asyncio.run(play())


def is_locked(path):
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
        try:
            database.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def slow_down_commits(path):
    """Make every commit slow, so that a test can catch a writer while it holds the write lock."""
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2e6) SELECT count(*) FROM n"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(f"CREATE TRIGGER slow AFTER UPDATE ON cell BEGIN SELECT * FROM ({counting}); END")


@pytest.mark.real
def test_a_process_that_is_stopped_with_the_write_lock_is_killed_and_its_batch_is_committed(stores, tmp_path, caplog):
    (first, second, *_), store = stores

    async def play():
        pen = await with_a_writer(store, first)
        (process,) = writers()
        slow_down_commits(tmp_path / "busy.db")
        committing = asyncio.create_task(pen.commit(second))
        async with asyncio.timeout(30):
            while not is_locked(tmp_path / "busy.db"):
                await asyncio.sleep(0.01)
            process.suspend()
            await asyncio.sleep(0.2)
            assert is_locked(tmp_path / "busy.db")
            await committing

    asyncio.run(play())
    assert (store.load().counters.revision, writers()) == (second.counters.revision, [])
    assert "the writer process has not answered for 2 s, and was killed" in caplog.text


@pytest.mark.real
def test_a_process_that_is_stopped_as_it_starts_is_killed(stores, monkeypatch, caplog):
    (first, *_), store = stores
    monkeypatch.setattr(child, "_START_S", 1.0)

    async def play():
        pen = committer.Committer(store)
        pen.keeping = keeping(pen, store)
        await soon(writers)
        writers()[0].suspend()
        await pen.commit(first)
        await soon(lambda: "was killed" in caplog.text)

    asyncio.run(play())
    assert (store.load().counters.revision, writers()) == (first.counters.revision, [])


@pytest.mark.real
def test_a_commit_that_is_only_slow_is_left_to_finish(stores, tmp_path, monkeypatch, caplog):
    (first, second, *_), store = stores
    monkeypatch.setattr(committer, "WRITER_PATIENCE_S", 1.0)

    async def play():
        pen = await with_a_writer(store, first)
        with closing(sqlite3.connect(tmp_path / "busy.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            committing = asyncio.create_task(pen.commit(second))
            await asyncio.sleep(2)
        await committing

    asyncio.run(play())
    assert (store.load().counters.revision, caplog.text) == (second.counters.revision, "")


@pytest.mark.real
def test_a_process_of_another_release_commits_nothing(stores, monkeypatch, caplog):
    _, store = stores
    monkeypatch.setattr(child, "__version__", "0.0.1")

    async def play():
        pen = committer.Committer(store)
        pen.keeping = keeping(pen, store)
        await soon(lambda: "needs a restart of the master" in caplog.text)

    asyncio.run(play())
