"""Masters and agents of different versions, with real processes."""

import json
import os
import signal
import sys

import psutil

from packhorse import __version__
from packhorse.wire.link import PROTOCOL
from tests.rigs.real import alive, last_release, until

NEXT_RELEASE = f"""
from packhorse.model.machine import AgentVersion
from packhorse.wire import link
link.PROTOCOL, link.THIS_AGENT = {PROTOCOL + 1}, AgentVersion("99.0", {PROTOCOL + 1})
from packhorse.cli.main import main
main()
"""


def versions(cell):
    return {each.name: (each.agent_version, each.agent_protocol) for each in cell.client.machines()}


def test_an_agents_version_is_shown_even_while_it_is_away_and_after_the_master_restarts(own_cell):
    cell = own_cell
    cell.start_master()
    cell.start_agents("m1")
    headings, row = cell.cli("machines").stdout.splitlines()[:2]
    assert row[headings.index("AGENT") :].split()[0] == __version__
    [shown] = json.loads(cell.cli("machines", "--json").stdout)
    assert (shown["agent_version"], shown["agent_protocol"]) == (__version__, PROTOCOL)

    cell.kill("m1")
    cell.kill("master")
    cell.start_master()
    assert (versions(cell), cell.client.machines()[0].connected) == ({"m1": (__version__, PROTOCOL)}, False)


def test_an_agent_of_the_last_release_works_with_this_master(own_cell, tmp_path):
    cell = own_cell
    cell.start_master()
    cell.start_agents("m1", program=last_release(tmp_path))
    assert versions(cell) == {"m1": ("", 1)}
    headings, row = cell.cli("machines").stdout.splitlines()[:2]
    assert row[headings.index("AGENT") :].split()[0] == "unknown"

    task, output = cell.run_batch("once", "echo done")
    assert (task.state, output) == ("succeeded", "done\n")

    web = {"name": "web", "replicas": 2, "command": "echo $V; exec sleep 600", "health": {"command": "true"}}
    web |= {"update": {"trial": "0s"}, "stop_delay": "0s"}
    pids = set()
    for version in ("one", "two"):
        cell.client.submit(web | {"env": {"V": version}})
        cell.client.wait("web", timeout_s=60)
        until(lambda: [cell.output("web", task) for task in (0, 1)] == [f"{version}\n"] * 2)  # noqa: B023
        pids |= {task.pid for task in cell.tasks("web", count=2)}
    cell.stop("web")
    assert (len(pids), any(map(alive, pids)), cell.log("m1").count("is in the cell")) == (4, False, 1)


def test_a_task_on_an_agent_of_the_last_release_is_known_to_have_an_old_secret_until_it_is_replaced(own_cell, tmp_path):
    cell = own_cell
    cell.start_master()
    cell.start_agents("m1", program=last_release(tmp_path))
    cell.client.set_secret("key", b"one")
    web = {"name": "web", "command": "echo $K; exec sleep 600", "secrets": {"key": {"env": "K"}}, "stop_delay": "0s"}
    cell.client.submit(web)
    assert cell.tasks("web")[0].outdated_secrets == []

    cell.client.set_secret("key", b"two")
    assert cell.tasks("web")[0].outdated_secrets == ["key"]

    cell.client.restart("web")
    until(lambda: cell.output("web") == "two\n")
    cell.client.wait("web", timeout_s=60)
    assert cell.tasks("web")[0].outdated_secrets == []


def test_a_newer_agent_is_refused_but_supervises_its_tasks_and_connects_once_the_master_is_upgraded(own_cell):
    cell, newer = own_cell, [sys.executable, "-c", NEXT_RELEASE]
    cell.start_master()
    cell.start_agents("m1")
    cell.client.submit({"name": "web", "replicas": 2, "command": ["sleep", "600"]})
    kept, crashing = cell.tasks("web", count=2)

    cell.kill("m1")
    cell.spawn("m1", *cell.agent_arguments("m1"), program=newer)
    refusal = (
        f"the agent (Packhorse 99.0) speaks link protocol {PROTOCOL + 1}, but the master (Packhorse {__version__}) "
        f"speaks only protocols 1 to {PROTOCOL}; upgrade the masters"
    )
    until(lambda: refusal in cell.log("m1"))
    keeper = psutil.Process(crashing.pid).parent()
    os.kill(crashing.pid, signal.SIGKILL)
    until(lambda: {each.pid for each in keeper.children() if each.name() == "sleep"} - {kept.pid, crashing.pid})
    assert (cell.log("master").count(f"m1 is refused: {refusal}"), cell.client.machines()[0].connected) == (1, False)

    cell.kill("master")
    cell.start_master(program=newer)
    until(lambda: cell.client.machines()[0].connected)
    assert versions(cell) == {"m1": ("99.0", PROTOCOL + 1)}
    after = cell.tasks("web", count=2)
    assert (after[0].pid, alive(kept.pid), [task.attempt for task in after]) == (kept.pid, True, [1, 2])
