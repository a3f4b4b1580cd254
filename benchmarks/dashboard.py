"""Measures how soon the cell page is usable on a large cell, and how much open dashboards slow placement.

The page is usable once its map shows every machine and answers a key. It is opened in a browser with an empty cache.
Placement is timed in pairs of rounds, with no dashboard and with ten, in alternating order.
"""

import argparse
import math
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median, stdev

from playwright.sync_api import Browser, Page

from benchmarks import rig, workloads
from benchmarks.browser import chromium
from benchmarks.fake_cell import FakeCell, fleet

PAGES = ["", "", "", "", "jobs", "jobs/default/j0", "machines", "machines/fake-1", "namespaces/default", "decisions"]


def signed_in(browser: Browser, cell: FakeCell, stack: ExitStack, at: str) -> Page:
    page, link = stack.enter_context(browser.new_context()).new_page(), cell.client.sign_in_link()
    page.goto(link)
    page.get_by_role("navigation").wait_for()
    page.goto(f"{link.partition('#')[0]}#/{at}")
    return page


def seconds_until_usable(browser: Browser, cell: FakeCell, machines: int) -> float:
    """Return the time from following the sign-in link until the page is usable, by the page's own clock."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(cell.client.sign_in_link(), wait_until="commit")
        page.wait_for_selector(f"canvas[data-machines='{machines}']")
        page.get_by_role("application").press("ArrowRight")
        page.get_by_text("zone z0 · rack fake-r0").wait_for()
        return float(page.evaluate("performance.now()")) / 1000


def placing(cell: FakeCell, prefix: str, tasks: int) -> tuple[float, float]:
    """Return the time, and the master's CPU time, until all the submitted tasks are healthy."""
    jobs = [each | {"name": prefix + str(each["name"])} for each in workloads.peer_jobs("plain", tasks)]
    cell.wait_for_steady_tasks()
    began_s, cpu_s = time.monotonic(), cell.cpu_s()
    cell.client.submit(*jobs)
    for each in jobs:
        name = str(each["name"])
        rig.wait_for(lambda: cell.client.summary(name).healthy == each["replicas"], name, pause_s=0.1)  # noqa: B023
    taken = time.monotonic() - began_s, cell.cpu_s() - cpu_s
    for each in jobs:
        cell.client.stop(str(each["name"]))
    return taken


def slowdown(alone: list[float], watched: list[float]) -> str:
    """Give the geometric mean of the pairs' ratios, with two standard errors to either side."""
    logs = [math.log(ours / theirs) for ours, theirs in zip(watched, alone, strict=True)]
    middle, doubt = mean(logs), 2 * stdev(logs) / math.sqrt(len(logs))
    return f"{math.expm1(middle):+.1%} ({math.expm1(middle - doubt):+.1%} to {math.expm1(middle + doubt):+.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=100_000, help="about how many tasks run or wait throughout")
    parser.add_argument("--placed", type=int, default=20_000, help="tasks to place in each round")
    parser.add_argument("--pairs", type=int, default=16, help="pairs of rounds, at least two")
    parser.add_argument("--screenshots", type=Path, help="a directory in which to save a screenshot of each page")
    asked = parser.parse_args()
    with (
        rig.scratch() as home,
        rig.master(home, "--http", "127.0.0.1:0") as master,
        fleet(master, asked.machines, "--rack-size", "40"),
        chromium() as browser,
    ):
        cell = FakeCell(master)
        jobs = [each for each in workloads.mixed_jobs(asked.tasks) if "disk == ssd" not in each.get("constraints", ())]
        for first in range(0, len(jobs), 100):
            cell.client.submit(*jobs[first : first + 100])
        cell.wait_for_rest()
        loads = [seconds_until_usable(browser, cell, asked.machines) for _ in range(7)]
        rounds: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for turn in range(2 * asked.pairs):
            with ExitStack() as stack:
                is_watched = turn % 4 in (1, 2)
                pages = {at: signed_in(browser, cell, stack, at) for at in PAGES if is_watched}
                rounds[is_watched].append(placing(cell, f"r{turn}-", asked.placed))
                for at, page in pages.items() if asked.screenshots and turn == 1 else ():
                    page.screenshot(path=asked.screenshots / f"{at.replace('/', '-') or 'cell'}.png", full_page=True)
    print(rig.hardware())
    print(f"Usable after {median(loads):.2f} s; the slowest of {len(loads)} took {max(loads):.2f} s.")
    rows = [
        (name, *(", ".join(f"{each[at]:.1f}" for each in rounds[is_watched]) for at in (0, 1)))
        for name, is_watched in (("none", False), ("ten", True))
    ]
    rig.print_table(("Dashboards", f"Seconds for {asked.placed:,} tasks", "Of the master's CPU"), rows)
    in_time, in_cpu = (slowdown(*([each[at] for each in rounds[ten]] for ten in (False, True))) for at in (0, 1))
    print(f"With ten, a round takes {in_time} in time and {in_cpu} in CPU.")


if __name__ == "__main__":
    main()
