"""Implements `sim` and its subcommands `pack`, `run` and `agents`."""

import contextlib
import signal
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from packhorse.cli.daemons import joining
from packhorse.cli.sim import experiments
from packhorse.cli.sim.chaos import chaos
from packhorse.cli.sim.compact import compact
from packhorse.cli.sim.replay import replay
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import progress, say, show, show_json
from packhorse.files import SetupError, allow_many_files
from packhorse.formats.scenario.reading import read_scenario
from packhorse.formats.trace import read_machines, read_tasks
from packhorse.model.job import BookedRoom
from packhorse.model.machine import MAX_GPUS, Driver, MachineSpec
from packhorse.model.names import MACHINE_NAME
from packhorse.model.quantities import TIB, format_duration
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.wire.tokens import JoinToken

_FAKE_ADDRESSES = IPv4Network("240.0.0.0/8")  # a reserved range, which no network carries


@click.group()
def sim() -> None:
    """Run the production scheduler on simulated machines."""


sim.add_command(chaos)
sim.add_command(compact)
sim.add_command(replay)


@sim.command()
@experiments.machines
@experiments.tasks
@click.option(
    "--policy",
    type=options.POLICY,
    default=Settings().policy,
    show_default=True,
    help="Place the tasks with this policy.",
)
@experiments.seed
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the placements to this CSV file. Its columns are task, machine and gpus.",
)
@options.as_json
def pack(machines: str, tasks: str, policy: Any, seed: int, out: Path, as_json: bool) -> None:
    """Place a list of tasks on a list of machines.

    Tasks are placed one by one, in the order of the file. No task leaves, and a task that fits nowhere is dropped.
    """
    from packhorse.sim.experiments.pack import PackingRun, SchedulerFailedError

    cell, arrivals = read_machines(machines), read_tasks(tasks)
    experiments.check_out(out, machines, tasks)
    packing = PackingRun(cell, Settings(policy=policy), Policies(), seed)
    rows = []
    with progress() as draw:
        for done, task in enumerate(arrivals, 1):
            try:
                machine, gpus = structs.astuple(packing.place(task) or BookedRoom(""))
            except SchedulerFailedError as error:
                raise SetupError(f"the policy {policy} failed on {task.name}: {error}") from None
            rows.append((task.name, machine, "|".join(map(str, gpus))))
            draw("placing", done, len(arrivals))
    experiments.write_table(out, ("task", "machine", "gpus"), rows)
    summary = packing.summary()
    if as_json:
        show_json(summary)
        return
    show(
        f"{summary.policy} placed {summary.placed:,} of {summary.tasks:,} tasks "
        f"on {summary.machines_used:,} of {summary.machines:,} machines."
    )
    show("Allocated: " + ", ".join(f"{name} {percent}%" for name, percent in summary.allocated_percent.items()))


@sim.command()
@click.argument("scenario", type=options.FILE)
@options.as_json
def run(scenario: str, as_json: bool) -> None:
    """Run a scenario on a virtual clock.

    SCENARIO is a file that describes machines, jobs and faults. The simulation uses the real control code and the real
    task supervisor.
    """
    parsed = read_scenario(scenario, Policies())
    if late := sum(event.at_s > parsed.until_s for event in parsed.events):
        say(f"Events that come after `until`, and are not played: {late:,}")
    from packhorse.sim import summary
    from packhorse.sim.invariants.placement import BrokenInvariantError
    from packhorse.sim.world import World

    world = World(parsed, Policies(), replays=True)
    try:
        with progress() as draw:
            world.run(lambda now_s: draw("minutes played", int(now_s // 60), int(parsed.until_s // 60)))
    except BrokenInvariantError as error:
        at = format_duration(world.clock.now_s)
        raise SetupError(f"an invariant broke at {at}: {error}. Please report this, with the scenario.") from None
    if as_json:
        show_json(summary.as_data(world))
    else:
        show("\n".join(summary.as_text(world)))


@sim.command()
@click.option(
    "--join",
    "urls",
    required=True,
    type=joining.URLS,
    help="Connect to the master at this address, written https://HOST:PORT. Separate several masters with commas.",
)
@click.option(
    "--token-file",
    "token",
    required=True,
    type=joining.TOKEN_FILE,
    help="Read the join token from this file, a copy of `join-token` in the master's directory.",
)
@click.option(
    "--count", required=True, type=click.IntRange(1, 100_000), metavar="N", help="Connect this many fake machines."
)
@click.option("--cpu", type=options.CORES, default="32", show_default=True, help="Give each machine this many cores.")
@click.option(
    "--memory", type=options.SIZE, default="128Gi", show_default=True, help="Give each machine this much memory."
)
@click.option(
    "--zones",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    metavar="K",
    help="Spread the machines over this many zones.",
)
@click.option(
    "--rack-size",
    type=click.IntRange(1),
    metavar="N",
    help="Put the machines in racks of this size. By default they have no rack.",
)
@click.option(
    "--gpus",
    type=click.IntRange(0, MAX_GPUS),
    default=0,
    metavar="N",
    show_default=True,
    help="Give each machine this many GPUs.",
)
@click.option(
    "--prefix",
    type=options.Parsed("name", MACHINE_NAME.check),
    default="fake",
    show_default=True,
    help="Start each machine's name with this prefix.",
)
@click.option(
    "--firewall",
    is_flag=True,
    help="Have the master send each machine the port map, as it does for an agent that runs as root.",
)
def agents(
    urls: list[str],
    token: JoinToken,
    count: int,
    cpu: int,
    memory: int,
    zones: int,
    rack_size: int | None,
    gpus: int,
    prefix: str,
    firewall: bool,
) -> None:
    """Connect fake machines to a real master, for load tests.

    The machines report each task as running, but run nothing. They stay connected until Ctrl-C.
    """
    import uvloop

    from packhorse.sim.machines.agents import FakeAgents

    if allow_many_files() < count + 100:
        raise SetupError(f"{count:,} machines need as many open files; raise `ulimit -Hn`, or use several fleets")
    template = MachineSpec(
        name="",
        cpu_milli=cpu,
        memory_bytes=memory,
        gpus=gpus,
        disk_bytes=TIB,
        network_bps=10**10,
        arch="amd64",
        os="linux",
        drivers=tuple(Driver),
        limits_enforced=False,
        warnings=("this machine is a fake, and runs nothing",),
    )
    racks = (f"{prefix}-r{number // zones // rack_size}" if rack_size else "" for number in range(count))
    machines = [
        structs.replace(template, name=f"{prefix}-{number}", zone=f"z{number % zones}", rack=rack)
        for number, rack in enumerate(racks)
    ]

    if firewall:
        addresses = (str(_FAKE_ADDRESSES[number + 1]) for number in range(count))
        machines = [
            structs.replace(each, isolates=True, address=address, addresses=(address,))
            for each, address in zip(machines, addresses, strict=True)
        ]

    def announce(connected: int) -> None:
        draw("connected", connected, count)
        if connected == count:
            say(f"All {count:,} are connected. Ctrl-C ends them.")

    with contextlib.suppress(KeyboardInterrupt), progress() as draw:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        uvloop.run(FakeAgents(urls, token, announce).serve(machines))
