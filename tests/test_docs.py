"""The references keep up with the code."""

import re
from pathlib import Path

import click
import pytest

from docs import generate
from packhorse.cli.main import packhorse
from packhorse.formats.jobfile.job import job_shape
from packhorse.plugins import Policies

PAGES = [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]


def test_the_generated_tables_and_the_schema_are_current():
    stale = [path.name for path in generate.stale_files()]
    assert stale == [], "run `make docs`"


@pytest.mark.parametrize(
    ("page", "table"),
    [
        ("reference/namespaces.md", "namespace-settings"),
        ("reference/commands.md", "commands"),
        ("reference/api.md", "routes"),
        ("reference/metrics.md", "metrics"),
        ("guides/operations.md", "alerts"),
    ],
)
def test_each_generated_table_is_on_its_page(page, table):
    assert generate.TABLES[table]() in Path("docs", page).read_text(), "run `make docs`, and check the page's markers"


def test_every_job_field_is_in_one_table():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (?:yes|no) \|", Path("docs/reference/job-file.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(job_shape(()).fields), "name the field in a marker of the page, and run `make docs`"


def test_every_policy_is_documented():
    text = Path("docs/concepts/scheduling.md").read_text()
    assert [name for name in Policies() if f"`{name}" not in text] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in [*PAGES, Path("CONTRIBUTING.md"), Path("CHANGELOG.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {path}#{anchor}")
    assert broken == []


def test_every_page_is_in_the_readmes_table():
    assert [each for each in PAGES[1:] if f"]({each}) |" not in PAGES[0].read_text()] == []


def test_every_option_that_is_shown_with_a_command_exists():
    def options(command):
        inner = getattr(command, "commands", {}).values()
        return {name for each in command.params for name in each.opts + each.secondary_opts}.union(*map(options, inner))

    context, unknown = click.Context(packhorse), []
    known = {name: options(packhorse.get_command(context, name)) for name in packhorse.list_commands(context)}
    for page in PAGES:
        for name, rest in re.findall(r"(?:packhorse |`)([a-z-]+) ([^`|\n#]*)", page.read_text()):
            shown = re.findall(r"(?<![\w-])--[a-z-]+", rest.partition(" -- ")[0]) if name in known else []
            unknown += [f"{page}: {name} {each}" for each in shown if each not in known[name] | {"--help"}]
    assert unknown == []


def test_every_path_on_the_architecture_page_exists():
    named = re.findall(r"`([a-z]+/[\w/.]+|\w+\.py)`", Path("docs/concepts/architecture.md").read_text())
    assert len(named) > 40
    assert [path for path in named if not Path("src/packhorse", path).exists()] == []
