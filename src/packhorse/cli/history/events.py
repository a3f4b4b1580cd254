"""`events` and `webhook`."""

import click
import msgspec

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_change, show_json, show_table
from packhorse.client import Client, WebhookRequest
from packhorse.model.instants import format_instant
from packhorse.model.webhook import MAX_BATCH

_after = click.option(
    "--after", type=click.IntRange(0, 2**62), metavar="CURSOR", help="Begin after this event; 0 is the oldest kept."
)
_types = click.option("--type", "types", multiple=True, metavar="TYPE", help="Such as preempted. May be repeated.")


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Wait for more; without --after, begin now.")
@_after
@click.option("--job", "target", type=options.JOB_AND_TASK, help="Of this job, or this one task.")
@_types
@options.namespace
@click.option("--json", "as_json", is_flag=True, help="Print each as a CloudEvent on one line.")
def events(
    follow: bool,
    after: int | None,
    target: tuple[str, int | None] | None,
    types: tuple[str, ...],
    namespace: str | None,
    as_json: bool,
) -> None:
    """Print placement events in order, each with its cursor."""
    with Client.from_environment() as cell:
        after, (job, task) = after if follow else after or 0, target or (None, None)
        for each in cell.history.events(after, namespace=namespace, job=job, task=task, types=types, follow=follow):
            if as_json:
                click.echo(msgspec.json.encode(each))
            else:
                at = format_instant(each.time.timestamp())
                show(f"{each.data.seq}  {at}  {each.type}  {each.subject}  {each.data.reason}")


@click.group()
def webhook() -> None:
    """Have placement events sent to other systems."""


@webhook.command("set")
@click.argument("name")
@click.argument("url")
@_types
@click.option(
    "-n", "--namespace", "namespaces", multiple=True, metavar="NAME", help="Only its events. May be repeated."
)
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), metavar="N", help="Send lists of up to N events.")
@_after
@click.option("--rotate", is_flag=True, help="Make a new secret.")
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
    """Make or replace a webhook. A new one prints the secret that its events are signed with."""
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
    """Show the webhooks, and how far each has got."""
    with Client.from_environment() as cell:
        found = cell.history.webhooks()
    if as_json:
        show_json(found)
    elif found:
        rows = (
            (e.name, e.url, ",".join(e.types), ",".join(e.namespaces), e.delivered, e.behind, e.trouble) for e in found
        )
        show_table(("webhook", "url", "types", "namespaces", "delivered", "behind", "trouble"), rows)
    else:
        say("There are no webhooks. Make one with `packhorse webhook set NAME URL`.")


@webhook.command()
@click.argument("name")
@options.as_json
def remove(name: str, as_json: bool) -> None:
    """Remove a webhook, with the events that it has yet to get."""
    with Client.from_environment() as cell:
        cell.history.remove_webhook(name)
    show_change(name, "removed", as_json)
