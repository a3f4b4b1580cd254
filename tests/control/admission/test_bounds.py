"""What keeps a master's memory from growing for ever."""

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End
from packhorse.model.idempotency import KEPT_S, IdempotencyRecord
from packhorse.model.job import MAX_REPLICAS
from tests.rigs.desk import Desk, job_spec, key, machine


def test_the_queue_is_bounded_for_each_namespace_and_a_refusal_changes_nothing():
    desk = Desk()
    waiting = [job_spec(f"j{n}", kind="batch", replicas=100_000, schedule="0 0 1 1 *") for n in range(11)]
    desk.controller.handle(events.Submit(waiting[:10]), desk.now)
    with pytest.raises(events.BusyError, match="over 1,000,000 waiting tasks"):
        desk.controller.handle(events.Submit([job_spec("fine", replicas=0), waiting[10]]), desk.now)
    assert len(desk.cell.jobs) == 10
    desk.controller.handle(events.Stop(key("j0")), desk.now)
    desk.controller.handle(events.Submit(waiting[10:]), desk.now)


def test_the_namespace_with_the_most_ended_jobs_loses_its_oldest_but_none_that_is_needed():
    desk = Desk(machine("a"), ended_tasks_kept=35)
    for name in ("quiet/only", "awaited", "first", "second", "third"):
        namespace, name = key(name)
        desk.run(name, namespace=namespace, kind="batch")
        desk.finish(*desk.live(f"{namespace}/{name}"), *(() if name != "awaited" else (End.FAILED, 1)))
    desk.run("waiter", after=["awaited"])
    desk.wait(100)
    assert len(desk.cell.jobs) == 6
    desk.wait(30)
    assert sorted(each.name for each in desk.cell.jobs) == ["awaited", "only", "third", "waiter"]


@pytest.mark.parametrize("replicas", [-1, MAX_REPLICAS + 1])
def test_scaling_out_of_range_is_refused(replicas):
    desk = Desk(machine("a"))
    desk.run("web")
    with pytest.raises(events.RefusedError, match=f"between 0 and {MAX_REPLICAS:,}"):
        desk.handle(events.Scale(key("web"), replicas))
    assert desk.cell.job(key("web")).spec.replicas == 1


def test_receipts_expire():
    desk = Desk()
    desk.handle(events.RequestCompleted(IdempotencyRecord("me", "k", "", b"")))
    desk.wait(int(KEPT_S))
    assert desk.cell.receipts.get("me", "k")
    desk.wait(15)
    assert (desk.cell.receipts.get("me", "k"), desk.cell.receipts.size_bytes) == (None, {})
