import asyncio
import re
import sqlite3
from contextlib import closing

import psutil
import pytest

from packhorse.master import scribe
from packhorse.store.database import DeposedError
from packhorse.store.recording import batches_after
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.control.test_leases import lease
from tests.rigs.desk import Desk, machine


def opened(path):
    store = Store(open_sqlite(path))
    store.claim("master", salt=7)
    return store


def work(store):
    """The batches of some work of every kind, as they were committed."""
    batches, commit = [], store.commit
    store.commit = lambda batch: (batches.append(batch), commit(batch))
    desk = Desk(machine("a"), machine("b", dedicated_to="slots"), store=store)
    desk.namespace("slots")
    for number in range(10):
        lease(desk, namespace="slots", cpu=0.1, ttl="2s")
        desk.run(f"j{number}", priority=20 * number, resources={"cpu": 1}, ports={"http": {}})
        desk.obey()
        desk.wait(1)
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
        each
        for each in psutil.Process().children()
        if each.status() != "zombie" and "packhorse.store.writer" in each.cmdline()
    ]


async def with_a_writer(store, first):
    pen = scribe.Scribe(store)
    pen.note_request()
    await pen.commit(first)
    async with asyncio.timeout(60):
        while not pen._link:
            await asyncio.sleep(0.02)
    return pen


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setattr(scribe, "_BUSY_REQUESTS", 1)
    with closing(opened(tmp_path / "plain.db")) as plain, closing(opened(tmp_path / "busy.db")) as busy:
        busy.take_over()
        yield work(plain), busy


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
    assert by_thread == [first, *rest[-3:]]
    with closing(Store(open_sqlite(tmp_path / "plain.db"))) as plain:
        assert store.read(batches_after, 0) == plain.read(batches_after, 0)
    assert contents(tmp_path / "busy.db") == contents(tmp_path / "plain.db")


def test_the_process_is_fenced_too_and_ends_with_its_link(stores):
    (first, second, *_), store = stores

    async def play():
        pen = await with_a_writer(store, first)
        store.take_over()
        with pytest.raises(DeposedError):
            await pen.commit(second)
        async with asyncio.timeout(30):
            while writers():
                await asyncio.sleep(0.02)

    asyncio.run(play())
