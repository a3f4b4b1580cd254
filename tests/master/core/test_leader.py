import asyncio
import threading

import pytest

from packhorse.master.core.leader import LeaderUnavailableError
from packhorse.model import event as events
from packhorse.store.database import StoreError
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.rigs.harness import job_spec, key, machine
from tests.rigs.leading import Agents, take_charge


class SlowDisk(Store):
    """A real store whose commits wait for the test, and fail when it says so."""

    def __init__(self, engine, one_at_a_time=False):
        super().__init__(engine)
        self.one_at_a_time = one_at_a_time
        self.reached, self.go_on, self.full = threading.Event(), threading.Event(), False

    def commit(self, batch):
        if batch.counters.revision == 1:  # The first commit creates the cell.
            return super().commit(batch)
        self.reached.set()
        self.go_on.wait(30)
        if self.one_at_a_time:
            self.go_on.clear()
        if self.full:
            raise StoreError("database or disk is full")
        return super().commit(batch)


def test_a_question_about_a_job_waits_for_no_commit_after_its_own(tmp_path):
    store = SlowDisk(open_sqlite(tmp_path / "cell.db"), one_at_a_time=True)

    async def story():
        leader, serving = await take_charge(store, Agents(), tmp_path)
        leader.tell(events.Connected(machine("a")))
        leader.tell(events.Submit([job_spec()]))
        await asyncio.to_thread(store.reached.wait)
        leader.tell(events.Submit([job_spec(name="later")]))
        asking = [asyncio.create_task(leader.ask_about(key(name), id)) for name in ("web", "later")]
        await asyncio.sleep(0)
        store.go_on.set()
        await asyncio.wait_for(asking[0], 10)
        assert not asking[1].done()
        store.go_on.set()
        await asking[1]
        serving.cancel()

    asyncio.run(story())


@pytest.mark.parametrize("full", [False, True])
def test_nothing_leaves_the_master_before_it_is_durable(tmp_path, full):
    store, agents = SlowDisk(open_sqlite(tmp_path / "cell.db")), Agents()

    async def story():
        leader, serving = await take_charge(store, agents, tmp_path)
        leader.tell(events.Connected(machine("a")))
        submitting = asyncio.create_task(leader.ask(lambda _: leader.tell(events.Submit([job_spec()]))))
        await asyncio.to_thread(store.reached.wait)
        reading = asyncio.create_task(leader.ask(lambda cell: list(cell.jobs)))
        about = asyncio.create_task(leader.ask_about(key("web"), lambda cell: cell.job(key("web")).job.version))
        for _ in range(100):
            await asyncio.sleep(0)
        assert (submitting.done(), reading.done(), about.done(), agents.told) == (False, False, False, [])

        store.full = full
        store.go_on.set()
        answers = await asyncio.gather(submitting, reading, about, return_exceptions=True)
        if full:
            assert ([type(each) for each in answers], agents.told, agents.dropped) == (
                [LeaderUnavailableError] * 3,
                [],
                True,
            )
            store.full = False
            while isinstance(
                jobs := (await asyncio.gather(leader.ask(lambda cell: cell.jobs), return_exceptions=True))[0], Exception
            ):
                await asyncio.sleep(0.05)
            assert jobs == {}
        else:
            assert (answers[1], len(agents.told[-1].run)) == ([key("web")], 1)
        serving.cancel()

    asyncio.run(story())
