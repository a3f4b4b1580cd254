"""An update's allowance grows with its job, and can be given in percent."""

import pytest

from tests.rigs.scenario import fewest_serving, hosts, lives, play, run, serving

FLEET = [{"name": "m", "count": 20, "cpu": 16, "memory": "64Gi"}]


def update(replicas, behave=None, machines=FLEET, until="10m", **fields):
    job = {"replicas": replicas, "resources": {"cpu": 0.5, "memory": "100Mi"}} | fields
    steps = (
        run("0s", {"startup": "5s"}, command="v1", **job),
        run("1m", behave or {"startup": "5s"}, command="v2", **job),
    )
    return play(*steps, machines=machines, until=until)


def most_at_once(result):
    spans = [(start, end or 1e9) for start, end in lives(result, "started", "ended")]
    return max(sum(start <= at < end for start, end in spans) for at in {start for start, _ in spans})


def test_the_default_surge_grows_with_the_job_once_the_version_has_lasted_and_nothing_is_ever_down():
    result = update(300)
    assert (serving(result, 240), fewest_serving(result, 30), most_at_once(result)) == ([2] * 300, 300, 330)


def test_a_release_that_crashes_after_some_seconds_reaches_few_tasks_of_a_large_job():
    result = update(300, {"startup": "5s", "runtime": "15s", "exit_code": 1}, until="20m")
    assert (serving(result, 1200).count(2), len(serving(result, 1200))) == (0, 300)
    assert fewest_serving(result, 30) >= 270


@pytest.mark.parametrize(
    ("settings", "most", "fewest"),
    [
        ({"max_surge": "25%"}, 13, 10),
        ({"max_surge": 0, "max_unavailable": "35%"}, 10, 7),
        ({"max_surge": "100%"}, 20, 10),
    ],
)
def test_a_surge_in_percent_is_rounded_up_and_an_unavailability_down(settings, most, fewest):
    result = update(10, update=settings)
    assert (serving(result, 600), most_at_once(result), fewest_serving(result, 30)) == ([2] * 10, most, fewest)


def test_canaries_in_percent_are_rounded_up():
    assert serving(update(10, update={"canary": "15%", "promote": "manual"}), 300).count(2) == 2


def test_the_default_surge_preempts_for_only_one_task():
    full = hosts("ab", cpu=30)
    filler = run("0s", name="filler", kind="batch", replicas=20, resources={"cpu": 0.5, "memory": "100Mi"})
    job = {"replicas": 100, "resources": {"cpu": 0.5, "memory": "100Mi"}}
    result = play(run("0s", command="v1", **job), filler, run("1m", command="v2", **job), machines=full, until="2m")
    assert sum(ended is not None for (ended,) in lives(result, "ended", job="filler")) <= 1
