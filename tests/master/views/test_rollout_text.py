from packhorse.master.views.rollout_text import rollout_text
from packhorse.model.viewer import SEES_ALL
from tests.rigs.harness import Harness, machine


def updating(cpu, **fields):
    harness = Harness(machine("a", cpu=cpu))
    harness.run(command="v1", replicas=2, resources={"cpu": 1}, **fields)
    harness.obey()
    harness.obey()
    harness.run(command="v2", replicas=2, resources={"cpu": 1}, **fields)
    return harness


def test_a_task_whose_replacement_is_healthy_is_not_counted_as_still_to_go():
    harness = updating(4)
    assert rollout_text(harness.cell, harness.job(), SEES_ALL).startswith("0 updated and healthy, 2 to go; task 0")
    harness.obey_once()
    harness.obey_once()
    assert rollout_text(harness.cell, harness.job(), SEES_ALL).startswith("1 updated and healthy, 1 to go")


def test_a_percentage_that_comes_to_no_task_is_named_as_what_holds_an_update_up():
    harness = updating(2, update={"max_unavailable": "10%"})
    text = rollout_text(harness.cell, harness.job(), SEES_ALL)
    assert "a replacement has no room" in text
    assert text.endswith("`max_unavailable` comes to 0, so no old task may stop first")
