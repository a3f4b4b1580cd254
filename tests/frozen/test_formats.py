"""Opens the directories and backups that each released format left, and compares the API's replies with theirs.

The keys in the samples protect nothing.
"""

import json
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from packhorse.control.usage.estimator import percentiles
from packhorse.control.usage.usage_days import series
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from packhorse.store.upgrades import formats
from tests.frozen.freeze import JOBS, call
from tests.rigs.real import packhorse, until

SAMPLES = sorted(each.parent for each in Path(__file__).parent.glob("*/api.json"))
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def missing_from(new, old, where=""):
    """Return the paths that the old reply has, and that the new reply lacks or has with another type."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            each
            for key in old
            for each in (missing_from(new[key], old[key], f"{where}.{key}") if key in new else [f"{where}.{key}"])
        ]
    if isinstance(old, list) and isinstance(new, list):
        return missing_from(new[0], old[0], where) if old and new else [where] * bool(old)
    return [] if old is None or type(old) is type(new) else [where]


def specs(calls):
    return next(each["reply"] for each in calls if each["path"].endswith("/versions"))


def test_the_present_format_has_a_sample():
    assert SAMPLES[-1].name == formats()[-1], "run `python -m tests.frozen.freeze`"


@every_sample
def test_a_samples_directories_open_whole_and_its_calls_get_replies_of_the_same_shape(sample, own_cell):
    cell, calls = own_cell, json.loads((sample / "api.json").read_text())
    with tarfile.open(sample / "directories.tar.gz") as archive:
        # Before Python 3.11.4, extractall has no `filter` argument.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(cell.directory)
    # Tasks cannot reach pytest's directory, so the volumes move to one that they can reach.
    reachable = tempfile.mkdtemp(prefix="packhorse-volumes-", dir="/var/tmp")
    subprocess.run(["cp", "-a", f"{cell.directory}/m1/volumes/.", reachable], check=True)
    shutil.rmtree(cell.directory / "m1/volumes")
    (cell.directory / "m1/volumes").symlink_to(reachable)
    cell.start_master("--lost-after", "3s")
    assert sorted(each.name for each in cell.client.jobs()) == sorted(each["name"] for each in JOBS)
    # The new agent is on another host, so the old machine must first be lost. An at_most_once job would block that.
    cell.client.submit(JOBS[1] | {"at_most_once": False})
    until(lambda: cell.client.machines()[0].state == "lost")
    cell.start_agents("m1")
    until(lambda: cell.client.summary("web").healthy == 2 and cell.tasks("web", count=2)[0].attempt > 2)
    assert (cell.output("web"), cell.output("done")) == ("hush\nhush\n", "finished\n")
    until(lambda: cell.inside("db", "cat data/file") == "kept\nkept\n")
    now = [call(cell, each["method"], each["path"], each["body"]) for each in calls]
    assert [each["status"] for each in now] == [each["status"] for each in calls]
    assert [fault for new, old in zip(now, calls, strict=True) for fault in missing_from(new, old, old["path"])] == []
    assert all(new["spec"].items() >= old["spec"].items() for new, old in zip(specs(now), specs(calls), strict=True))
    # A default may have changed since, which must disturb neither a service nor a batch job's result.
    before = {name: [each.attempt for each in cell.client.status(name).tasks] for name in ("db", "done")}
    cell.client.submit(*(each for each in JOBS if each["name"] in before))
    assert {name: [each.attempt for each in cell.client.status(name).tasks] for name in before} == before
    assert (cell.client.summary("db").state, cell.client.summary("done").state) == ("running", "succeeded")


@every_sample
def test_a_samples_backup_is_restored_to_postgresql(sample, own_cell, postgres):
    cell, database = own_cell, ("--database", postgres.new_database())
    assert packhorse("restore", sample / "cell.backup", "--dir", cell.home, *database).returncode == 0
    cell.start_master(*database)
    assert {each.name: each.version for each in cell.client.jobs()} == {each["name"]: 1 for each in JOBS} | {"web": 2}
    default = cell.client.namespace("default").spec
    assert ("host-mounts" in default["grants"], default.get("isolation") is False) == (sample.name == "0008",) * 2
    assert cell.client.why("done", 0).tasks[0].decisions[0].machine == "m1"
    (stay,) = cell.client.history.occupancy("done")
    assert (stay.machine, stay.cpu_milli, stay.closed > stay.opened) == ("m1", 100, True)
    cell.client.submit({"name": "new", "command": "x"})
    *_, verification = cell.client.history.verify()
    assert (verification.checked > 0, verification.different) == (True, 0)


@every_sample
def test_a_samples_history_of_use_can_still_be_read(sample, tmp_path):
    with tarfile.open(sample / "directories.tar.gz") as archive:
        (tmp_path / "cell.db").write_bytes(archive.extractfile("master/cell.db").read())
    with closing(Store(open_sqlite(tmp_path / "cell.db"))) as store:
        snapshot = store.take_over()
    days = [each for each in snapshot.usage if each.job.name == "waiting"]
    assert percentiles(days, 95) == [700]
    assert {np.nanmax(series(each)[1]) for each in days} == {2**30}
    assert [job.estimate.cpu_milli for job in snapshot.jobs if job.estimate] == [700]
