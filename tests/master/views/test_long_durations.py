import pytest
from msgspec import structs

from packhorse.master.views.job_status import JobView
from packhorse.master.views.why import explain_now
from packhorse.model.event import Submit
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.rigs.desk import Desk, job_spec, key, machine


@pytest.mark.parametrize("days", [9_999_999, 10**12 - 1])
def test_a_job_that_was_stored_with_a_runtime_over_the_limit_loads_and_those_behind_it_are_explained(tmp_path, days):
    desk = Desk(machine("a"), store=Store(open_sqlite(tmp_path / "cell.db")))
    ahead = job_spec("ahead", kind="batch", resources={"cpu": 4})
    desk.handle(Submit([structs.replace(ahead, max_runtime_s=days * 86_400.0)]))
    desk.obey()
    desk.run("behind", kind="batch", resources={"cpu": 4})
    desk.restart()
    desk.wait(2)
    views = [JobView(desk.cell, desk.cell.job(key(name))) for name in ("ahead", "behind")]
    assert [each.summary().state for each in views] == ["running", "pending"]
    start = explain_now(views[1], None).estimated_start
    assert start is None or start.year == 9999


def test_a_queue_of_the_longest_runtimes_is_explained():
    desk = Desk(machine("a"))
    desk.run("ahead", kind="batch", replicas=1000, resources={"cpu": 4}, max_runtime="3650d")
    desk.obey()
    desk.run("behind", kind="batch", resources={"cpu": 4})
    assert explain_now(JobView(desk.cell, desk.cell.job(key("behind"))), None).estimated_start.year == 9999
