"""Lending idle room and taking it back, with a real master, real processes and real cgroups."""

import os
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.rigs.engines import Cgroups
from tests.rigs.real import PACKHORSE, RealCell, alive, need, until
from tests.rigs.standalone_agent import SPIN, hold

IDLE = "exec sleep 600"
ON_CUE = "until [ -e cue ]; do sleep 0.1; done"


def start(cell, *offer, **options):
    cell.start_master("--usage-every", "1s", "--lend-after", "1s")
    cell.start_agents("m", arguments=offer, **options)
    cell.need_limits()


def submit(cell, name, command, **fields):
    cell.client.submit({"name": name, "command": command} | fields)


def cue(task):
    """It needs no master."""
    os.close(os.open(f"/proc/{task.pid}/cwd/cue", os.O_CREAT))


def eviction(cell, name):
    decisions = cell.client.why(name, 0).tasks[0].decisions
    return next((each for each in decisions if "ran short of" in each.reason), None)


@contextmanager
def enclosed(directory, settings, *offer, through=()):
    """A cell whose agent is in a cgroup of its own, which has those of the settings that it has files for."""
    need(os.geteuid() == 0, "root, to make cgroups")
    groups = Cgroups(f"packhorse-test-{os.getpid()}")

    def removed():
        with suppress(OSError):  # the keeper outlives the last task by a moment
            groups.remove()
            return True

    try:
        groups.make()
        files = [group / name for group in groups.groups for name in settings if (group / name).exists()]
        need(files, "cgroup controllers below the test's own group")
        for file in files:
            file.write_text(settings[file.name])
        with RealCell(directory) as cell:
            start(cell, *offer, program=[*groups.prefix(), *through, *PACKHORSE])
            cell.agents["m"] = PACKHORSE  # under v2 the group now admits no process
            yield cell
    finally:
        until(removed)


@pytest.mark.parametrize("master", ["up", "killed"])
def test_batch_runs_in_an_idle_services_memory_and_is_evicted_when_the_service_grows(own_cell, master):
    cell = own_cell
    start(cell, "--memory", "256Mi")
    # It is busy at first, so that there is nothing to lend until the test has seen the batch task wait.
    busy_then_idle = f"{hold(180)} & {ON_CUE}; rm cue; kill $!; {ON_CUE}; {hold(180)}"
    submit(cell, "web", busy_then_idle, resources={"memory": "220Mi"})
    [web] = cell.tasks("web")
    until(lambda: sum(each.memory_info().rss for each in psutil.Process(web.pid).children()) > 180 * 2**20)
    submit(cell, "crunch", hold(110), kind="batch", resources={"memory": "128Mi"})
    until(lambda: "memory" in cell.tasks("crunch", "pending")[0].reason)

    cue(web)
    [crunch] = cell.tasks("crunch")
    if master == "killed":
        cell.kill("master")
    cue(web)
    until(lambda: not alive(crunch.pid))
    if master == "killed":
        cell.start_master("--usage-every", "1s", "--lend-after", "1s")

    assert "ran short of memory" in until(lambda: eviction(cell, "crunch")).reason
    assert cell.tasks("crunch", "pending")[0].failures == 0
    [after] = cell.tasks("web")
    assert (after.pid, after.attempt, alive(web.pid)) == (web.pid, 1, True)


def test_production_gets_its_charge_beside_many_spinning_batch_tasks(tmp_path):
    # One core, on which the cell outweighs whatever else the machine is doing.
    pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    with enclosed(tmp_path, {"cpu.shares": "100000", "cpu.weight": "10000"}, "--cpu", "1", through=pinned) as cell:
        submit(cell, "web", f"{ON_CUE}; {SPIN}", resources={"cpu": 0.6})
        [web] = cell.tasks("web")
        # More than the charge leaves room for: they run in what the service lends.
        submit(cell, "crunch", f"{SPIN} & {SPIN}", kind="batch", replicas=8, resources={"cpu": 0.1})
        batch = cell.tasks("crunch", count=8)
        cue(web)

        def used_s():
            return sum(psutil.Process(web.pid).cpu_times()[:2])

        until(lambda: used_s() > 0.5)
        before_s, began_s = used_s(), time.monotonic()
        until(lambda: used_s() > before_s + 3)
        assert (used_s() - before_s) / (time.monotonic() - began_s) >= 0.6
        assert [each.pid for each in cell.tasks("crunch", count=8)] == [each.pid for each in batch]


def test_a_task_that_overfills_the_disk_goes_before_a_lower_one_within_its_request(own_cell):
    cell = own_cell
    start(cell, "--disk", "64Mi")
    write = "head -c {}M /dev/urandom > file; echo written"
    modest = {"kind": "batch", "priority": "best-effort", "resources": {"disk": "40Mi"}}
    submit(cell, "modest", f"{write.format(30)}; {IDLE}", **modest)
    [before] = cell.tasks("modest")
    until(lambda: cell.output("modest"))
    once = f'[ "$PACKHORSE_ATTEMPT" = 1 ] && {write.format(50)}; {IDLE}'
    submit(cell, "greedy", once, resources={"disk": "10Mi"})
    reason = until(lambda: eviction(cell, "greedy")).reason
    assert "ran short of disk" in reason
    assert "over its 10Mi" in reason
    assert (cell.tasks("modest")[0].pid, alive(before.pid), eviction(cell, "modest")) == (before.pid, True, None)


def test_an_agent_that_offers_more_than_its_cgroup_allows_evicts_before_the_kernel_kills(tmp_path):
    with enclosed(tmp_path, dict.fromkeys(("memory.limit_in_bytes", "memory.max"), "512M")) as cell:
        submit(cell, "web", hold(100))
        [web] = cell.tasks("web")
        creep = f"{hold(200)} & while :; do {hold(4)} & sleep 0.2; done"
        submit(cell, "crunch", creep, kind="batch", resources={"memory": "1Gi"})
        assert "ran short of memory" in until(lambda: eviction(cell, "crunch")).reason
        assert (cell.tasks("web")[0].pid, cell.client.status("crunch").tasks[0].failures) == (web.pid, 0)
