"""The limits that keep a master's memory from growing without bound."""

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import End
from packhorse.model.idempotency import KEPT_S, IdempotencyRecord
from packhorse.model.job import MAX_REPLICAS
from tests.rigs.harness import Harness, job_spec, key, machine


def test_the_queue_is_bounded_for_each_namespace_and_a_refusal_changes_nothing():
    harness = Harness()
    waiting = [job_spec(f"j{n}", kind="batch", replicas=100_000, schedule="0 0 1 1 *") for n in range(11)]
    harness.controller.handle(events.Submit(waiting[:10]), harness.now)
    with pytest.raises(events.BusyError, match="over 1,000,000 waiting tasks"):
        harness.controller.handle(events.Submit([job_spec("fine", replicas=0), waiting[10]]), harness.now)
    assert len(harness.cell.jobs) == 10
    harness.controller.handle(events.Stop(key("j0")), harness.now)
    harness.controller.handle(events.Submit(waiting[10:]), harness.now)


def test_the_namespace_with_the_most_ended_jobs_loses_its_oldest_but_none_that_is_needed():
    harness = Harness(machine("a"), ended_tasks_kept=35)
    for name in ("quiet/only", "awaited", "first", "second", "third"):
        namespace, name = key(name)
        harness.run(name, namespace=namespace, kind="batch")
        harness.finish(*harness.live(f"{namespace}/{name}"), *(() if name != "awaited" else (End.FAILED, 1)))
    harness.run("waiter", after=["awaited"])
    harness.wait(100)
    assert len(harness.cell.jobs) == 6
    harness.wait(30)
    assert sorted(each.name for each in harness.cell.jobs) == ["awaited", "only", "third", "waiter"]


@pytest.mark.parametrize("replicas", [-1, MAX_REPLICAS + 1])
def test_scaling_out_of_range_is_refused(replicas):
    harness = Harness(machine("a"))
    harness.run("web")
    with pytest.raises(events.RefusedError, match=f"between 0 and {MAX_REPLICAS:,}"):
        harness.handle(events.Scale(key("web"), replicas))
    assert harness.cell.job(key("web")).spec.replicas == 1


def test_idempotency_records_expire():
    harness = Harness()
    harness.handle(events.RequestCompleted(IdempotencyRecord("me", "k", "", b"")))
    harness.wait(int(KEPT_S))
    assert harness.cell.idempotency.get("me", "k")
    harness.wait(15)
    assert (harness.cell.idempotency.get("me", "k"), harness.cell.idempotency.size_bytes) == (None, {})
