"""A keeper that is frozen or killed, both of this release and of the first, which an upgrade leaves running."""

import asyncio
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from packhorse.drivers.process import driver, keeper_link, keeper_watch
from packhorse.model.job import Kind
from tests.rigs.exits import Exits, order, stop
from tests.rigs.real import alive
from tests.rigs.standalone_agent import StandaloneAgent, own_cgroups, soon, story

pytestmark = pytest.mark.real

WAITS = "echo ran; until [ -e go ]; do sleep 0.05; done; exit 3"


@pytest.fixture(params=["present keeper", "first keeper"], autouse=True)
def release(request, tmp_path, monkeypatch):
    if request.param == "first keeper":
        (script := tmp_path / "drivers/keeper.py").parent.mkdir()
        shutil.copy(Path(__file__).with_name("first_keeper.txt"), script)
        monkeypatch.setattr(keeper_link, "SCRIPT", script)
    monkeypatch.setattr(driver, "_POLL_S", 0.25)


@pytest.fixture(params=["cgroups", "bare"])
def either(request):
    return own_cgroups() if request.param == "cgroups" else None


def keeper_of(assignment):
    return psutil.Process(assignment.progress.pid).parent()


def let_go(agent, number):
    (agent.host.workspace.root / f"{number}/go").touch()


@story
async def test_a_frozen_keeper_costs_only_what_had_yet_to_start(tmp_path, either, monkeypatch):
    monkeypatch.setattr(keeper_watch, "_WAKE_EVERY", 10**6)
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        exits = Exits(agent)
        talker = await agent.start(1, f"{WAITS.removesuffix('exit 3')} seq 60000; touch said; exec sleep 600")
        finishing, stopped = await agent.start(2, WAITS), await agent.start(3, "exec sleep 600")
        await agent.start(4, WAITS, kind=Kind.SERVICE)
        keeper = keeper_of(talker)
        keeper.suspend()
        try:
            order(agent, 5, "echo started")
            assert (await exits.of(5)).displaced
            assert agent.host.faults.clauses == ("its keeper, which starts processes, does not answer",)
            order(agent, 6, "echo started")
            assert (await exits.of(6, seconds=1)).displaced

            pids = stopped.progress.pid, finishing.progress.pid
            stop(agent, 3)
            for number in (1, 2, 4):
                let_go(agent, number)
            await soon(lambda: 3 in exits and 4 in exits and not any(map(alive, pids)))
            await soon((agent.host.workspace.root / "1/said").exists)
            assert 2 not in exits  # its result is waited for
            (agent.host.workspace.root / "5").mkdir()  # so that only the withdrawn permit is in its way
        finally:
            keeper.resume()
        assert (await exits.of(2)).code == 3
        await soon(lambda: not agent.host.faults.clauses)
        await agent.start(7, "exec sleep 600")
        assert ("started" in agent.log(5) + agent.log(6), 1 in exits) == (False, False)
        assert agent.runner.read_log(1, "main", -6, 6)[1] == b"60000\n"


@story
async def test_a_new_agent_can_stop_a_task_whose_keeper_is_frozen_and_then_wakes_the_keeper(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        assignment = await agent.start(1, "exec sleep 600")
        await agent.start(2, WAITS)
        pid, keeper = assignment.progress.pid, keeper_of(assignment)
        keeper.suspend()
        await agent.restart()
        exits = Exits(agent)
        stop(agent, 1)
        await exits.of(1)
        assert (alive(pid), bool(agent.host.faults.clauses)) == (False, True)
        await soon(lambda: not agent.host.faults.clauses)
        let_go(agent, 2)
        assert (await exits.of(2)).code == 3


@story
async def test_a_keeper_that_never_wakes_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper_watch, "_REPLACE_AFTER", 8)
    async with StandaloneAgent(tmp_path) as agent:
        assignment = await agent.start(1, "exec sleep 600")
        (keeper := keeper_of(assignment)).suspend()
        await soon(lambda: not alive(keeper.pid))
        await soon(lambda: not agent.host.faults.clauses)
        await agent.start(2, "exec sleep 600")
        assert (assignment.progress.attempt, alive(assignment.progress.pid)) == (1, True)


@story
async def test_an_exit_that_no_keeper_saw_is_unobserved_unless_it_was_killed(tmp_path, either):
    async with StandaloneAgent(tmp_path, cgroups=either) as agent:
        exits = Exits(agent)
        assignment = await agent.start(1, WAITS)
        await agent.start(2, "trap '' TERM; echo ran; exec sleep 600", stop_grace_s=0.1)
        await soon(lambda: agent.log(1) and agent.log(2))
        (agent.host.directory(assignment) / "run.json").unlink()  # as if the disk had been full
        keeper_of(assignment).send_signal(signal.SIGKILL)
        await agent.start(3, "exec sleep 600")
        await asyncio.sleep(0.5)
        assert (agent.log(1).split().count("ran"), 1 in exits) == (1, False)
        let_go(agent, 1)
        stop(agent, 2)
        ended = await exits.of(1), await exits.of(2)
        assert [(each.code, each.unobserved) for each in ended] == [(None, True), (None, False)]
