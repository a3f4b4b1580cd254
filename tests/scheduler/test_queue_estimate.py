from packhorse.master.views.why import explain_now
from tests.rigs.harness import Harness, machine


def outlook(harness, name):
    answer = explain_now(harness.view(name), None)
    return answer.queue_position, answer.estimated_start and round(answer.estimated_start.timestamp() - 1e9)


def test_each_waiting_job_is_told_its_place_and_when_it_should_start():
    harness, timed = Harness(machine("a")), {"kind": "batch", "stop_grace": "0s"}
    harness.run("running", replicas=4, resources={"cpu": 1}, max_runtime="10m", **timed)
    harness.run("never", resources={"cpu": 5}, **timed)
    harness.run("second", resources={"cpu": 4}, max_runtime="5m", **timed)
    harness.run("first", resources={"cpu": 3}, max_runtime="1m", priority=105, **timed)
    harness.run("third", resources={"cpu": 4}, **timed)
    harness.run("fourth", resources={"cpu": 1}, **timed)
    names = "running", "never", "first", "second", "third", "fourth"
    assert [outlook(harness, name) for name in names] == [
        (None, None),
        (None, None),
        (1, 600),
        (2, 660),
        (3, 960),
        (4, None),
    ]


def test_a_job_that_a_budget_holds_up_is_told_when_the_window_reopens():
    harness = Harness(machine("a"))
    harness.run("low", kind="batch", replicas=4, resources={"cpu": 1})
    harness.run(replicas=2, resources={"cpu": 1})
    assert outlook(harness, "web") == (1, 300)
