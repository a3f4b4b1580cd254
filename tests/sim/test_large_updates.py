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
    result = update(300, {"startup": "20s"})
    assert (serving(result, 420), fewest_serving(result, 30), most_at_once(result)) == ([2] * 300, 300, 330)


def test_a_release_that_crashes_after_the_soak_has_reached_only_a_part_of_a_large_job():
    result = update(300, {"startup": "5s", "runtime": "90s", "exit_code": 1}, until="150s")
    assert 50 <= serving(result, 150).count(2) <= 120


def test_a_large_service_that_crashes_everywhere_comes_to_rest():
    fleet = [{"name": "m", "count": 60, "cpu": 16, "memory": "64Gi"}]
    crashing = run("0s", {"runtime": "1s", "exit_code": 1}, replicas=40, resources={"cpu": 0.5, "memory": "100Mi"})
    result = play(crashing, machines=fleet, until="5m")
    moves = [each["at"] for each in result["decisions"] if each["outcome"] == "placed"][40:]
    assert (len(moves), max(moves) < 60) == (20, True)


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
        ({"max_surge": "0.000001%"}, 11, 10),
    ],
)
def test_a_surge_in_percent_is_rounded_up_and_an_unavailability_down(settings, most, fewest):
    result = update(10, update=settings)
    assert (serving(result, 600), most_at_once(result), fewest_serving(result, 30)) == ([2] * 10, most, fewest)


def test_canaries_in_percent_are_rounded_up():
    assert serving(update(10, update={"canary": "15%", "promote": "manual"}), 300).count(2) == 2


@pytest.mark.parametrize(("replicas", "victims"), [(100, 1), (300, 3)])
def test_in_a_full_cell_the_default_surge_preempts_for_one_task_in_a_hundred(replicas, victims):
    size = {"resources": {"cpu": 0.5, "memory": "100Mi"}}
    job, full = size | {"replicas": replicas}, hosts("ab", cpu=replicas // 4 + 5, memory="64Gi")
    filler = run("0s", name="filler", kind="batch", replicas=20, **size)
    result = play(run("0s", command="v1", **job), filler, run("1m", command="v2", **job), machines=full, until="5m")
    spans = lives(result, "started", "ended", job="filler")
    fewest = min(sum(start <= at < (end or 1e9) for start, end in spans) for at in range(60, 300))
    assert (fewest, serving(result, 300).count(2)) == (20 - victims, replicas)


@pytest.mark.parametrize(("more", "down"), [({}, 3), ({"update": {"max_surge": 1}}, 1), ({"at_most_once": True}, 1)])
def test_with_no_room_for_a_surge_one_task_in_a_hundred_stops_first(more, down):
    result = update(300, machines=[{"name": "m", "count": 10, "cpu": 15, "memory": "64Gi"}], until="3m", **more)
    assert fewest_serving(result, 30) == 300 - down
    assert serving(result, 180).count(2) >= 10 * down
