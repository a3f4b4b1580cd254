"""Implements `token` and its subcommands."""

from pathlib import Path
from typing import Literal

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_change, show_json, show_table
from packhorse.client import Client, TokenStatus
from packhorse.files import SetupError
from packhorse.model.access import Role
from packhorse.model.names import JOB_NAME


@click.group()
def token() -> None:
    """Create, list, revoke and rotate the tokens that give access to the cell."""


@token.command()
@click.argument("name", type=options.Parsed("name", JOB_NAME.check))
@click.option(
    "--role", required=True, type=click.Choice([role.value for role in Role]), help="Give the token this role."
)
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    help="Make the token valid for this namespace. Repeat the option for several.",
)
@click.option(
    "--whole-cell",
    is_flag=True,
    help="Make the token valid for every namespace. An administrator of the whole cell is an operator.",
)
@click.option(
    "--expires",
    type=options.DURATION,
    help="Make the token expire after this long, such as 90d. By default it never expires.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the token to a new client.toml at this path, instead of printing it.",
)
@options.as_json
def create(
    name: str,
    role: str,
    namespaces: tuple[str, ...],
    whole_cell: bool,
    expires: float | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Create a token named NAME, and print it.

    Give either --namespace or --whole-cell. The token cannot be shown again.
    """
    if bool(namespaces) == whole_cell:
        raise click.UsageError("say what it is for: either -n NAMESPACE or --whole-cell")
    if expires == 0:
        raise click.BadParameter("leave it out for a token that never expires", param_hint="--expires")
    if out and (out.exists() or not out.parent.is_dir()):
        raise SetupError(f"{out} exists already, or its directory does not; choose another --out")
    with Client.from_environment() as cell:
        made = cell.create_token(name, role, namespaces=namespaces or None, expires_in_s=expires)
        try:
            if out:
                cell.save_settings(out, made.token, namespaces[0] if namespaces else None)
                say(f"{out} is ready. Its user needs ca.pem beside it, and PACKHORSE_CONFIG set to it.")
        except OSError:
            cell.revoke_token(made.status.name)  # the token could not be saved, so nobody can use it
            raise
    if made.status.expires_at or made.status.name != name:
        say(f"The token is named {made.status.name}, and {_expiry(made.status, 'expires at ', 'never expires')}.")
    if as_json:
        show_json(made)
    elif not out:
        show(made.token)


@token.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List tokens, without their secret values.

    You see your own token. An administrator also sees every token whose scope lies within the administrator's own.
    """
    with Client.from_environment() as cell:
        found = cell.tokens()
    if as_json:
        show_json(found)
        return
    show_table(
        ("token", "role", "namespaces", "expires"),
        (
            (
                *(each.name, each.role, ",".join(each.namespaces or ["(whole cell)"])),
                _expiry(each, "", "never") + " (expired)" * each.expired,
            )
            for each in found
        ),
    )


@token.command()
@click.argument("name")
@options.as_json
def revoke(name: str, as_json: bool) -> None:
    """Revoke the token NAME at once.

    NAME may also be `join` for the join token, or `machine:MACHINE` for the credential of that machine's agent.
    """
    with Client.from_environment() as cell:
        cell.revoke_token(name)
    show_change(name, "revoked", as_json)


@token.command()
@click.argument("name", type=click.Choice(["join", "admin"]))
@options.as_json
def rotate(name: Literal["join", "admin"], as_json: bool) -> None:
    """Replace one of the masters' own tokens, and print it.

    Give `join` for the join token, or `admin` for the first operator's token. Machines that have already joined are not
    affected.
    """
    with Client.from_environment() as cell:
        rotated = cell.rotate_token(name)
    file = "join-token" if name == "join" else "client.toml"
    say(f"The old one is void. Each master now has this in its {file}; replace any copies of that.")
    show_json(rotated) if as_json else show(rotated.token)


def _expiry(token: TokenStatus, before: str, otherwise: str) -> str:
    return f"{before}{token.expires_at.astimezone():%Y-%m-%d %H:%M:%S}" if token.expires_at else otherwise
