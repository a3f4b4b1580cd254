"""Who may be a cell's master or one of its machines, and for how long."""

import json
import shutil
import ssl

import psutil
import pytest

from packhorse.client import Client, RefusedError
from tests.rigs.masters import SLEEPER
from tests.rigs.real import RealCell, alive, packhorse, until


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    with RealCell(tmp_path_factory.mktemp("identity")) as cell:
        cell.start_master("--certificate-life", "4s")
        cell.start_agents("m1")
        yield cell


def test_a_second_master_on_one_sqlite_file_is_refused(cell, tmp_path):
    (tmp_path / "alias.db").symlink_to(cell.home / "cell.db")
    done = packhorse(
        "master", "--dir", tmp_path, "--listen", "127.0.0.1:0", "--database", f"sqlite:///{tmp_path}/alias.db"
    )
    assert (done.returncode, "several masters need --database postgresql" in done.stderr) == (1, True)


def test_the_certificate_is_renewed_while_the_master_runs(cell):
    address, seen = ("127.0.0.1", cell.port), set()
    until(lambda: seen.add(ssl.get_server_certificate(address, ca_certs=cell.home / "ca.pem")) or len(seen) == 3)
    with Client.from_file(cell.home / "client.toml") as client:
        assert client.machines()[0].connected


def test_a_copy_of_an_agents_directory_is_turned_away_and_starts_nothing(cell, tmp_path):
    cell.client.submit(SLEEPER | {"name": "original"})
    [task] = cell.tasks("original")
    shutil.copytree(
        cell.directory / "m1", tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("output", "*.sock")
    )
    done = packhorse(*cell.agent_arguments("m1"), "--dir", tmp_path / "copy")
    assert (done.returncode, "directory is a copy" in done.stderr) == (1, True), done.stderr
    [assignment] = (json.loads(each.read_text()) for each in tmp_path.glob("copy/tasks/*/duty.json"))
    [now] = cell.tasks("original")
    assert (assignment["launched"], alive(task.pid), now.pid, now.attempt) == (False, True, task.pid, 1)


def test_a_clone_that_cannot_be_told_from_the_original_loses_to_the_one_that_answers(cell):
    fleet = ("sim", "agents", "--join", cell.url, "--token-file", cell.home / "join-token", "--count", "1")
    cell.spawn("fleet", *fleet)
    until(lambda: cell.client.machines("fake-0")[0].connected)
    done = packhorse(*fleet)
    assert (done.returncode, "another agent is connected as fake-0" in done.stderr) == (1, True)
    assert (cell.processes["fleet"].poll(), cell.client.machines("fake-0")[0].connected) == (None, True)
    cell.kill("fleet")
    until(lambda: cell.client.abandon("fake-0"))


def test_a_rebooted_machine_reports_its_tasks_as_gone_and_spends_no_retry(cell):
    cell.client.submit(SLEEPER | {"name": "cut-short", "kind": "batch"})
    [before] = cell.tasks("cut-short")
    cell.kill("m1")
    keeper = psutil.Process(before.pid).parent()
    for process in (keeper, *keeper.children(recursive=True)):
        process.kill()
    (cell.directory / "m1" / "life.json").write_text('"an earlier boot"')
    cell.start_agents("m1")
    until(lambda: cell.tasks("cut-short")[0].attempt == 2)
    [after] = cell.tasks("cut-short")
    assert (after.failures, "its machine restarted" in after.reason, alive(after.pid)) == (0, True, True)


def test_rotating_the_first_operators_token_voids_the_old(own_cell):
    own_cell.start_master()
    new = own_cell.cli("token", "rotate", "admin").stdout.strip()
    until(lambda: own_cell.token == new)
    assert own_cell.cli("status").returncode == 0
    with pytest.raises(RefusedError, match="refused the token"):
        own_cell.client.jobs()
