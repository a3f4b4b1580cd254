"""Implements `doctor`. The checks themselves are in `packhorse.doctor`."""

import sys
from collections import Counter
from ipaddress import IPv4Network
from pathlib import Path

import click
from click.core import ParameterSource

from packhorse.cli.daemons import agent, joining
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import printable, say, show_json
from packhorse.doctor import checks
from packhorse.doctor.finding import Finding, Severity
from packhorse.doctor.machine import AgentRequirements
from packhorse.model.machine import MAX_GPUS
from packhorse.model.quantities import count
from packhorse.wire.tokens import JoinToken

_COLOURS = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.FAILED: "red"}


@click.command()
@click.option(
    "--dir",
    "directory",
    type=options.DIRECTORY,
    help="Check the master or agent that uses this directory, or check the directory for a new agent.",
)
@click.option(
    "--join",
    "urls",
    type=joining.URLS,
    help="Check that an agent on this machine can reach these masters, each written https://HOST:PORT.",
)
@click.option(
    "--token-file", "token", type=joining.TOKEN_FILE, help="Check that the masters accept the join token in this file."
)
@agent.engine_option
@click.option("--runtime", metavar="NAME", help="Check that the container engine has this runtime.")
@agent.service_addresses_option
@click.option(
    "--gpus",
    type=click.IntRange(0, MAX_GPUS),
    default=0,
    metavar="N",
    show_default=True,
    help="Check that at least this many GPUs are visible.",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="10s",
    show_default=True,
    help="Wait for at most this long for each check.",
)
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
    """Check this machine and the cell, and say how to fix each problem.

    Without options, this checks this machine and the cell that other commands would use. With --dir, it checks that
    master or agent. Before you start an agent, give this command the options that the agent will have.

    The command changes nothing. Its exit status is 1 if a check fails.
    """
    if not 0 < timeout <= 3600:
        raise click.BadParameter("it is more than 0s, and at most 1h", param_hint="--timeout")
    engine_is_explicit = click.get_current_context().get_parameter_source("engine") is ParameterSource.COMMANDLINE
    required = AgentRequirements(
        engine=engine,
        engine_is_explicit=engine_is_explicit,
        runtime=runtime,
        service_addresses=service_addresses,
        gpus=gpus,
    )
    if directory or urls or token:
        results = checks.check_daemon(directory and directory.resolve(), required, urls or (), token, timeout)
    else:
        is_for_an_agent = any((engine_is_explicit, runtime, service_addresses, gpus))
        results = checks.check_machine_and_cell(required, timeout, is_for_an_agent=is_for_an_agent)
    findings = []
    for finding in results:
        findings.append(finding)
        if not as_json:
            _show(finding)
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
