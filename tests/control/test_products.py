"""Namespaces that sell sizes: a catalogue, a sandbox, machines of their own."""

import pytest

from packhorse.model.event import RefusedError
from packhorse.model.job import Limits
from packhorse.model.machine import Driver
from packhorse.model.quantities import GIB
from tests.rigs.desk import Desk, machine

SHAPES = [{"cpu": 4, "memory": "8Gi"}, {"cpu": 1, "memory": "2Gi"}]


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        ({"resources": {"cpu": 0.5}}, "the smallest that holds it is {cpu: 1, memory: 2"),
        ({"resources": {"cpu": 8}}, "they are {cpu: 4"),
        ({"resources": SHAPES[1], "limits": {"cpu": 2}}, "limits are above its shape"),
    ],
)
def test_what_is_not_in_the_catalogue_is_refused(job, advice):
    desk = Desk(machine("a"))
    desk.namespace(shapes=SHAPES)
    with pytest.raises(RefusedError) as caught:
        desk.run(**job)
    assert advice in str(caught.value)


def test_a_shape_is_also_the_limit():
    desk = Desk(machine("a"))
    desk.namespace(shapes=SHAPES)
    desk.run(resources=SHAPES[1])
    assert desk.job().spec.limits == Limits(1000, 2 * GIB)


def test_a_required_sandbox_is_filled_in_and_cannot_be_left():
    desk = Desk(machine("plain", drivers=tuple(Driver)), machine("safe", drivers=tuple(Driver), runtimes=("runsc",)))
    desk.namespace(runtime="runsc")
    desk.run(image="app:1", replicas=2, spread={"host": "off"})
    assert (desk.homes(), desk.job().spec.container.runtime) == (["safe", "safe"], "runsc")
    for escape in ({}, {"image": "app:1", "container": {"runtime": "runc"}}):
        with pytest.raises(RefusedError, match="sandbox runsc"):
            desk.run("other", **escape)


def test_a_namespace_with_its_own_machines_uses_no_others_until_that_is_lifted():
    desk = Desk(machine("shared"), machine("own", dedicated_to="default"))
    desk.namespace(own_machines=True)
    desk.run(kind="batch", replicas=2, resources={"cpu": 4})
    assert (desk.homes(), "not dedicated to its namespace" in desk.view().task(1).reason) == (["own"], True)
    desk.namespace()
    assert desk.homes() == ["own", "shared"]
