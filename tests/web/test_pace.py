"""How often pages ask while the master is busy. The page's clock stands still until a test moves it."""

import time

import pytest

COUNT_STEPS = """async ({ options, status }) => {
  const [{ Live }, { ApiError }] = await Promise.all([import("/static/live.js"), import("/static/api.js")]);
  [window.live, window.steps] = [new Live(), 0];
  const step = async () => {
    window.steps++;
    if (status) throw new ApiError(status, "no leader");
  };
  window.live.repeat(step, () => {}, options);
}"""


def as_if_busy(route):
    reply = route.fetch()
    route.fulfill(response=reply, headers=reply.headers | {"Packhorse-Busy": "1"})


def call(page, expression):
    page.evaluate(f"import('/static/api.js').then((api) => api.{expression})")


def steps_in_21_s(page, status=None, **options):
    page.evaluate(COUNT_STEPS, {"options": options, "status": status})
    page.clock.run_for(21_000)
    return page.evaluate("window.live.end(), window.steps")


@pytest.fixture
def page(visit):
    """Asks nothing by itself, and has last heard that the master is busy."""
    page = visit(at="submit")
    page.reload()  # a late reply to the first page would say that it is not
    page.get_by_role("textbox", name="Job file").wait_for()
    page.clock.pause_at(time.time() + 60)
    page.route("**/v1/**", as_if_busy)
    call(page, "get('/v1/jobs')")
    return page


def test_a_part_asks_a_fifth_as_often_unless_it_must_keep_up_or_is_cut_off(page):
    assert steps_in_21_s(page) == 3
    assert steps_in_21_s(page, yields=False) == 11
    assert steps_in_21_s(page, status=503) == 11


def test_someone_who_has_acted_sees_the_effect_at_the_usual_pace_for_a_while(page):
    call(page, "post('/v1/check', { text: '{name: a, command: b}' })")
    assert steps_in_21_s(page) == 11
    page.clock.run_for(10_000)
    assert steps_in_21_s(page) == 3


def test_a_master_that_is_gone_is_no_longer_busy(page):
    page.evaluate("void (window.fetch = () => Promise.reject(new TypeError()))")
    call(page, "get('/v1/jobs').catch(() => {})")
    assert steps_in_21_s(page) == 11
