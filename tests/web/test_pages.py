"""Every page and action, in a real browser against a real cell."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from packhorse import __version__
from tests.rigs.real import until

MARKUP = "<img src=x onerror=alert(1)>"
LATER = "until [ -e go ]; do sleep 0.1; done; echo later; exec sleep 600"
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
QUICK = {"stop_delay": "0s", "update": {"soak": "0s"}}


@pytest.fixture(scope="module")
def busy(cell):
    cell.client.create_namespace("team", {"grants": "process", "quota": {"production": {"cpu": 4}}})
    says = {"command": 'echo "$SAYS"; exec sleep 600'}
    cell.client.submit(
        {"name": "shown", "namespace": "team", "replicas": 2, "env": {"SAYS": MARKUP}, "labels": {"a": MARKUP}} | says,
        {"name": "huge", "namespace": "team", "kind": "batch", "command": "x", "resources": {"cpu": 99}},
        {"name": "trainer", "command": "exec sleep 600", "resources": {"gpu": 0.5}, "constraints": "machine == m1"},
    )
    cell.client.wait("shown", namespace="team", timeout_s=60)
    return cell.client.create_token("reader", "viewer", namespaces=None).token


def region(page, name):
    return page.get_by_role("region", name=name)


def confirm(page, verb, *effects):
    dialog = page.get_by_role("dialog")
    for each in effects:
        expect(dialog).to_contain_text(each)
    dialog.get_by_role("button", name=verb, exact=True).click()
    expect(dialog).to_have_count(0)


def place(page):
    """How far it is scrolled, once its parts have loaded and been laid out."""
    expect(page.locator(".card").first).to_be_visible()
    expect(page.get_by_text("Loading…")).to_have_count(0)
    page.evaluate(TWO_FRAMES)
    return page.evaluate("scrollY")


def scroll(page, top):
    page.evaluate("(top) => scrollTo(0, top)", top)
    until(lambda: page.evaluate("history.state?.top") == top)


def test_a_jobs_page_shows_who_can_reach_it(visit, cell):
    job = {"name": "routed", "command": "x", "replicas": 0, "ports": {"http": {}}}
    cell.client.submit(job | {"routes": {"host": "shop.example.test", "tls": True}, "allow": {"namespaces": "billing"}})
    page = visit(at="jobs/default/routed")
    expect(region(page, "Routes and access").get_by_role("row").last).to_have_text(
        re.compile(r"https://shop\.example\.test/\s*http\s*0 endpoints")
    )
    expect(region(page, "Routes and access")).to_contain_text("Its ports are open to billing.")
    cell.client.submit(job)
    expect(region(page, "Routes and access")).to_have_count(0)
    page.go("jobs")
    cell.stop("routed")
    cell.client.remove("routed")


@pytest.mark.parametrize("role", ["administrator", "viewer"])
def test_a_tour_of_every_page(visit, busy, role):
    is_viewer = role == "viewer"
    page = visit(busy if is_viewer else None, color_scheme="dark" if is_viewer else "light")
    expect(region(page, "Queue")).to_contain_text("not enough CPU")
    expect(region(page, "Capacity")).to_contain_text("capacity 16 cores")
    expect(region(page, "Machines saved")).to_contain_text("2 machines")
    expect(region(page, "Compliance")).to_contain_text("The goal is 99.9%. Headroom is at its normal size.")
    page.get_by_role("button", name="GPU").click()
    page.get_by_role("application").press("ArrowRight")
    expect(region(page, "Machines").first).to_contain_text("m1 · zone a · rack r1 · GPU allocated 25%")
    expect(page.locator(".pointed")).to_be_visible()

    page.keyboard.press("Enter")
    expect(region(page, "GPUs")).to_contain_text("trainer/0 50%")
    expect(
        region(page, "Occupancy").get_by_role("link", name=re.compile("trainer.0, version 1.* to now"))
    ).to_be_visible()
    expect(page.get_by_role("button", name="Drain")).to_have_count(0 if is_viewer else 1)

    region(page, "Tasks").get_by_role("link", name="team/shown").click()
    expect(region(page, "Why").get_by_role("listitem").last).to_contain_text("chosen by score: m1")
    expect(region(page, "Spread over zones")).to_contain_text("a1 of 1 healthyb1 of 1 healthy")
    expect(region(page, "Use against request")).to_contain_text("Requested0.1 cores")
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    expect(region(page, "Versions")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    expect(page.get_by_role("button", name="Stop")).to_have_count(0 if is_viewer else 1)

    region(page, "Tasks").get_by_role("link", name="shown/").last.press("Enter")
    expect(region(page, "Why")).to_contain_text("shown/1 is running")
    expect(region(page, "Tasks").get_by_role("link", name="shown/1")).to_be_focused()
    page.get_by_label("State").select_option("failed")
    expect(region(page, "Tasks")).to_contain_text("No task is failed.")

    page.get_by_role("link", name="team", exact=True).click()
    expect(region(page, "Quota")).to_contain_text("0.2 of 4")
    expect(region(page, "Preemption budget")).to_contain_text("0% of 15%")
    expect(region(page, "Metered use")).to_contain_text("on demand")
    region(page, "Jobs").get_by_role("link", name="huge").click()
    expect(region(page, "Why").get_by_role("listitem")).to_contain_text(
        ["2machines considered", "2 removed: not enough CPU"]
    )

    for title, text in (("Namespaces", "team"), ("Machines", "m2"), ("Jobs", "trainer"), ("Decisions", "placed")):
        page.get_by_role("navigation").get_by_role("link", name=title).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        expect(page.get_by_role("table")).to_contain_text(text)
    page.get_by_label("Namespace").fill("team")
    page.get_by_label("Outcome").select_option("pending")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_contain_text(["team/huge/0"])
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("link", name="Submit")).to_have_count(0 if is_viewer else 1)


def test_no_page_is_wider_than_a_phone(visit, busy):
    page = visit(viewport={"width": 360, "height": 700})
    for at in ("", "jobs", "jobs/team/shown", "machines", "machines/m1", "namespaces/team", "decisions", "submit"):
        page.go(at)
        expect(page.locator(".card").first).to_be_visible()
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, at


@pytest.mark.parametrize(
    ("width", "start", "elsewhere"),
    [(360, "jobs/team/shown", "namespaces/team"), (1280, "", "submit"), (360, "decisions", "decisions?job=absent")],
)
def test_back_returns_to_where_the_reader_was(visit, busy, width, start, elsewhere):
    page = visit(at=start, viewport={"width": width, "height": 300})
    assert place(page) == 0
    scroll(page, 250)
    page.go(elsewhere)
    until(lambda: place(page) == 0)
    scroll(page, 50)
    page.go_back()
    until(lambda: place(page) > 50)
    assert place(page) == 250


def test_a_filter_that_matches_no_task_says_so_on_every_card(visit, busy):
    page = visit(at="jobs/team/shown")
    for state in ("failed", "stopped"):
        page.get_by_label("State").select_option(state)
        for card in ("Tasks", "Why", "Output"):
            expect(region(page, card)).to_contain_text(f"No task is {state}.")


def test_what_tells_the_time_moves_on_though_the_master_has_no_news(visit, busy):
    page = visit(timezone_id="UTC")
    expect(queue := region(page, "Queue")).to_contain_text("team/huge")
    page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=3, hours=1))
    expect(queue).to_contain_text("3 d")

    page.go("decisions?namespace=team&job=shown&outcome=placed")
    made = datetime.fromisoformat((shown := page.locator("time").first).get_attribute("datetime"))
    page.clock.set_fixed_time(made)
    expect(shown).to_have_text(f"{made:%H:%M:%S}")
    page.clock.set_fixed_time(made + timedelta(days=1))
    expect(shown).to_have_text(f"{made:%b} {made.day}, {made:%H:%M:%S}")


def test_a_log_stays_at_its_end_when_the_window_narrows_unless_the_reader_has_left_it(visit, cell):
    cell.client.submit({"name": "wordy", "command": "seq -f '%080g' 100; exec sleep 600"} | QUICK)
    page = visit(at="jobs/default/wordy")
    expect(log := page.get_by_role("log")).to_contain_text("0100")
    gap = "(view) => view.scrollHeight - view.scrollTop - view.clientHeight"
    page.set_viewport_size({"width": 360, "height": 700})
    until(lambda: log.evaluate(gap) < 30)
    log.evaluate("(view) => { view.style.width = '150px'; view.dispatchEvent(new Event('scroll')); }")  # a late one
    until(lambda: log.evaluate(gap) < 30)
    log.evaluate("(view) => { view.style.width = ''; }")
    page.evaluate(TWO_FRAMES)

    log.evaluate("(view) => new Promise((done) => { view.onscrollend = () => done(); view.scrollTop = 0; })")
    page.set_viewport_size({"width": 500, "height": 700})
    page.evaluate(TWO_FRAMES)
    assert log.evaluate("(view) => view.scrollTop") == 0
    cell.stop("wordy")


def test_a_jobs_life_with_each_effect_shown_first(visit, cell):
    page = visit(at="submit")
    text = f"name: life\ncommand: echo up; {LATER}\nstop_delay: 0s\n"
    page.get_by_label("Job file").fill(text + "replicsa: 2")
    page.get_by_role("button", name="Plan").click()
    expect(page.get_by_text("line 4: unknown field; did you mean `replicas`?")).to_be_visible()
    page.get_by_label("Job file").fill(text)
    page.get_by_role("button", name="Plan").click()
    expect(page.get_by_role("dialog")).to_contain_text("task 0 starts on m")
    assert "life" not in [each.name for each in cell.client.jobs()]
    confirm(page, "Submit")
    expect(page.get_by_role("log")).to_have_text("up\n")
    cell.release("life")
    expect(page.get_by_role("log")).to_have_text("up\nlater\n")

    page.get_by_role("button", name="Scale").press("Enter")
    page.keyboard.type("2")
    confirm(page, "Scale", "replicas: 1 → 2", "task 1 starts on m")
    assert not cell.client.wait("life", timeout_s=60).failed

    canary = {"update": {"canary": 1, "promote": "manual", "soak": "0s"}, "stop_delay": "0s"}
    cell.client.submit({"name": "life", "replicas": 2, "command": "exec sleep 601"} | canary)
    expect(region(page, "Rollout")).to_contain_text("1 of 2 healthy on version 3")
    page.get_by_role("button", name="Promote").click()
    expect(page.get_by_role("dialog")).to_contain_text("Promote version 3 of life")
    cell.client.submit({"name": "life", "replicas": 2, "priority": 201, "command": "exec sleep 601"} | canary)
    page.get_by_role("dialog").get_by_role("button", name="Promote").click()
    expect(page.get_by_role("dialog")).to_contain_text("life has changed to version 4 meanwhile")
    assert "409" in page.errors.pop()
    page.keyboard.press("Escape")
    expect(region(page, "Rollout")).to_contain_text("healthy on version 4")
    page.get_by_role("button", name="Promote").click()
    confirm(page, "Promote", "task 1 leaves m")
    until(lambda: cell.client.summary("life").healthy == 2)

    page.get_by_role("button", name="Roll back to 2").click()
    confirm(page, "Roll back", '"exec sleep 601" → "echo up')
    assert cell.client.status("life").spec["command"].startswith("echo up")

    page.get_by_role("button", name="Stop").click()
    page.keyboard.press("Escape")
    assert cell.client.summary("life").state not in ("stopping", "stopped")
    page.get_by_role("button", name="Stop").click()
    confirm(page, "Stop", "task 0 leaves m")
    expect(page.get_by_role("heading", level=1)).to_have_text("life stopped")


def test_a_drain(visit, cell):
    cell.client.submit({"name": "mover", "command": "exec sleep 600", "preferences": "machine == m2"} | QUICK)
    cell.client.wait("mover", timeout_s=60)
    page = visit(at="machines/m2")
    expect(page.get_by_text(f"agent {__version__}")).to_be_visible()
    page.get_by_role("button", name="Drain").click()
    expect(page.get_by_role("dialog")).to_contain_text("task 0 starts on m1")
    assert not cell.client.machines("m2")[0].draining
    confirm(page, "Drain")
    expect(page.get_by_role("heading", level=1)).to_contain_text("draining")
    page.get_by_role("button", name="Reopen").click()
    confirm(page, "Reopen", "take new tasks again")
    assert not cell.client.machines("m2")[0].draining


def test_a_released_volume_is_listed_with_the_time_for_which_it_is_kept(visit, cell):
    cell.run_batch("keeps", "true", volumes={"data": "data"})
    cell.client.release_volumes("keeps")
    row = region(visit(at="namespaces/default"), "Volumes").get_by_role("row").filter(has_text="keeps/0")
    expect(row).to_contain_text(re.compile(r"data.*released.*\d\d:\d\d"))


def test_a_restart_is_planned_first_and_then_shown_as_a_trial(visit, cell):
    cell.client.submit({"name": "again", "command": "exec sleep 600"} | QUICK)
    cell.client.wait("again", timeout_s=60)
    page = visit(at="jobs/default/again")
    page.get_by_role("button", name="Restart").click()
    confirm(page, "Restart", "task 0 starts on")
    expect(region(page, "Versions")).to_contain_text("on trial")
    cell.stop("again")
