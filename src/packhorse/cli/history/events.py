"""Implements `events`, and `webhook` with its subcommands."""

import click
import msgspec

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_change, show_json, show_table
from packhorse.client import Client, WebhookRequest
from packhorse.model.instants import format_instant
from packhorse.model.webhook import MAX_BATCH

_CURSOR = click.IntRange(0, 2**62)
_types = click.option(
    "--type",
    "types",
    multiple=True,
    metavar="TYPE",
    help="Include only events of this type: placed, pending, preempted, migrated or released. Repeat the option for "
    "several.",
)


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events until Ctrl-C.")
@click.option(
    "--after",
    type=_CURSOR,
    metavar="CURSOR",
    help="Start after the event with this cursor. 0 starts at the oldest event that is kept. The default is 0, or "
    "the present moment with --follow.",
)
@click.option(
    "--job", "target", type=options.JOB_AND_TASK, help="Show only the events of this job, or of this one task."
)
@_types
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    help="Show only this namespace. The default is every namespace that your token can see, or your own namespace "
    "with --job.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each event as a CloudEvent in JSON, one to a line.")
def events(
    follow: bool,
    after: int | None,
    target: tuple[str, int | None] | None,
    types: tuple[str, ...],
    namespace: str | None,
    as_json: bool,
) -> None:
    """Print placement events in order.

    Each line starts with the event's cursor, which you can give to --after.
    """
    with Client.from_environment() as cell:
        after = after if follow else after or 0
        job, task = target or (None, None)
        for event in cell.history.events(after, namespace=namespace, job=job, task=task, types=types, follow=follow):
            if as_json:
                click.echo(msgspec.json.encode(event))
            else:
                at = format_instant(event.time.timestamp())
                show(f"{event.data.seq}  {at}  {event.type}  {event.subject}  {event.data.reason}")


@click.group()
def webhook() -> None:
    """Send placement events to other systems."""


@webhook.command("set")
@click.argument("name")
@click.argument("url")
@_types
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    help="Send only the events of this namespace. Repeat the option for several. The default is every namespace.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, MAX_BATCH),
    metavar="N",
    help="Send lists of up to N events. By default each request carries one event.",
)
@click.option(
    "--after",
    type=_CURSOR,
    metavar="CURSOR",
    help="Start after the event with this cursor. 0 starts at the oldest event that is kept. By default a new "
    "webhook starts now, and an existing webhook keeps its position.",
)
@click.option("--rotate", is_flag=True, help="Replace the webhook's signing secret, and print the new one.")
@options.as_json
def set_(
    name: str,
    url: str,
    types: tuple[str, ...],
    namespaces: tuple[str, ...],
    batch: int | None,
    after: int | None,
    rotate: bool,
    as_json: bool,
) -> None:
    """Create or replace the webhook NAME.

    The master posts events to URL. For a new webhook, this command prints the secret that signs the events.
    """
    with Client.from_environment() as cell:
        made = cell.history.set_webhook(name, WebhookRequest(url, list(types), list(namespaces), batch, after, rotate))
    if as_json:
        show_json(made)
    elif made.secret:
        say(f"{name}: set. Its secret follows, and is not shown again.")
        show(made.secret)
    else:
        show_change(name, "set", as_json)


@webhook.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List the webhooks, and how far behind each one is."""
    with Client.from_environment() as cell:
        found = cell.history.webhooks()
    if as_json:
        show_json(found)
    elif found:
        rows = (
            (
                hook.name,
                hook.url,
                ",".join(hook.types),
                ",".join(hook.namespaces),
                hook.delivered,
                hook.behind,
                hook.trouble,
            )
            for hook in found
        )
        show_table(("webhook", "url", "types", "namespaces", "delivered", "behind", "trouble"), rows)
    else:
        say("There are no webhooks. Make one with `packhorse webhook set NAME URL`.")


@webhook.command()
@click.argument("name")
@options.as_json
def remove(name: str, as_json: bool) -> None:
    """Remove the webhook NAME, and drop its undelivered events."""
    with Client.from_environment() as cell:
        cell.history.remove_webhook(name)
    show_change(name, "removed", as_json)
