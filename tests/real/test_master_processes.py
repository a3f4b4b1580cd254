"""A master's shards and its writer may die or freeze at any time, and no task notices."""

import itertools
import sqlite3
import threading
from contextlib import closing, suppress

import psutil
import pytest

from packhorse.client import PackhorseError
from tests.rigs.real import alive, until

pytestmark = pytest.mark.xdist_group("processes")


def children(cell, kind):
    found = []
    for each in psutil.Process(cell.processes["master"].pid).children():
        with suppress(psutil.Error):
            found += [each] * any(kind in word for word in each.cmdline())
    return found


def connections(process):
    return {each.raddr for each in process.net_connections("tcp")}


def start(cell, *arguments):
    """Start a master with one shard, and two agents on that shard that run a service."""
    cell.start_master("--shards", "1", "--lost-after", "4s", *arguments)
    until(lambda: [each.num_threads() > 1 for each in children(cell, "writer")] == [True], 60)
    until(lambda: children(cell, "shards") and children(cell, "shards")[0].cpu_percent(0.3) < 10, 60)
    cell.start_agents("m1", "m2")
    cell.client.submit({"name": "web", "command": ["sleep", "600"], "replicas": 2})
    cell.client.wait("web", timeout_s=60)
    assert len(connections(*children(cell, "shards"))) == 2
    return cell.client.status("web").tasks


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_killing_or_freezing_a_shard_or_the_writer_loses_nothing_and_restarts_no_task(own_cell, database, request):
    cell, acknowledged, done = own_cell, [], threading.Event()
    before = start(cell, *(["--database", request.getfixturevalue("postgres").new_database()] * (database != "sqlite")))
    epoch = cell.client.cell().epoch

    def submit():
        for number in itertools.takewhile(lambda _: not done.wait(0.3), itertools.count()):
            cell.client.submit({"name": f"j{number}", "kind": "batch", "command": "true", "resources": {"cpu": 0.01}})
            acknowledged.append(f"j{number}")

    (user := threading.Thread(target=submit)).start()
    try:
        for kind, harm in itertools.product(("shards", "writer"), (psutil.Process.suspend, psutil.Process.kill)):
            [victim] = until(lambda kind=kind: children(cell, kind))
            until(lambda victim=victim: victim.cpu_percent(0.3) < 30)  # it has started
            harm(victim)
            until(lambda victim=victim: not alive(victim.pid))
    finally:
        done.set()
        user.join()
    for name in acknowledged:
        cell.client.wait(name, timeout_s=60)
        assert [(each.state, each.attempt) for each in cell.client.status(name).tasks] == [("succeeded", 1)]
    assert (cell.client.status("web").tasks, cell.client.cell().epoch) == (before, epoch)
    log = cell.log("master")
    assert "has disconnected" not in log
    assert ("shard has not answered for 5 s" in log, "writer process has not answered for 2 s" in log) == (True, True)


def test_a_lost_shard_fails_open_requests_at_once_and_its_agents_go_to_the_next_shard(own_cell):
    cell = own_cell
    start(cell)
    [shard] = children(cell, "shards")
    shard.suspend()
    with pytest.raises(PackhorseError, match=r"the connection to m\d was lost"):
        cell.output("web")
    until(lambda: [len(connections(each)) for each in children(cell, "shards") if each != shard] == [2])


def test_shards_and_their_links_outlive_a_term(own_cell):
    cell = own_cell
    before, [shard], epoch = start(cell), children(cell, "shards"), cell.client.cell().epoch
    links = connections(shard)
    with closing(sqlite3.connect(cell.home / "cell.db", timeout=30, isolation_level=None)) as database:
        database.execute("UPDATE cell SET epoch = epoch + 1")  # the next commit is refused
    assert cell.run_batch("after", "echo hi")[1] == "hi\n"
    assert (cell.client.cell().epoch > epoch, connections(shard)) == (True, links)
    assert cell.client.status("web").tasks == before


def test_processes_that_are_frozen_do_not_outlive_a_master_that_is_killed(own_cell):
    own_cell.start_master("--shards", "2")
    frozen = until(lambda: len(found := children(own_cell, "packhorse.master")) == 3 and found)
    for each in frozen:
        each.suspend()
        until(lambda each=each: each.status() == psutil.STATUS_STOPPED)
    own_cell.kill("master")
    until(lambda: not any(alive(each.pid) for each in frozen), 10)


def test_a_small_cell_has_a_master_of_one_process_and_a_large_one_gets_more(own_cell):
    cell = own_cell
    cell.start_master()
    cell.start_agents("m1")
    assert (cell.run_batch("one", "echo hi")[1], children(cell, "")) == ("hi\n", [])
    cell.spawn("fleet", "sim", "agents", "--join", cell.url, "--token-file", cell.home / "join-token", "--count", "100")
    if len(psutil.Process().cpu_affinity()) > 1:
        until(lambda: children(cell, "shards") and children(cell, "writer"), 60)
