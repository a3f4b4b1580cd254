"""Every command and option explains itself in `--help`."""

import re

import click
import pytest

from packhorse.cli.main import packhorse


def walk(command, name, parent=None):
    context = click.Context(command, parent, name)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from walk(command.get_command(context, child), child, context)


CONTEXTS = list(walk(packhorse, "packhorse"))
every_command = pytest.mark.parametrize("context", CONTEXTS, ids=lambda context: context.command_path)


def is_a_sentence(text):
    return bool(text) and text[0].isupper() and text.endswith(".") and len(text.split()) >= 3


def visible_options(context):
    return [option for option in context.command.params if isinstance(option, click.Option) and not option.hidden]


def test_the_walk_reaches_subcommands():
    assert "packhorse history decisions" in {context.command_path for context in CONTEXTS}


@every_command
def test_a_command_says_what_it_does(context):
    assert is_a_sentence((context.command.help or "").partition("\n\n")[0])


@every_command
def test_a_command_explains_its_arguments(context):
    arguments = [param for param in context.command.params if isinstance(param, click.Argument)]
    placeholders = {word for argument in arguments for word in re.findall(r"[A-Z_]+", argument.make_metavar(context))}
    choices = {word for each in arguments for word in re.findall(r"[a-z]+", each.make_metavar(context))}
    assert [word for word in placeholders | choices if word not in context.command.help] == []


@every_command
def test_every_visible_option_has_a_sentence_of_help(context):
    assert [option.opts for option in visible_options(context) if not is_a_sentence(option.help)] == []


@every_command
def test_every_default_is_shown(context):
    valued = [option for option in visible_options(context) if isinstance(option.default, str | int | float)]
    silent = [option for option in valued if not (option.is_flag or option.count or option.show_default)]
    assert [option.opts for option in silent if str(option.default) not in option.help] == []


@every_command
def test_no_summary_of_a_subcommand_is_cut_short(context):
    formatter = click.HelpFormatter(width=78)
    if isinstance(context.command, click.Group):
        context.command.format_commands(context, formatter)
    assert "..." not in formatter.getvalue()
