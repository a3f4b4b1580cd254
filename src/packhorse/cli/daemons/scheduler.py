"""Implements `scheduler` and `schedulers`."""

import contextlib
import logging
import signal

import click

from packhorse.cli.daemons.log_formats import log_options, start_logging
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import show_json, show_table
from packhorse.client import Client
from packhorse.logbook import event
from packhorse.model.names import JOB_NAME

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "--name",
    required=True,
    type=options.Parsed("name", JOB_NAME.check),
    help="Place the jobs whose `scheduler` field has this name.",
)
@log_options
def scheduler(name: str, log_format: str, log_level: str) -> None:
    """Run the built-in engine as an outside scheduler, until Ctrl-C.

    Any number of replicas may run under one name, and they share the work. Use an operator's token, or create a token
    with `packhorse token create NAME --role scheduler --whole-cell`.
    """
    from packhorse.scheduling import Scheduler

    start_logging(log_format, log_level)["scheduler"] = name
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Client.from_environment() as cell, contextlib.suppress(KeyboardInterrupt):
        replica = Scheduler(cell, name)
        replica.step(wait_s=0)
        log.info("Placing the jobs that have `scheduler: %s`.", name, extra=event("scheduler.started"))
        replica.run()


@click.command()
@options.as_json
def schedulers(as_json: bool) -> None:
    """Show the outside schedulers and frameworks that are connected, or that a waiting job names."""
    with Client.from_environment() as cell:
        found = cell.schedulers()
    if as_json:
        show_json(found)
    else:
        rows = (
            (each.name, each.replicas or "absent", each.waiting_tasks, each.open_offers, f"{each.dominant_share:.1%}")
            for each in found
        )
        show_table(("scheduler", "replicas", "waiting", "offers", "share"), rows)
