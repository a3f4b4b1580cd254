"""`token`."""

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
    """Give people and programs access to the cell, and take it away."""


@token.command()
@click.argument("name", type=options.Parsed("name", JOB_NAME.check))
@click.option("--role", required=True, type=click.Choice([role.value for role in Role]))
@click.option("-n", "--namespace", "namespaces", multiple=True, metavar="NAME", help="Repeat it for several.")
@click.option("--whole-cell", is_flag=True, help="Every namespace. An administrator of the whole cell operates it.")
@click.option("--expires", type=options.DURATION, help="After this long, such as 90d.  [default: never]")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="Write a client.toml in place of printing."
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
    """Make a token, and print it. It cannot be shown again."""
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
            cell.revoke_token(made.status.name)  # nobody has seen it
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
    """Show your token and, for an administrator, all that reach no further."""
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
    """Revoke a token at once. NAME may also be `join`, or `machine:NAME` to cut an agent off."""
    with Client.from_environment() as cell:
        cell.revoke_token(name)
    show_change(name, "revoked", as_json)


@token.command()
@click.argument("name", type=click.Choice(["join", "admin"]))
@options.as_json
def rotate(name: Literal["join", "admin"], as_json: bool) -> None:
    """Replace the join token or the first operator's, and print it. Machines that have joined are not affected."""
    with Client.from_environment() as cell:
        rotated = cell.rotate_token(name)
    file = "join-token" if name == "join" else "client.toml"
    say(f"The old one is void. Each master now has this in its {file}; replace any copies of that.")
    show_json(rotated) if as_json else show(rotated.token)


def _expiry(token: TokenStatus, before: str, otherwise: str) -> str:
    return f"{before}{token.expires_at.astimezone():%Y-%m-%d %H:%M:%S}" if token.expires_at else otherwise
