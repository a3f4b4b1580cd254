"""No background work of an agent ends unnoticed, and one task's trouble does not end the agent."""

import asyncio
import sys

import pytest

from packhorse import background
from packhorse.drivers.disk.directories import delete_elsewhere
from packhorse.drivers.process.driver import ProcessSandbox
from packhorse.model.health import Check
from tests.rigs.exits import Exits, order
from tests.rigs.real import alive, until
from tests.rigs.standalone_agent import StandaloneAgent, soon, story

pytestmark = pytest.mark.real

# An agent whose first report after the hello raises.
SHAKY_AGENT = """
import runpy
from packhorse.agent.link import Link

news, calls = Link._news, []
Link._news = lambda link: calls.append(link) or (1 / 0 if len(calls) == 2 else news(link))
runpy.run_module("packhorse", run_name="__main__")
"""


def fail(*_, **__):
    raise ValueError("planted")


@pytest.mark.parametrize("method", ["read", "layer_bytes", "apply_priority", "run_command", "close"])
@story
async def test_a_driver_that_raises_for_one_task_is_logged_and_the_others_go_on(tmp_path, caplog, monkeypatch, method):
    monkeypatch.setattr(background, "_reported_s", {})
    async with StandaloneAgent(tmp_path) as agent:
        await agent.start(1, "exec sleep 600", health=Check(command="true", interval_s=0.1))
        setattr(agent.runner.attempts[1].sandbox, method, fail)
        agent.change(1, priority=0)
        if method == "close":
            agent.runner.attempts[1].kill()
        await soon(lambda: "failed: planted" in caplog.text)
        await agent.start(2, "exec sleep 600")
        await agent.reported(2, lambda use: use.memory_bytes)


@story
async def test_a_task_that_cannot_be_watched_is_killed_before_its_end_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(ProcessSandbox, "wait", lambda *_: asyncio.to_thread(fail))
    async with StandaloneAgent(tmp_path) as agent:
        exits, pids = Exits(agent), []
        start = ProcessSandbox.start

        async def noting(*arguments, **options):
            pids.append(await start(*arguments, **options))
            return pids[-1]

        monkeypatch.setattr(ProcessSandbox, "start", noting)
        order(agent, 1, "exec sleep 600")
        exited = await exits.of(1)
        assert (exited.unobserved, alive(pids[0])) == (True, False)
        monkeypatch.undo()


@story
async def test_a_step_that_raises_from_a_timer_ends_the_agent(tmp_path):
    agent = await StandaloneAgent(tmp_path).__aenter__()
    agent.runner.supervisor.step = fail
    asyncio.get_running_loop().call_soon(agent.runner._step)
    with pytest.raises(ExceptionGroup) as ending:
        await agent._serving
    assert ending.group_contains(ValueError, match="planted")
    delete_elsewhere(tmp_path)


def test_a_link_that_fails_to_report_says_so_and_dials_again(own_cell):
    own_cell.start_master()
    own_cell.start_agents("m1", program=[sys.executable, "-c", SHAKY_AGENT])
    until(lambda: "reporting to the master failed" in own_cell.log("m1"))
    assert own_cell.run_batch("after", "true")[0].state == "succeeded"
