"""Namespaces that sell sizes: a catalogue, a sandbox, machines of their own."""

import pytest

from packhorse.model.event import RefusedError
from packhorse.model.job import Limits
from packhorse.model.machine import Driver
from packhorse.model.quantities import GIB
from tests.rigs.harness import Harness, machine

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
    harness = Harness(machine("a"))
    harness.namespace(shapes=SHAPES)
    with pytest.raises(RefusedError) as caught:
        harness.run(**job)
    assert advice in str(caught.value)


def test_a_shape_is_also_the_limit():
    harness = Harness(machine("a"))
    harness.namespace(shapes=SHAPES)
    harness.run(resources=SHAPES[1])
    assert harness.job().spec.limits == Limits(1000, 2 * GIB)


def test_a_required_sandbox_is_filled_in_and_cannot_be_left():
    harness = Harness(
        machine("plain", drivers=tuple(Driver)), machine("safe", drivers=tuple(Driver), runtimes=("runsc",))
    )
    harness.namespace(runtime="runsc")
    harness.run(image="app:1", replicas=2, spread={"host": "off"})
    assert (harness.homes(), harness.job().spec.container.runtime) == (["safe", "safe"], "runsc")
    for escape in ({}, {"image": "app:1", "container": {"runtime": "runc"}}):
        with pytest.raises(RefusedError, match="sandbox runsc"):
            harness.run("other", **escape)


def test_a_namespace_with_its_own_machines_uses_no_others_until_that_is_lifted():
    harness = Harness(machine("shared"), machine("own", dedicated_to="default"))
    harness.namespace(own_machines=True)
    harness.run(kind="batch", replicas=2, resources={"cpu": 4})
    assert (harness.homes(), "not dedicated to its namespace" in harness.view().task(1).reason) == (["own"], True)
    harness.namespace()
    assert harness.homes() == ["own", "shared"]
