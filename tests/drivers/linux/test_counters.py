import os
import threading

import pytest

from packhorse.drivers.disk.directories import tree_bytes
from packhorse.drivers.linux.counters import CounterSum, RunDelay, UsageCounters, field


def test_parts_that_come_and_go_never_make_the_totals_jump():
    tally = CounterSum()
    assert tally.add({"init": UsageCounters(10, 5.0)}) == UsageCounters(10, 0.0)
    assert tally.add({"init": UsageCounters(10, 6.0)}) == UsageCounters(10, 1.0)
    assert tally.add({"side": UsageCounters(1, 900.0), "main": UsageCounters(2, 3600.0)}) == UsageCounters(3, 1.0)
    assert tally.add({"side": UsageCounters(1, 0.0), "main": UsageCounters(2, 3602.0)}) == UsageCounters(3, 3.0)


def test_a_field_is_found_by_its_whole_name():
    text = b"inactive_file 1\nactive_file 2\ntotal_inactive_file 3\n"
    assert [field(text, each) for each in (b"inactive_file", b"active_file", b"file")] == [1, 2, 0]


def test_a_thread_that_has_ended_takes_none_of_the_delay_away():
    delay, done = RunDelay(), threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    delay.since_last_s([thread.native_id])
    done.set()
    thread.join()
    assert delay.since_last_s([thread.native_id]) >= 0


def test_a_trees_size_counts_a_file_once_and_follows_no_link(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume/data").write_bytes(os.urandom(2**20))
    (inner := tmp_path / "scratch/a/b").mkdir(parents=True)
    (inner / "file").write_bytes(os.urandom(2**20))
    (inner / "again").hardlink_to(inner / "file")
    (inner / "volume").symlink_to(tmp_path / "volume")
    assert tree_bytes(tmp_path / "scratch") == pytest.approx(2**20, abs=2**16)
    assert tree_bytes(tmp_path / "gone") == 0
