"""Backups of a running cell, and restoring them to either database."""

import gzip
import json
import shutil

import pytest

from tests.rigs.masters import SLEEPER
from tests.rigs.real import RealCell, alive, packhorse, until


def test_a_cell_moves_to_postgresql_and_back_with_its_tasks_running(own_cell, postgres, tmp_path):
    cell, url = own_cell, postgres.new_database()
    cell.start_master()
    cell.start_agents("m1")
    cell.client.set_secret("word", "hush")
    cell.client.submit(SLEEPER | {"name": "kept"})
    [kept] = cell.tasks("kept")
    made = packhorse("backup", tmp_path / "first", "--dir", cell.home, "--json")
    assert (json.loads(made.stdout)["jobs"], (tmp_path / "first").stat().st_mode & 0o777) == (1, 0o600)
    for _ in range(2):  # so that the agent has seen a later epoch than the backup's next
        cell.kill("master")
        cell.start_master()
    cell.client.submit(SLEEPER | {"name": "later"})
    [later], epoch = cell.tasks("later"), cell.client.cell().epoch

    for backup, database in ((tmp_path / "first", ("--database", url)), (tmp_path / "second", ())):
        cell.kill("master")
        cell.home = tmp_path / f"restored-{backup.name}"
        assert packhorse("restore", backup, "--dir", cell.home, *database).returncode == 0
        cell.start_master(*database)
        task, output = cell.run_batch(backup.name, "echo $WORD", secrets={"word": {"env": "WORD"}})
        assert (output, task.assignment > later.assignment, cell.client.cell().epoch > epoch) == ("hush\n", True, True)
        assert (cell.tasks("kept")[0].pid, cell.client.why("kept", 0).tasks[0].decisions[0].machine) == (kept.pid, "m1")
        until(lambda: not alive(later.pid))
        if database:
            assert packhorse("backup", tmp_path / "second", "--dir", cell.home, *database).returncode == 0
            epoch = cell.client.cell().epoch
    assert [each.name for each in cell.client.jobs()] == ["first", "kept", "second"]


@pytest.fixture(scope="module")
def backups(tmp_path_factory):
    with RealCell(place := tmp_path_factory.mktemp("backups")) as cell:
        cell.start_master()
    packhorse("backup", place / "whole", "--dir", cell.home)
    packhorse("backup", place / "keyless", "--dir", cell.home, "--without-key")
    whole = (place / "whole").read_bytes()
    (place / "cut").write_bytes(whole[:-100])
    # A flipped bit in the compressed stream may decode to the same content, so flip the content under the old checksum.
    content = bytearray(gzip.decompress(whole))
    content[500] ^= 1
    (place / "flipped").write_bytes(gzip.compress(content)[:-8] + whole[-8:])
    (place / "other").write_bytes(gzip.compress(b"something else" * 100))
    return place


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("cut", "damaged"), ("flipped", "damaged"), ("other", "not made by"), ("keyless", "secrets.key is missing")],
)
def test_a_restore_that_fails_leaves_room_for_one_that_works(backups, tmp_path, name, complaint):
    failed = packhorse("restore", backups / name, "--dir", tmp_path)
    assert (failed.returncode, complaint in failed.stderr) == (1, True), failed.stderr
    assert packhorse("restore", backups / "whole", "--dir", tmp_path).returncode == 0


def test_a_cell_that_has_moved_is_taken_neither_for_its_old_file_nor_for_a_new_cell(backups, postgres, tmp_path):
    home, database = shutil.copytree(backups / "master", tmp_path / "home"), ("--database", postgres.new_database())
    master = "master", "--dir", home, "--listen", "127.0.0.1:0"
    assert "this database is empty" in packhorse(*master, *database).stderr
    assert packhorse("restore", backups / "whole", "--dir", home, *database).returncode == 0
    for command in (master, ("backup", tmp_path / "stale", "--dir", home)):
        assert "is in another database" in packhorse(*command).stderr


def test_nothing_is_overwritten(backups):
    assert "holds a cell already" in packhorse("restore", backups / "whole", "--dir", backups / "master").stderr
    assert "exists already" in packhorse("backup", backups / "whole", "--dir", backups / "master").stderr


def test_a_backup_without_the_key_does_not_hold_it(backups):
    key = (backups / "master" / "secrets.key").read_bytes()
    assert [key in gzip.decompress((backups / name).read_bytes()) for name in ("whole", "keyless")] == [True, False]
