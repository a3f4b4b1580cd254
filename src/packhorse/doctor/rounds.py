"""Chooses the checks that suit what the doctor was pointed at."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import IPv4Network
from pathlib import Path

from msgspec import structs

from packhorse.agent.state import AgentState, Setup
from packhorse.client import SettingsError, find_settings
from packhorse.doctor import directories
from packhorse.doctor.cell import check_cell
from packhorse.doctor.finding import Finding, Severity
from packhorse.doctor.joining import check_joining
from packhorse.doctor.machine import Wants, check_machine
from packhorse.files import SetupError
from packhorse.wire.tokens import JoinToken


def at_large(wants: Wants, timeout_s: float, *, is_for_an_agent: bool) -> Iterator[Finding]:
    """This machine, and the client's cell if there is one. A client's own machine need not be fit for an agent."""
    try:
        settings_file = find_settings()
    except SettingsError as error:
        yield from check_machine(wants, timeout_s)
        yield Finding("settings", Severity.NOTE, str(error))
        return
    for each in check_machine(wants, timeout_s):
        if not is_for_an_agent and each.status in (Severity.WARNING, Severity.FAILED):
            each = structs.replace(each, status=Severity.NOTE, message=f"for an agent here, {each.message}")
        yield each
    yield from check_cell(settings_file, timeout_s)


def of_a_daemon(
    home: Path | None, wants: Wants, urls: Sequence[str], token: JoinToken | None, timeout_s: float
) -> Iterator[Finding]:
    """A master, an agent, or an agent that is yet to be."""
    try:
        if home and directories.role_of(home) == "master":
            yield directories.check_process(home, "master")
            yield from directories.check_directory(home)
            yield from directories.check_masters_files(home)
            yield from check_cell(home / "client.toml", timeout_s)
        elif home and not directories.role_of(home) and (home / "client.toml").exists():  # as `dev` leaves one
            yield from check_machine(wants, timeout_s)
            yield from check_cell(home / "client.toml", timeout_s)
        else:
            yield from _of_an_agent(home, wants, urls, token, timeout_s)
    except SetupError as error:
        yield Finding("directory", Severity.FAILED, str(error))
    except OSError as error:
        message = f"cannot read {error.filename or home}: {error.strerror}"
        yield Finding("directory", Severity.FAILED, message, "Run this as the user that runs the daemon.")


def _of_an_agent(
    home: Path | None, wants: Wants, urls: Sequence[str], token: JoinToken | None, timeout_s: float
) -> Iterator[Finding]:
    identity = None
    if home and directories.role_of(home) and (home / "tasks").is_dir():
        yield (process := directories.check_process(home, "agent"))
        state = AgentState(home)
        identity, setup = state.identity(), state.setup()
        if setup:
            wants, urls = _as_started(wants, setup, is_running=process.status is Severity.OK), urls or setup.urls
    elif home:
        yield Finding(
            "process", Severity.NOTE, f"no master or agent has run in {home}, so it is checked for a new agent"
        )
    if home:
        yield from directories.check_directory(home)
    yield from check_machine(wants, timeout_s)
    if urls:
        yield from check_joining(urls, token, identity, timeout_s)
    else:
        yield Finding("master", Severity.NOTE, "no master was tried", "Name the masters with --join.")


def _as_started(wants: Wants, setup: Setup, *, is_running: bool) -> Wants:
    network = IPv4Network(setup.service_addresses) if setup.service_addresses else None
    return replace(
        wants,
        engine=wants.engine if wants.names_engine else Path(setup.engine) if setup.engine else None,
        runtime=wants.runtime or setup.runtime,
        service_addresses=wants.service_addresses or network,
        gpus=wants.gpus or setup.gpus,
        no_cgroups=setup.no_cgroups if is_running else None,
    )
