"""Questions about other machines, more tasks, purchases and policies, and what a snapshot leaves out."""

import gc
import weakref
import zlib

import pytest

from packhorse.control.whatif.fork import Fork, ForkContext
from packhorse.control.whatif.secret_hiding import hidden
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.snapshot import read_snapshot, write_snapshot
from packhorse.master.whatif import questions
from packhorse.model import event as events
from packhorse.model.attempt import End, Exit, Preparation
from packhorse.model.inventory import CachedAsset, Inventory
from packhorse.model.secret import Secret
from packhorse.plugins import Policies
from packhorse.wire.api import JobName, WhatIf
from tests.rigs.harness import Harness, key, machine

BIG = {"name": "big", "cpu": 16, "memory": "64Gi"}


def ask(harness, **question):
    harness.obey()
    return questions.what_if(harness.controller.capture(), ForkContext(Policies(), lambda: True), WhatIf(**question))


def racks():
    return Harness(*(machine(f"m{n}", rack=f"r{n // 2}") for n in range(4)))


def job(name="web", cpu=1, **fields):
    return {"name": name, "command": "serve", "resources": {"cpu": cpu}} | fields


def room(harness, **fields):
    (found,) = ask(harness, fit=[job(**fields)]).fit
    return found.tasks, found.limit


def test_a_fork_is_freed_without_the_cycle_collector_which_a_busy_master_seldom_runs():
    (harness := racks()).run(**job(replicas=3))
    gc.disable()
    try:
        cell = weakref.ref(Fork(harness.controller.capture(), ForkContext(Policies(), lambda: True)).cell)
        assert cell() is None
    finally:
        gc.enable()


def test_losing_a_rack_moves_what_fits_and_names_what_does_not():
    harness = racks()
    harness.run(**job("wide", 3, replicas=4))
    harness.run(**job("small", 0.5, replicas=4))
    harness.run(**job("db", 0.1, volumes={"data": "data"}, constraints="machine == m0"))
    harness.run(**job("once", 0.1, at_most_once=True, constraints="machine == m1"))
    answer = ask(harness, lose=["rack == r0"])
    jobs = {each.name: each for each in answer.jobs}
    assert (answer.lost, answer.pending_before, answer.pending_after) == (["m0", "m1"], 0, 2)
    assert sorted(each.machine for each in jobs["small"].placed) == ["m2", "m3"]
    assert (jobs["wide"].pending, "not enough CPU" in jobs["wide"].note) == (2, True)
    assert (jobs["db"].down, "its volume is on m0" in jobs["db"].note) == (1, True)
    assert (jobs["once"].down, "at_most_once" in jobs["once"].note) == (1, True)
    assert ask(harness, lose=["rack == r0"], add=[BIG | {"count": 2}]).pending_after == 0


def test_a_drain_is_forecast_as_it_then_happens():
    harness = racks()
    harness.run(**job(replicas=4))
    harness.run(**job("crunch", kind="batch", constraints="machine == m1"))
    answer = ask(harness, drain=["m0", "m1"])
    since = harness.cell.counters.assignment
    harness.handle(events.Drain(["m0", "m1"]))
    harness.obey()
    assert answer.draining == {"m0": 0, "m1": 1}
    moved = sorted((each.task, each.machine) for each in answer.jobs[0].placed)
    assert moved == [(each.task, each.machine) for each in harness.live() if each.id > since] != []


@pytest.mark.parametrize(
    ("question", "error", "advice"),
    [
        ({"lose": ["m9"]}, events.NotFoundError, "no machine m9"),
        ({"lose": ["rack == r9"]}, events.NotFoundError, "no machine has rack == r9"),
        ({"drain": ["rack =="]}, InvalidInputError, "drain"),
        ({"add": [BIG | {"name": "m0"}]}, events.RefusedError, "already has a machine named m0"),
        ({"add": [BIG, BIG]}, InvalidInputError, "two machines are named big"),
        ({"add": [BIG | {"count": 10_001}]}, InvalidInputError, "over the limit"),
        ({"policy": "tidy"}, InvalidInputError, "policy"),
        ({"fit": [job(kind="system")]}, events.RefusedError, "system job"),
        ({"fit_jobs": [JobName("default", "absent")]}, events.NotFoundError, "no job absent"),
    ],
)
def test_a_wrong_question_is_refused(question, error, advice):
    with pytest.raises(error, match=advice):
        ask(racks(), **question)


def test_room_is_counted_without_preempting():
    harness = racks()
    harness.run(**job("low", kind="batch", priority=0, replicas=5))
    tasks, limit = room(harness, name="new", kind="batch", priority=250)
    assert (tasks, limit.startswith("only by preempting, as none of 4 machines fits")) == (11, True)
    assert room(harness, name="low", kind="batch")[0] == 11
    assert room(harness, name="new", kind="batch", gang=True, replicas=4)[0] == 8
    assert room(harness, name="new", cpu=5)[0] == 0


def test_room_for_a_service_is_a_size_that_its_spread_allows():
    harness = Harness(machine("a", 1), machine("b", 10))
    harness.run(**job(replicas=2))
    (found,) = ask(harness, fit_jobs=[JobName("default", "web")]).fit
    assert (found.tasks, "their share of its replicas" in found.limit) == (1, True)
    for replicas, waiting in ((3, 0), (4, 1)):
        harness.handle(events.Scale(key("web"), replicas))
        assert len(harness.job().scheduling.waiting) == waiting
    assert room(harness, replicas=4, spread={"host": "prefer"})[0] == 7


def test_room_for_tasks_that_must_be_together_is_that_of_one_rack():
    assert room(racks(), kind="batch", together="require")[0] == 8


def test_room_ends_with_quota():
    harness = racks()
    harness.namespace(quota={"batch": {"cpu": 5}})
    tasks, limit = room(harness, kind="batch")
    assert (tasks, limit.startswith("web is over its namespace's batch quota")) == (5, True)


def test_the_machines_to_buy_clear_the_queue_and_none_is_superfluous():
    harness, gpu = racks(), {"name": "gpu", "cpu": 8, "memory": "64Gi", "gpus": 4}
    harness.run(**job("crunch", 2, kind="batch", replicas=30))
    harness.run("train", kind="batch", replicas=6, resources={"gpu": 1})
    harness.run(**job("huge", 100, kind="batch"))
    shopping = ask(harness, buy=[BIG, gpu]).buy
    assert {each.shape: each.count for each in shopping.machines} == {"big": 2, "gpu": 2}
    assert [each.name for each in shopping.unhelped] == ["huge"]
    for big, gpus, cleared in ((2, 2, True), (1, 2, False), (2, 1, False)):
        assert (ask(harness, add=[BIG | {"count": big}, gpu | {"count": gpus}]).pending_after == 1) is cleared
    assert [(each.shape, each.count) for each in ask(harness, buy=[]).buy.machines] == [("like-m0", 11)]
    assert [each.shape for each in ask(harness, lose=["rack == r0"], buy=[]).buy.machines] == ["like-m2"]
    assert ask(racks(), buy=[]).buy.machines == []


def test_a_policy_places_what_is_new_and_is_compared_on_all_the_work():
    harness = Harness(*(machine(f"m{n}") for n in range(4)), policy="round-robin")
    harness.run(**job(kind="batch", replicas=5))
    harness.finish(harness.live()[0])
    packings = [(each.policy, each.machines_used, each.pending) for each in ask(harness, policy="best-fit").packings]
    assert packings == [(None, 4, 0), ("round-robin", 4, 0), ("best-fit", 1, 0)]
    (new,) = ask(harness, policy="best-fit", run=[job("new", kind="batch", replicas=3)]).jobs
    assert len({each.machine for each in new.placed}) == 1


def secretive(word):
    check = {"command": ["check", word]}
    part = {"command": f"run {word}", "env": {"A": word}}
    return job(
        command=["serve", word],
        replicas=3,
        env={"A": word},
        files={"a.ini": word},
        secrets={"key": {"env": "KEY"}},
        artifacts={"app": {"url": f"https://example.org/{word}.jar?key={word}", "sha256": "0" * 64}},
        ports={"http": {}},
        health={"http": f"/?key={word}"},
        liveness=check,
        init=[part | {"name": "first"}],
        sidecars=[part | {"name": "beside", "ready": check}],
    )


def test_a_snapshot_holds_nothing_that_could_be_a_password_and_gives_the_same_answers(tmp_path):
    harness = racks()
    harness.handle(events.PutSecret(Secret("default", "key", b"hunter-sealed", is_text=True, set_at=0)))
    harness.run("image", command=None, image="app:1", args=["hunter0"])
    harness.run(**secretive("hunter1"))
    harness.obey()
    harness.run(**secretive("hunter2"))
    (starting,) = (each for each in harness.live() if each.version == 2)
    failure = Exit(1, End.FAILED, 1, "hunter3")
    harness.report(
        starting, attempt=2, last_exit=failure, health_fault="hunter4", preparation=Preparation(1, "hunter5")
    )
    harness.report(harness.job().assignments[starting.id], attempt=3, healthy=True)
    capture, context = harness.controller.capture(), ForkContext(Policies(), lambda: True)
    (path := tmp_path / "cell.snapshot").write_bytes(write_snapshot(hidden(capture)))
    assert b"hunter" not in zlib.decompress(path.read_bytes().partition(b"\n")[2])

    question = WhatIf(lose=["m0"], run=[secretive("hunter2") | {"replicas": 5}], fit=[job("new")], buy=[])
    saved = questions.what_if(read_snapshot(path), context, question, is_hidden=True)
    assert saved == questions.what_if(capture, context, question)
    assert [each.field for each in saved.jobs[0].differences] == ["replicas"]


def test_the_reason_that_an_update_failed_is_left_out():
    harness = racks()
    harness.run(update={"deadline": "1s"})
    harness.obey()
    harness.run(env={"V": "2"}, update={"deadline": "1s"})
    harness.report(harness.live()[-1], health_fault="hunter")
    harness.wait(5)
    capture = harness.controller.capture()
    assert "hunter" in capture.records.jobs[0].reversion.reason
    assert "hunter" not in repr(hidden(capture))


def test_a_snapshot_hides_the_hash_of_an_unchecked_url_and_still_knows_who_holds_it():
    harness = racks()
    harness.run(artifacts={"app": {"url": "https://example.org/a.jar?key=hunter", "sha256": "unchecked"}})
    [name] = harness.job().spec.assets.names()
    harness.handle(events.InventoryReported(Inventory("m0", (CachedAsset.nominal(name),))))
    records = hidden(harness.controller.capture()).records
    assert name not in repr(records)
    assert "hunter" not in repr(records)
    assert records.inventory[0].cached == (CachedAsset.nominal(*records.jobs[0].spec.assets.names()),)
