import asyncio
import sys
import threading

import pytest

from packhorse import background
from packhorse.master.threads import in_thread
from packhorse.wire import api
from tests.rigs.real import until
from tests.rigs.standalone_agent import soon


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(background, "_reported_s", {})


async def wait_for_something_cancelled():
    (future := asyncio.Future()).cancel()
    await future


def test_work_that_fails_is_started_again_and_a_repeated_failure_is_logged_once(caplog):
    tries = []

    async def work():
        tries.append(len(tries))
        if len(tries) == 1:
            await wait_for_something_cancelled()
        if len(tries) < 4:
            raise KeyError("planted")

    asyncio.run(background.restarting("the work", work))
    assert (tries, [each.exc_info[0] for each in caplog.records]) == ([0, 1, 2, 3], [RuntimeError, KeyError])


@pytest.mark.parametrize("work", [wait_for_something_cancelled, lambda: asyncio.sleep(0)])
def test_essential_work_cannot_end_quietly(work):
    with pytest.raises(RuntimeError, match="the work"):
        asyncio.run(background.essential("the work", work()))


def test_a_thread_outlives_a_failure(caplog):
    stopping, turns = threading.Event(), []
    background.repeat_on_a_thread("the work", lambda: turns.append(0) or 1 / 0, 0.01, stopping)
    until(lambda: len(turns) > 2)
    stopping.set()
    assert caplog.text.count("ZeroDivisionError") == 1


def test_failures_that_nobody_waits_for_are_logged(caplog):
    async def fail():
        raise KeyError("planted")

    async def play():
        background.start("the work", fail())
        in_thread(lambda: (go := abandoned.wait(30)) and go / 0).cancel()
        abandoned.set()
        await soon(lambda: len(caplog.records) == 2)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await in_thread(next, iter(()))

    abandoned = threading.Event()
    asyncio.run(play())
    assert {each.exc_info[0] for each in caplog.records} == {KeyError, ZeroDivisionError}


def with_faults(*targets):
    """A command for a real master in which each `module.Class.method` raises the first time that it is called."""
    script = f"""
import pkgutil
from packhorse.cli.main import main

def plant(owner, name):
    real, left = getattr(owner, name), [None]
    def faulty(*arguments, **options):
        if left:
            left.pop()
            raise KeyError("planted in " + name)
        return real(*arguments, **options)
    setattr(owner, name, faulty)

for target in {targets!r}:
    owner, _, name = target.rpartition(".")
    plant(pkgutil.resolve_name("packhorse.master." + owner), name)
main()
"""
    return [sys.executable, "-c", script]


@pytest.mark.xdist_group("processes")
def test_a_real_master_outlives_a_failure_in_each_of_its_background_tasks_and_threads(own_cell, postgres):
    faults = {
        "agents.links.Links.serve": "sending heartbeats to shards",
        "agents.directory.DirectoryPublisher.serve": "telling agents where services are",
        "history.webhook_sender.WebhookSender.serve": "looking after webhooks",
        "history.webhook_sender._Delivery.serve": "delivering to webhook hook",
        "history.retention.Retention.serve": "tending the history",
        "overview.timeline.Timeline.serve": "keeping the dashboard's timeline",
        "http.load_signal.LoadSignal.note": "measuring the master's load",
        "ha.standby.Standby.renew": "renewing the lease",
        "ha.peers.Peers.check_in": "updating the roster",
        "agents.link.Link._greet": "greeting an agent",
    }
    own_cell.start_master("--database", postgres.new_database(), program=with_faults(*faults))
    epoch = own_cell.client.cell().epoch
    own_cell.start_agents("m1")
    own_cell.client.history.set_webhook("hook", api.WebhookRequest(url=f"https://127.0.0.1:{own_cell.port}/"))
    until(lambda: all(f"{work} failed: " in own_cell.log("master") for work in faults.values()))
    assert (own_cell.run_batch("after", "echo hi")[1], own_cell.client.cell().epoch) == ("hi\n", epoch)


@pytest.mark.xdist_group("processes")
def test_reports_that_the_master_fails_on_are_taken_later_and_the_agent_keeps_its_link(own_cell):
    script = """
from packhorse.cli.main import main
from packhorse.master.core.leader import Leader

real, failed = Leader.tell, set()
def tell(self, event):
    reports = event.reports if type(event).__name__ == "StatusReported" else []
    if new := {(each.id, each.progress.phase) for each in reports} - failed:
        failed.update(new)
        raise KeyError("planted")
    return real(self, event)
Leader.tell = tell
main()
"""
    own_cell.start_master("--lost-after", "6s", program=[sys.executable, "-c", script])
    own_cell.start_agents("m1")
    assert own_cell.run_batch("once", "echo hi")[0].state == "succeeded"
    assert ("planted" in own_cell.log("master"), own_cell.log("m1").count("is in the cell")) == (True, 1)


@pytest.mark.xdist_group("processes")
def test_a_master_that_cannot_serve_ends_and_says_why(own_cell):
    program = with_faults("server.listeners.ApiServer.serve_tls")
    own_cell.spawn("master", "master", "--dir", own_cell.home, "--listen", own_cell.url[8:], program=program)
    assert (own_cell.processes["master"].wait(90) != 0, "planted" in own_cell.log("master")) == (True, True)
