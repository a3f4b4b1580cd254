"""The references keep up with the code."""

import re
from pathlib import Path

import click

from packhorse.cli.main import COMMANDS, packhorse
from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.namespaces import namespace_shape
from packhorse.formats.schema.shapes import Record
from packhorse.plugins import Policies

PAGES = [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]


def missing(page, names):
    text = next(Path("docs").rglob(page)).read_text()
    return [name for name in names if f"`{name}" not in text]


def field_names(record, prefix=""):
    for name, field in record.fields.items():
        yield from field_names(field.shape, f"{name}.") if isinstance(field.shape, Record) else [prefix + name]


def test_every_job_field_is_documented():
    pages = dict.fromkeys(("health", "liveness", "update"), "services.md") | {"container": "containers.md"}
    for name in field_names(job_shape(())):
        group, _, field = name.partition(".")
        assert (missing(pages[group], [field]) if group in pages else missing("job-file.md", [name])) == []


def test_every_namespace_setting_is_documented():
    assert missing("teams.md", field_names(namespace_shape())) == []


def test_every_command_is_documented():
    assert missing("commands.md", [name for section in COMMANDS.values() for name in section]) == []


def test_every_policy_is_documented():
    assert missing("scheduling.md", Policies()) == []


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in PAGES:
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
