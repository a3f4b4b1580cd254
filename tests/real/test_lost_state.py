"""An agent that has lost its records finds what it had running, and adopts it or kills it."""

import os
import shutil

import psutil
import pytest

from packhorse.drivers.disk.directories import delete_elsewhere
from tests.rigs.real import PACKHORSE, RealCell, alive, need, packhorse, until

WAITS = "echo $$; until [ -e go ]; do sleep 0.05; done; echo done"
NO_CGROUPS = ["unshare", "--mount", "sh", "-c", 'umount -l /sys/fs/cgroup && exec "$@"', "-", *PACKHORSE]


@pytest.fixture(scope="module", params=["cgroups", "bare"])
def cell(request, tmp_path_factory):
    need(request.param == "cgroups" or os.geteuid() == 0, "root, to hide the cgroups")
    with RealCell(tmp_path_factory.mktemp("lost")) as cell:
        cell.start_master()
        cell.start_agents("m1", program=PACKHORSE if request.param == "cgroups" else NO_CGROUPS)
        yield cell


def start(cell, name, command=WAITS):
    cell.client.submit({"name": name, "kind": "batch", "command": command, "at_most_once": True, "retries": 0})
    [task] = cell.tasks(name)
    until(lambda: cell.output(name))
    return task, cell.directory / f"m1/tasks/{task.assignment}"


def stop_agent(cell):
    cell.kill("m1")
    until(lambda: not cell.client.machines("m1")[0].connected)


def start_agent(cell):
    cell.start_agents("m1", program=cell.agents["m1"])


def test_a_task_whose_files_are_damaged_or_out_of_date_is_adopted(cell):
    damages = {
        "deleted": lambda records: (records / "duty.json").unlink(),
        "emptied": lambda records: (records / "duty.json").write_bytes(b""),
        "garbled": lambda records: [each.write_bytes(b'{"\xff') for each in records.glob("*.json")],
        "unrecorded": lambda records: [
            (records / each).unlink(missing_ok=True) for each in ("run.json", "cgroup.json")
        ],
        "outdated": lambda records: (records / "duty.json").write_text(
            (records / "duty.json")
            .read_text()
            .replace('"launched":true', '"launched":false')
            .replace('"phase":"running",', "")
        ),
    }
    started = {name: start(cell, name) for name in damages}
    finished, records = start(cell, "finished")
    stop_agent(cell)
    for name, damage in damages.items():
        damage(started[name][1])
    (records / "duty.json").unlink()
    (cell.directory / f"m1/work/{finished.assignment}/go").touch()
    until(lambda: not alive(finished.pid))
    start_agent(cell)
    for name, (task, _) in (started | {"finished": (finished, records)}).items():
        if name != "finished":
            assert until(lambda: cell.inside(name, "echo here")) == "here\n"  # noqa: B023
            cell.release(name)
        assert (cell.tasks(name, "succeeded")[0].attempt, cell.output(name)) == (1, f"{task.pid}\ndone\n")


def test_a_task_that_was_stopped_meanwhile_is_killed(cell):
    task, records = start(cell, "unwanted")
    stop_agent(cell)
    (records / "duty.json").unlink()
    cell.client.stop("unwanted")
    start_agent(cell)
    until(lambda: cell.client.summary("unwanted").state == "stopped")
    assert not alive(task.pid)
    until(lambda: not (cell.directory / f"m1/work/{task.assignment}").exists())


def test_without_the_tasks_folder_the_old_copy_is_dead_before_the_agent_says_hello(cell):
    task, _ = start(cell, "wiped", f"env -i sleep 600 & {WAITS}")
    family = [task.pid, *(each.pid for each in psutil.Process(task.pid).children())]
    stop_agent(cell)
    shutil.rmtree(cell.directory / "m1/tasks")
    start_agent(cell)
    assert not any(map(alive, family))
    until(lambda: cell.tasks("wiped")[0].attempt == 2)
    cell.release("wiped")
    assert cell.tasks("wiped", "succeeded")[0].failures == 0


def test_without_its_directory_an_agent_kills_its_own_tasks_and_none_of_its_namesakes(cell, tmp_path):
    with RealCell(tmp_path) as other:
        other.start_master()
        other.start_agents("m1", program=cell.agents["m1"])
        (theirs, _), (ours, _) = start(cell, "neighbour"), start(other, "forgotten")
        stop_agent(other)
        delete_elsewhere(tmp_path / "m1")
        shutil.rmtree(tmp_path / "m1")
        refused = packhorse(*other.agent_arguments("m1"))
        assert "already has a machine named m1" in refused.stderr
        assert (alive(ours.pid), alive(theirs.pid)) == (False, True)
    cell.release("neighbour")
