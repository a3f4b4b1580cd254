"""Image pins, inventories and the release of volumes."""

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import Preparation
from packhorse.model.inventory import CachedAsset, Inventory, Layer, VolumeLabel
from packhorse.model.machine import Driver
from packhorse.model.quantities import GIB
from packhorse.store.sqlite import open_in_memory
from packhorse.store.store import Store
from tests.rigs.harness import Harness, key, machine

A, B = (f"docker.io/library/web@sha256:{digit * 64}" for digit in "ab")


@pytest.fixture
def harness():
    machines = (machine(name, drivers=tuple(Driver), disk_bytes=10 * GIB) for name in "abc")
    return Harness(*machines, store=Store(open_in_memory()))


def resolve(harness, assignment, pin):
    harness.report(assignment, preparation=Preparation(1, "", {"web:1": pin}))


def test_the_first_digest_reported_is_the_versions_on_every_machine_and_after_a_restart(harness):
    harness.run(image="web:1", replicas=2)
    harness.handle(events.Scale(key("web"), 3))
    harness.sent.clear()
    for assignment, pin in zip(harness.live(), ("docker.io/library/other@" + B[-71:], A, B), strict=True):
        resolve(harness, assignment, pin)
    assert {name: each.run[0].template.assets.pins["web:1"] for name, each in harness.sent} == dict.fromkeys("abc", A)
    harness.restart()
    harness.run(image="web:1", replicas=3)
    assert (harness.job().job.version, harness.job().current, harness.job().spec.pins) == (2, {1, 2}, {"web:1": A})
    harness.run(image="web:1", replicas=3, env={"NEW": "1"})
    assert harness.job().spec.pins == {}


def test_shared_layers_count_towards_image_locality(harness):
    base, top = Layer("base", GIB), Layer("top", GIB // 10)
    for name, layers in (("b", (base, Layer("old", 1))), ("c", (base, top))):
        harness.handle(
            events.InventoryReported(Inventory(name, (CachedAsset((f"docker.io/library/web:{name}",), layers),)))
        )
    harness.restart()
    harness.run(image="web:c", replicas=2)
    assert harness.homes() == ["c", "b"]


def test_images_and_logs_take_disk_from_new_tasks_until_they_go(harness):
    harness.handle(*(events.InventoryReported(Inventory(name, disk_bytes=6 * GIB)) for name in "abc"))
    harness.run(resources={"disk": "5Gi"})
    assert "not enough disk (needs 5Gi; the most free is 4Gi" in harness.view().task(0).reason
    harness.handle(events.InventoryReported(Inventory("b", disk_bytes=GIB)))
    assert harness.homes() == ["b"]


def test_a_volume_on_a_lost_machine_holds_its_task_until_released_and_is_kept_for_a_week_once_that_returns(harness):
    harness.run(volumes={"data": "data"})
    harness.obey()
    [first] = harness.live()
    with pytest.raises(events.RefusedError, match="is using its volume"):
        harness.handle(events.ReleaseVolumes(key("web"), 0))
    harness.silent.add(first.machine)
    harness.wait(400)
    assert harness.view().task(0).reason == f"its volume is on {first.machine}; {first.machine} is lost"
    harness.handle(events.ReleaseVolumes(key("web"), 0))
    assert harness.homes() not in ([], [first.machine])
    harness.restart()
    harness.handle(events.Connected(harness.cell.machines[first.machine].spec))
    harness.silent.clear()
    harness.wait(1)
    harness.seconds += 7 * 86_400 - 5
    harness.wait(1)
    assert not any(desired.discard for _, desired in harness.sent)
    harness.wait(5)
    assert dict(harness.sent)[first.machine].discard == [first.id]
    harness.handle(events.InventoryReported(Inventory(first.machine)))
    harness.restart()
    assert first.machine not in harness.cell.volumes


def holding(name, *labels):
    return events.InventoryReported(Inventory(name, volumes=tuple(each.id for each in labels), labels=labels))


def test_an_unknown_volume_is_kept_for_its_task(harness):
    harness.handle(holding("b", VolumeLabel(90, "default/web/0", ("data",))))
    harness.restart()
    harness.run(volumes={"data": "data"})
    assert (harness.homes(), harness.job().volumes[0].id) == (["b"], 90)


def test_a_new_leader_makes_no_volume_until_every_machine_has_said_what_it_holds(harness):
    harness.restart()
    harness.handle(events.TookOver("", {}), *(events.Connected(harness.cell.machines[name].spec) for name in "ac"))
    harness.run(volumes={"data": "data"})
    assert "until b can say whether" in harness.view().task(0).reason
    harness.handle(
        events.Connected(harness.cell.machines["b"].spec), holding("b", VolumeLabel(90, "default/web/0", ("data",)))
    )
    assert (harness.homes(), harness.job().volumes[0].id) == (["b"], 90)


def test_a_released_volume_can_be_given_to_another_task_of_its_namespace_and_of_no_other(harness):
    harness.run(volumes={"data": "data"})
    [first] = harness.live()
    harness.run("other", volumes={"logs": "logs"})
    harness.handle(events.Stop(key("web")), events.Stop(key("other")))
    harness.obey()
    harness.handle(events.ReleaseVolumes(key("web"), None), events.Remove(key("web")))
    with pytest.raises(events.NotFoundError):
        harness.handle(events.AttachVolume(first.id, key("team/web"), 0))
    with pytest.raises(events.RefusedError, match="has no volume named data"):
        harness.handle(events.AttachVolume(first.id, key("other"), 0))
    harness.handle(events.AttachVolume(first.id, key("rescue"), 0))
    harness.run("rescue", volumes={"data": "data"})
    [slot] = dict(harness.sent)[first.machine].run[0].assignments
    assert (slot.volume, slot.volume_owner) == (first.id, "default/web/0")
