"""Implements `master`, and defines the options about measured use that `dev` shares with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from packhorse.cli.daemons.log_formats import log_options, start_logging
from packhorse.cli.terminal import options
from packhorse.cli.terminal.options import Parsed
from packhorse.formats.jobfile.sizing import GOAL, LEND_AFTER, REBALANCE_EVERY, SLOT_LIFE, USAGE_EVERY
from packhorse.formats.schema.scalars import FACTOR
from packhorse.formats.schema.shapes import Scalar
from packhorse.model.priority import MAX_PRIORITY
from packhorse.model.quantities import format_duration
from packhorse.model.rules import Strategy
from packhorse.model.settings import Settings

DEFAULT_PORT = 7420


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or "/" in host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"write HOST:PORT, such as 0.0.0.0:{DEFAULT_PORT}")
    return host.strip("[]") or "0.0.0.0", int(port)


def _database(text: str) -> Path | str:
    if text.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        return "postgresql://" + text.partition("://")[2]
    if not text.startswith("sqlite:///") or text.removeprefix("sqlite:///") in ("", ":memory:"):
        raise ValueError("write postgresql://USER@HOST/NAME or sqlite:////path/to/cell.db")
    return Path(text.removeprefix("sqlite:///")).resolve()


database_option = click.option(
    "--database",
    type=options.Parsed("url", _database),
    envvar="PACKHORSE_DATABASE",
    show_envvar=True,
    help="Use this database, written postgresql://USER@HOST/NAME or sqlite:////path/to/cell.db. The default is the "
    "SQLite file cell.db in --dir.",
)
_F = TypeVar("_F", bound=Callable[..., Any])

# For each field of Settings, this gives the option, the format of its value and its help text.
_USAGE_OPTIONS: dict[str, tuple[str, Scalar, str]] = {
    "cpu_goal_percent": (
        "--cpu-goal",
        GOAL,
        "Aim for each machine to have all the CPU that its production tasks want in this share of 5-minute intervals.",
    ),
    "memory_goal_percent": (
        "--memory-goal",
        GOAL,
        "Aim for each machine to have all the memory that its production tasks want in this share of 5-minute "
        "intervals.",
    ),
    "usage_every_s": ("--usage-every", USAGE_EVERY, "Have agents report what their tasks use this often."),
    "lend_after_s": (
        "--lend-after",
        LEND_AFTER,
        "Start lending a task's unused resources to lower priority bands after it has run for this long. `never` "
        "turns lending off.",
    ),
    "rebalance_every_s": (
        "--rebalance-every",
        REBALANCE_EVERY,
        "With `auto`, move tasks as needed to prevent overload, to make room for waiting work and to restore spread. "
        "With a duration, also empty machines that often. `never` moves tasks only on request.",
    ),
    "slot_life_s": (
        "--slot-life",
        SLOT_LIFE,
        "Recycle a function's leased slot at this age, even if its lease is renewed.",
    ),
}


def usage_options(command: _F) -> _F:
    """Add the options in _USAGE_OPTIONS to a command, which receives them under the names of their fields."""
    for field, (flag, shape, help_text) in reversed(_USAGE_OPTIONS.items()):
        kind = Parsed("percent" if shape is GOAL else "duration", shape.parse)
        default = shape.spell(getattr(Settings(), field))
        command = click.option(flag, field, type=kind, default=default, show_default=True, help=help_text)(command)
    return command


def usage_arguments(values: dict[str, Any]) -> list[str]:
    """Turn the values of the usage options back into arguments, so that `dev` can pass them to its master."""
    return [f"{flag}={shape.spell(values[field])}" for field, (flag, shape, _) in _USAGE_OPTIONS.items()]


_ADDRESS = options.Parsed("host:port", _address)


@click.command()
@click.option(
    "--dir",
    "directory",
    required=True,
    type=options.DIRECTORY,
    help="Keep the cell's state and keys in this directory.",
)
@click.option(
    "--listen",
    type=_ADDRESS,
    default=f"127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    help="Serve the API over TLS at this address.",
)
@click.option(
    "--advertise",
    multiple=True,
    metavar="HOST",
    help="Add this name or address to the master's certificate. Repeat the option for several. Other masters reach "
    "this one by the first name, so they must not share it.",
)
@click.option(
    "--http", "plain", type=_ADDRESS, help="Also serve plain HTTP at this address, which must be a loopback address."
)
@database_option
@click.option(
    "--policy",
    type=options.POLICY,
    default=Settings().policy,
    show_default=True,
    help="Use this placement policy for jobs that name none.",
)
@click.option(
    "--lost-after",
    type=options.DURATION,
    default=format_duration(Settings().lost_after_s),
    show_default=True,
    help="Count a machine as lost, and place its tasks elsewhere, when it has been silent for this long.",
)
@click.option(
    "--preemption-gap",
    type=click.IntRange(1, MAX_PRIORITY),
    default=Settings().preemption_gap,
    show_default=True,
    help="Preempt a task only for a task whose priority is at least this much higher.",
)
@click.option(
    "--production-factor",
    type=options.Parsed("number", FACTOR.parse),
    default=Settings().production_factor,
    show_default=True,
    help="Let the production quota of all namespaces total this many times the cell's capacity.",
)
@usage_options
@click.option(
    "--rate-limit",
    type=click.IntRange(1, 10**6),
    default=200,
    show_default=True,
    metavar="N",
    help="Allow each token this many requests a second.",
)
@click.option(
    "--keep-ended",
    type=click.IntRange(0),
    default=Settings().ended_tasks_kept,
    show_default=True,
    metavar="TASKS",
    help="Keep at most this many tasks of ended jobs. Above that number, the jobs that ended first are removed.",
)
@click.option(
    "--keep-volumes",
    type=options.DURATION,
    default=format_duration(Settings().keep_volumes_s),
    show_default=True,
    help="Keep the data of a volume that belongs to no task for this long.",
)
@click.option(
    "--keep-history",
    type=options.DURATION,
    help="Export history that is older than this, and delete it from the database. By default all history is kept.",
)
@click.option(
    "--export-to",
    type=options.DIRECTORY,
    help="Export old history to this directory. The default is `history` in --dir.",
)
@click.option(
    "--certificate-life",
    type=options.DURATION,
    default="90d",
    show_default=True,
    help="Make the master's TLS certificate valid for this long. The master renews it after half of that time.",
)
@click.option(
    "--shards",
    type=click.IntRange(0, 64),
    metavar="N",
    help="Hold the agents' connections in this many processes, and commit in another. With 0, the master is one "
    "process. By default the number follows the cores and the size of the cell.",
)
@log_options
def master(
    directory: Path,
    listen: tuple[str, int],
    advertise: tuple[str, ...],
    plain: tuple[str, int] | None,
    database: Path | str | None,
    policy: str | tuple[Strategy, ...],
    lost_after: float,
    preemption_gap: int,
    production_factor: float,
    rate_limit: int,
    keep_ended: int,
    keep_volumes: float,
    keep_history: float | None,
    export_to: Path | None,
    certificate_life: float,
    shards: int | None,
    log_format: str,
    log_level: str,
    **usage_values: Any,
) -> None:
    """Run a master of a cell.

    When the master is ready, its directory holds client.toml for clients and join-token for agents.
    """
    if lost_after < 3:
        raise click.BadParameter("the least is 3s", param_hint="--lost-after")
    if not 4 <= certificate_life <= 820 * 86_400:  # macOS rejects certificates that last longer
        raise click.BadParameter("it is from 4s to 820d", param_hint="--certificate-life")
    if keep_history is not None and keep_history < 2:
        raise click.BadParameter("the least is 2s; leave it out to keep all history", param_hint="--keep-history")
    if export_to and not keep_history:
        raise click.UsageError("nothing is exported without --keep-history")
    from packhorse.master.history.retention import RetentionPolicy
    from packhorse.master.main import MasterOptions, run_master
    from packhorse.master.server.listeners import Address

    start_logging(log_format, log_level)
    run_master(
        MasterOptions(
            directory=directory,
            listen=Address(*listen),
            plain=Address(*plain) if plain else None,
            advertise=advertise,
            database=database,
            settings=Settings(
                policy=policy,
                lost_after_s=lost_after,
                preemption_gap=preemption_gap,
                production_factor=production_factor,
                ended_tasks_kept=keep_ended,
                keep_volumes_s=keep_volumes,
                **usage_values,
            ),
            requests_per_second=rate_limit,
            certificate_life_s=certificate_life,
            shards=shards,
            retention=RetentionPolicy(keep_history, (export_to or directory / "history").absolute())
            if keep_history
            else None,
        )
    )
