from functools import partial

import pytest
from playwright.sync_api import expect

from benchmarks import browser as chromium
from packhorse.client import Client
from tests.rigs.real import RealCell, need

expect.set_options(timeout=30_000)


def go(page, at):
    page.goto(f"{page.origin}#/{at}")
    expect(page.get_by_role("main")).to_have_attribute("data-path", at.partition("?")[0])


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, which other modules' tests must not find."""
    need(chromium.program(), "Chromium")
    with chromium.chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def cell(tmp_path_factory):
    """Its machines have ports of their own, so it can run beside the other tests' cells."""
    with RealCell(tmp_path_factory.mktemp("dashboard")) as cell:
        cell.start_master("--http", "127.0.0.1:0")
        for name, zone, ports in (("m1", "a", "18000-18099"), ("m2", "b", "18100-18199")):
            cell.start_agents(name, arguments=("--zone", zone, "--rack", "r1", "--gpus", "2", "--ports", ports))
        yield cell


@pytest.fixture
def visit(browser, cell):
    """Opens the dashboard for a token. The test fails if the console has an error that it did not take away."""
    contexts, errors = [], []

    def open_page(token=None, at="", **options):
        contexts.append(context := browser.new_context(**options))
        page = context.new_page()
        page.errors = errors
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        with Client(cell.url, token or cell.token, cell.home / "ca.pem") as client:
            page.link = client.sign_in_link()
        page.origin = page.link.partition("#")[0]
        page.goto(page.link)
        page.get_by_role("navigation").wait_for()
        page.go = partial(go, page)
        page.go(at)
        return page

    yield open_page
    seen = [*errors]
    for each in contexts:
        each.close()
    assert seen == []
