"""`doctor`."""

import sys
from collections import Counter
from ipaddress import IPv4Network
from pathlib import Path

import click
from click.core import ParameterSource

from packhorse.cli.daemons import agent, joining
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import printable, say, show_json
from packhorse.doctor import rounds
from packhorse.doctor.finding import Finding, Severity
from packhorse.doctor.machine import Wants
from packhorse.model.machine import MAX_GPUS
from packhorse.model.quantities import count
from packhorse.wire.tokens import JoinToken

_COLOURS = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.FAILED: "red"}


@click.command()
@click.option("--dir", "directory", type=options.DIRECTORY, help="A master's or an agent's, or one for a new agent.")
@click.option("--join", "urls", type=joining.URLS, help="The masters that an agent here is to join.")
@click.option("--token-file", "token", type=joining.TOKEN_FILE, help="The join-token that it is to use.")
@agent.engine_option
@click.option("--runtime", metavar="NAME", help="One that the engine must have.")
@agent.service_addresses_option
@click.option("--gpus", type=click.IntRange(0, MAX_GPUS), default=0, metavar="N", help="How many must be visible.")
@click.option("--timeout", type=options.DURATION, default="10s", show_default=True, help="For each answer.")
@options.as_json
def doctor(
    directory: Path | None,
    urls: list[str] | None,
    token: JoinToken | None,
    engine: Path | None,
    runtime: str | None,
    service_addresses: IPv4Network | None,
    gpus: int,
    timeout: float,
    as_json: bool,
) -> None:
    """Check this machine and the cell, and say how to mend what is wrong. It changes nothing.

    By itself it checks this machine, and the cell that the client would use. With --dir it checks that master or
    agent. Before starting an agent, give it the options that the agent will have.
    """
    if not 0 < timeout <= 3600:
        raise click.BadParameter("it is more than 0s, and at most 1h", param_hint="--timeout")
    names_engine = click.get_current_context().get_parameter_source("engine") is ParameterSource.COMMANDLINE
    wants = Wants(
        engine=engine, names_engine=names_engine, runtime=runtime, service_addresses=service_addresses, gpus=gpus
    )
    if directory or urls or token:
        coming = rounds.of_a_daemon(directory and directory.resolve(), wants, urls or (), token, timeout)
    else:
        coming = rounds.at_large(wants, timeout, is_for_an_agent=any((names_engine, runtime, service_addresses, gpus)))
    findings = []
    for each in coming:
        findings.append(each)
        if not as_json:
            _show(each)
    tally = Counter(each.status for each in findings)
    if as_json:
        show_json(findings)
    else:
        say(f"{count(tally[Severity.FAILED], 'failure')}, {count(tally[Severity.WARNING], 'warning')}.")
    sys.exit(bool(tally[Severity.FAILED]))


def _show(finding: Finding) -> None:
    status = click.style(f"{finding.status:7}", fg=_COLOURS.get(finding.status))
    click.echo(f"{status}  {finding.check:11}  {printable(' '.join(finding.message.split()))}")
    if finding.fix:
        click.echo(f"{'':22}{printable(finding.fix)}")
