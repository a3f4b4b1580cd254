"""Pins, holdings and the release of volumes."""

import pytest

from packhorse.model import event as events
from packhorse.model.attempt import Preparation
from packhorse.model.inventory import CachedAsset, Inventory, Layer, VolumeLabel
from packhorse.model.machine import Driver
from packhorse.model.quantities import GIB
from packhorse.store.sqlite import open_in_memory
from packhorse.store.store import Store
from tests.rigs.desk import Desk, key, machine

A, B = (f"docker.io/library/web@sha256:{digit * 64}" for digit in "ab")


@pytest.fixture
def desk():
    machines = (machine(name, drivers=tuple(Driver), disk_bytes=10 * GIB) for name in "abc")
    return Desk(*machines, store=Store(open_in_memory()))


def resolve(desk, assignment, pin):
    desk.report(assignment, preparation=Preparation(1, "", {"web:1": pin}))


def test_the_first_digest_reported_is_the_versions_on_every_machine_and_after_a_restart(desk):
    desk.run(image="web:1", replicas=2)
    desk.handle(events.Scale(key("web"), 3))
    desk.sent.clear()
    for assignment, pin in zip(desk.live(), ("docker.io/library/other@" + B[-71:], A, B), strict=True):
        resolve(desk, assignment, pin)
    assert {name: each.run[0].template.assets.pins["web:1"] for name, each in desk.sent} == dict.fromkeys("abc", A)
    desk.restart()
    desk.run(image="web:1", replicas=3)
    assert (desk.job().job.version, desk.job().current, desk.job().spec.pins) == (2, {1, 2}, {"web:1": A})
    desk.run(image="web:1", replicas=3, env={"NEW": "1"})
    assert desk.job().spec.pins == {}


def test_shared_layers_count_towards_warmth(desk):
    base, top = Layer("base", GIB), Layer("top", GIB // 10)
    for name, layers in (("b", (base, Layer("old", 1))), ("c", (base, top))):
        desk.handle(
            events.InventoryReported(Inventory(name, (CachedAsset((f"docker.io/library/web:{name}",), layers),)))
        )
    desk.restart()
    desk.run(image="web:c", replicas=2)
    assert desk.homes() == ["c", "b"]


def test_images_and_logs_take_disk_from_new_tasks_until_they_go(desk):
    desk.handle(*(events.InventoryReported(Inventory(name, disk_bytes=6 * GIB)) for name in "abc"))
    desk.run(resources={"disk": "5Gi"})
    assert "not enough disk (needs 5Gi; the most free is 4Gi" in desk.view().task(0).reason
    desk.handle(events.InventoryReported(Inventory("b", disk_bytes=GIB)))
    assert desk.homes() == ["b"]


def test_a_volume_on_a_lost_machine_holds_its_task_until_released_and_is_kept_for_a_week_once_that_returns(desk):
    desk.run(volumes={"data": "data"})
    desk.obey()
    [first] = desk.live()
    with pytest.raises(events.RefusedError, match="is using its volume"):
        desk.handle(events.ReleaseVolumes(key("web"), 0))
    desk.silent.add(first.machine)
    desk.wait(400)
    assert desk.view().task(0).reason == f"its volume is on {first.machine}; {first.machine} is lost"
    desk.handle(events.ReleaseVolumes(key("web"), 0))
    assert desk.homes() not in ([], [first.machine])
    desk.restart()
    desk.handle(events.Connected(desk.cell.machines[first.machine].spec))
    desk.silent.clear()
    desk.wait(1)
    desk.seconds += 7 * 86_400 - 5
    desk.wait(1)
    assert not any(desired.discard for _, desired in desk.sent)
    desk.wait(5)
    assert dict(desk.sent)[first.machine].discard == [first.id]
    desk.handle(events.InventoryReported(Inventory(first.machine)))
    desk.restart()
    assert first.machine not in desk.cell.volumes


def holding(name, *labels):
    return events.InventoryReported(Inventory(name, volumes=tuple(each.id for each in labels), labels=labels))


def test_an_unknown_volume_is_kept_for_its_task(desk):
    desk.handle(holding("b", VolumeLabel(90, "default/web/0", ("data",))))
    desk.restart()
    desk.run(volumes={"data": "data"})
    assert (desk.homes(), desk.job().volumes[0].id) == (["b"], 90)


def test_a_new_leader_makes_no_volume_until_every_machine_has_said_what_it_holds(desk):
    desk.restart()
    desk.handle(events.TookOver("", {}), *(events.Connected(desk.cell.machines[name].spec) for name in "ac"))
    desk.run(volumes={"data": "data"})
    assert "until b can say whether" in desk.view().task(0).reason
    desk.handle(
        events.Connected(desk.cell.machines["b"].spec), holding("b", VolumeLabel(90, "default/web/0", ("data",)))
    )
    assert (desk.homes(), desk.job().volumes[0].id) == (["b"], 90)


def test_a_released_volume_can_be_given_to_another_task_of_its_namespace_and_of_no_other(desk):
    desk.run(volumes={"data": "data"})
    [first] = desk.live()
    desk.run("other", volumes={"logs": "logs"})
    desk.handle(events.Stop(key("web")), events.Stop(key("other")))
    desk.obey()
    desk.handle(events.ReleaseVolumes(key("web"), None), events.Remove(key("web")))
    with pytest.raises(events.NotFoundError):
        desk.handle(events.AttachVolume(first.id, key("team/web"), 0))
    with pytest.raises(events.RefusedError, match="has no volume named data"):
        desk.handle(events.AttachVolume(first.id, key("other"), 0))
    desk.handle(events.AttachVolume(first.id, key("rescue"), 0))
    desk.run("rescue", volumes={"data": "data"})
    [slot] = dict(desk.sent)[first.machine].run[0].assignments
    assert (slot.volume, slot.volume_owner) == (first.id, "default/web/0")
