"""`agent`."""

import contextlib
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

import click

from packhorse.agent.main import AgentOptions, run_agent, stop_tasks
from packhorse.agent.survey import usual_engine
from packhorse.cli.daemons import joining
from packhorse.cli.daemons.log_formats import log_options, start_logging
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say
from packhorse.formats.schema.scalars import WORD, whole_number
from packhorse.model.machine import BUILT_IN_ATTRIBUTES, MAX_GPUS, MAX_LABELS
from packhorse.model.names import JOB_NAME, LABEL_NAME, MACHINE_NAME
from packhorse.wire.tokens import JoinToken


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("write KEY=VALUE, such as disk=ssd")
    if key in BUILT_IN_ATTRIBUTES:
        raise ValueError(f"{key} is built in, and cannot be a label; see --help for the option that sets it")
    return LABEL_NAME.check(key), WORD.parse(value)


def _resource(text: str) -> tuple[str, int]:
    name, equals, count = text.partition("=")
    if not equals:
        raise ValueError("write NAME=COUNT, such as licence=4")
    return LABEL_NAME.check(name), whole_number(0, 10**12).parse(count)


def _ports(text: str) -> tuple[int, int]:
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= 65_535):
        raise ValueError("write FIRST-LAST, such as 20000-31999")
    return int(first), int(last)


def engine_socket(text: str) -> Path | None:
    if "://" in text.removeprefix("unix://"):
        raise ValueError("the engine must be on this machine; write the path of its socket")
    return (
        usual_engine() if text == "auto" else None if text == "none" else Path(text.removeprefix("unix://")).absolute()
    )


def _listener(text: str) -> tuple[str, int]:
    host, colon, port = text.partition(":")
    try:
        return str(IPv4Address(host)), whole_number(1, 65_535).parse(port) if colon else 53
    except ValueError:
        raise ValueError("write an IPv4 address and perhaps a port, such as 172.17.0.1 or 127.0.0.1:5353") from None


def _network(text: str) -> IPv4Network:
    with contextlib.suppress(ValueError):
        if 8 <= (network := IPv4Network(text)).prefixlen <= 28:
            return network
    raise ValueError(f"write an IPv4 range that nothing else uses, from /8 to /28, such as {SERVICE_RANGE}")


SERVICE_RANGE = "198.18.0.0/16"

_WORD = options.Parsed("name", WORD.parse)

engine_option = click.option(
    "--engine",
    type=options.Parsed("socket", engine_socket),
    default="auto",
    envvar="PACKHORSE_ENGINE",
    help="Docker's or Podman's, or `none`. [default: DOCKER_HOST, or the usual places]",
)
service_addresses_option = click.option(
    "--service-addresses",
    type=options.Parsed("range", _network),
    is_flag=False,
    flag_value=SERVICE_RANGE,
    help=f"Let containers reach jobs as NAME:PORT, through nftables. [range: {SERVICE_RANGE}]",
)


@click.command()
@click.option("--dir", "directory", required=True, type=options.DIRECTORY, help="Holds its credential and the logs.")
@click.option("--join", "urls", type=joining.URLS, help="The master, as https://HOST:PORT.")
@click.option("--token-file", "token", type=joining.TOKEN_FILE, help="The master's join-token. Needed the first time.")
@click.option("--name", type=options.Parsed("name", MACHINE_NAME.check), help="[default: the host's name]")
@click.option("--region", type=_WORD)
@click.option("--zone", type=_WORD)
@click.option("--rack", type=_WORD)
@click.option("--physical-host", type=_WORD, help="For the record, if this is a virtual machine.")
@click.option("--label", "labels", multiple=True, type=options.Parsed("key=value", _label), help="May be repeated.")
@click.option("--taint", "taints", multiple=True, type=options.TAINT, help="The effect is avoid, block or evict.")
@click.option("--dedicated-to", type=options.Parsed("namespace", JOB_NAME.check), help="Run no other's tasks.")
@click.option(
    "--resource", "custom", multiple=True, type=options.Parsed("name=count", _resource), help="A counted one."
)
@click.option("--cpu", "cpu_milli", type=options.CORES, help="What tasks may use. [default: measured, less a share]")
@click.option("--memory", "memory_bytes", type=options.SIZE, help="Likewise.")
@click.option("--disk", "disk_bytes", type=options.SIZE, help="Likewise.")
@click.option("--network", "network_bps", type=options.RATE, help="[default: the fastest interface's speed]")
@click.option("--gpus", type=click.IntRange(0, MAX_GPUS), metavar="N", help="[default: as NVML counts them]")
@click.option("--gpu-model", type=_WORD)
@click.option("--gpu-memory", "gpu_memory_bytes", type=options.SIZE, help="Of each device.")
@click.option("--ports", type=options.Parsed("first-last", _ports), help="For tasks. [default: 20000-31999]")
@click.option("--address", type=_WORD, help="Where others reach its tasks. [default: the one facing the master]")
@click.option("--task-user", metavar="USER", help="Run all tasks as this user. [default: one for each namespace]")
@click.option("--task-path", metavar="PATH", help="The PATH that tasks get. [default: the system's directories]")
@engine_option
@click.option("--runtime", type=_WORD, help="Run every container under this one, such as runsc.")
@click.option(
    "--keep-images", type=options.DURATION, default="72h", help="And artifacts, since their last use. [default: 72h]"
)
@click.option("--dns", type=options.Parsed("address[:port]", _listener), help="Serve the names of jobs there.")
@service_addresses_option
@click.option("--stop-tasks", "stopping", is_flag=True, help="Only stop the tasks that an earlier agent left running.")
@log_options
def agent(
    directory: Path,
    urls: list[str] | None,
    token: JoinToken | None,
    name: str | None,
    labels: tuple[tuple[str, str], ...],
    custom: tuple[tuple[str, int], ...],
    ports: tuple[int, int] | None,
    task_user: str | None,
    task_path: str | None,
    engine: Path | None,
    runtime: str | None,
    keep_images: float,
    dns: tuple[str, int] | None,
    service_addresses: IPv4Network | None,
    stopping: bool,
    log_format: str,
    log_level: str,
    **facts: Any,
) -> None:
    """Run tasks on this machine. Stopping the agent leaves them running."""
    standing = start_logging(log_format, log_level)
    if stopping:
        say(f"Tasks stopped: {stop_tasks(directory, longest_grace_s=float('inf'))}")
        return
    if not urls:
        raise click.UsageError("say which master to join, with --join https://HOST:PORT")
    if max(len(labels), len(custom), len(facts["taints"])) > MAX_LABELS:
        raise click.UsageError(f"a machine has at most {MAX_LABELS} each of labels, taints and resources")
    declared = {key: value for key, value in facts.items() if value is not None} | {
        "labels": dict(labels),
        "custom": dict(custom),
    }
    if ports:
        declared |= {"first_port": ports[0], "last_port": ports[1]}
    run_agent(
        AgentOptions(
            directory=directory,
            urls=urls,
            token=token,
            name=name,
            task_user=task_user,
            task_path=task_path,
            engine=engine,
            runtime=runtime,
            keep_images_s=keep_images,
            dns=dns,
            service_addresses=service_addresses,
            declared=declared,
        ),
        on_named=lambda machine: standing.update(machine=machine),
    )
