import pytest
from msgspec import structs

from packhorse.model.attempt import End, Phase
from packhorse.model.order import AssignmentInfo, Desired, Order, Template
from packhorse.supervisor.environment import arguments, variables
from packhorse.supervisor.local_assignment import Checked, Exited, LocalAssignment, Started, Verb
from packhorse.supervisor.supervisor import StaleOrderError, Supervisor
from tests.rigs.harness import job_spec, machine


def order(number=1, **fields):
    spec = job_spec(**fields)
    return Order(
        Template.of(spec, 1), [AssignmentInfo(number, 0, (), tuple(range(5000, 5000 + len(spec.ports))), 1, 0)]
    )


class Story:
    def __init__(self, **fields):
        self.supervisor, self.now = Supervisor(machine("a")), 0.0
        assert self.told(run=[order(**fields)]) == [Verb.START]
        self.saw(Started(1, 1, pid=42))

    def step(self):
        return [action.verb for action in self.supervisor.step(self.now).actions]

    def told(self, whole=False, **parts):
        self.supervisor.apply_order(Desired(whole, 1, 1, **parts), self.now)
        return self.step()

    def saw(self, observation):
        self.supervisor.observe(observation, self.now)
        return self.step()

    def sleep_until_needed(self):
        self.now = self.supervisor.next_step_s(self.now)
        return self.step()

    @property
    def progress(self):
        return self.supervisor.assignments[1].progress


def test_a_service_is_restarted_after_ever_longer_pauses_until_it_stays_up():
    story, pauses = Story(), []
    for attempt in range(1, 11):
        story.now += 100 * (attempt == 10)
        story.saw(Exited(1, attempt, 0))
        ended = story.now
        assert story.sleep_until_needed() == [Verb.START]
        pauses.append(story.now - ended)
        story.saw(Started(1, attempt + 1, pid=42))
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60, 0.5]


def test_a_batch_task_is_retried_and_then_fails_with_its_code():
    story = Story(kind="batch", retries=1)
    story.saw(Exited(1, 1, 3))
    story.sleep_until_needed()
    assert story.saw(Exited(1, 2, 4)) == [Verb.CLEAN_UP]
    assert (story.progress.phase, story.progress.last_exit.end, story.progress.last_exit.code) == ("ended", "failed", 4)


def test_a_reboot_costs_no_retry():
    story = Story(kind="batch")
    story.saw(Exited(1, 1, None))
    assert (story.sleep_until_needed(), story.progress.failures) == ([Verb.START], 0)


def test_stopping_is_sigterm_then_the_grace_then_sigkill():
    story = Story(stop_grace="7s")
    assert story.told(stop=[1]) == [Verb.TERMINATE]
    assert (story.sleep_until_needed(), story.now) == ([Verb.KILL], 7)
    assert story.saw(Exited(1, 1, 137)) == [Verb.CLEAN_UP]
    assert story.progress.last_exit.end == "stopped"
    assert story.told(forget=[1]) == [Verb.FORGET]


def test_passing_max_runtime_is_a_failure_even_with_a_clean_exit():
    story = Story(kind="batch", max_runtime="1m")
    assert (story.sleep_until_needed(), story.now) == ([Verb.TERMINATE], 60)
    story.saw(Exited(1, 1, 0))
    assert (story.progress.last_exit.end, story.progress.last_exit.detail) == (
        "failed",
        "ran longer than its max_runtime of 1m",
    )


def test_a_task_that_ended_in_time_while_the_agent_was_away_has_not_overrun():
    story = Story(kind="batch", max_runtime="5s")
    story.supervisor, story.now = Supervisor(machine("a"), story.supervisor.assignments.values()), 60
    assert story.step() == [Verb.START]
    story.saw(Exited(1, 1, 0))
    assert story.progress.last_exit.end == "succeeded"


def test_a_repeated_order_starts_nothing_and_an_omission_stops():
    story = Story()
    assert story.told(whole=True, run=[order()]) == []
    assert story.told(whole=True) == [Verb.TERMINATE]


@pytest.mark.parametrize("fields", [{"resources": {"memory": "5Gi"}}, {"ports": {"http": {}}}])
def test_nothing_starts_until_it_fits_beside_what_is_leaving(fields):
    story = Story(**fields)
    assert story.told(whole=True, run=[order(2, **fields)]) == [Verb.TERMINATE]
    assert story.saw(Exited(1, 1, 143)) == [Verb.CLEAN_UP, Verb.START]


def test_an_order_from_a_deposed_master_is_refused():
    supervisor = Supervisor(machine("a"), fence=(2, 5))
    with pytest.raises(StaleOrderError):
        supervisor.apply_order(Desired(True, 1, 900, run=[order()]), 0)
    assert not supervisor.assignments


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            ["serve", "-p=${PORT_HTTP}", "${URL}", "${NOPE}", "$${URL}"],
            ["serve", "-p=5000", "x:5000; rm", "${NOPE}", "${URL}"],
        ),
        (["bash", "-ec", 'echo "${URL}"', "${URL}"], ["bash", "-ec", 'echo "${URL}"', "x:5000; rm"]),
        ("echo ${URL}", ["/bin/sh", "-c", "echo ${URL}"]),
    ],
)
def test_variables_are_expanded_in_arguments_but_never_into_a_script(command, expected):
    given = order(command=command, ports={"http": {}}, env={"URL": "x:${PORT_HTTP}; rm"})
    assignment = LocalAssignment(template=given.template, info=given.assignments[0], progress=Story().progress)
    assert (
        arguments(given.template.command, variables(assignment, given.template.parts[-1], "a", "10.0.0.1", {}))
        == expected
    )


def revised(story, **fields):
    """The same assignment, as the master sends it again after a change."""
    changed = order(**fields)
    return story.told(run=[Order(structs.replace(changed.template, sets_settings=True), changed.assignments)])


def check_until(story, verb, until_s, fault="refused"):
    """Answer each check so. Returns the first other thing that the supervisor does."""
    verbs = [verb] if story.now == 0 else []
    while verbs == [verb] or (not verbs and story.supervisor.next_step_s(story.now) <= until_s):
        verbs = story.saw(Checked(1, 1, verb, fault)) if verbs else story.sleep_until_needed()
    return verbs


def test_failures_of_a_liveness_check_count_only_once_its_startup_is_over():
    story = Story(liveness={"command": "x", "startup": "30s", "interval": "10s", "failures": 12})
    assert check_until(story, Verb.CHECK_LIVENESS, 1000) == [Verb.TERMINATE]
    assert 30 + 11 * 10 <= story.now <= 30 + 12 * 10


def test_a_changed_check_that_fails_is_reported_before_it_does_any_harm():
    story = Story()
    story.sleep_until_needed()
    assert revised(story, health={"command": "typo", "startup": "0s"}) == [Verb.CHECK_HEALTH]
    story.saw(Checked(1, 1, Verb.CHECK_HEALTH, "refused"))
    check_until(story, Verb.CHECK_HEALTH, 10)
    assert (story.progress.healthy, story.progress.new_check_fault) == (True, "refused")
    revised(story)
    assert (story.progress.healthy, story.progress.new_check_fault) == (True, "")


@pytest.mark.parametrize(("fields", "phase"), [({"at_most_once": True}, Phase.ENDED), ({}, Phase.STARTING)])
def test_a_batch_task_whose_end_nobody_saw_runs_again_unless_it_is_at_most_once(fields, phase):
    story = Story(kind="batch", **fields)
    story.saw(Exited(1, 1, None, detail="its keeper was killed", unobserved=True))
    assert story.progress.phase is phase
    assert story.progress.last_exit.detail.startswith("result unknown") is bool(fields)


@pytest.mark.parametrize(("streak", "end"), [(0, End.LOST), (9, End.FAILED)])
def test_a_failure_to_set_a_task_up_spends_no_retry_until_it_has_happened_everywhere(streak, end):
    story = Story(kind="batch")
    story.supervisor.assignments[1].progress = structs.replace(story.progress, streak=streak)
    story.saw(Exited(1, 1, None, detail="no space left", displaced=True))
    assert (story.progress.last_exit.end, story.progress.failures) == (end, end is End.FAILED)
