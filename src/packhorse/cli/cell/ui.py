"""Implements `ui`, which prints a sign-in link for the dashboard."""

import webbrowser

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json
from packhorse.client import Client


@click.command()
@click.option(
    "--url",
    metavar="URL",
    help="Build the link from this URL. Use it if your browser reaches the master at another address, such as a "
    "proxy's.",
)
@click.option("--open", "opens", is_flag=True, help="Also open the link in a browser.")
@options.as_json
def ui(url: str | None, opens: bool, as_json: bool) -> None:
    """Print a link that signs one browser in to the dashboard, with your token's rights.

    The link works once, within ten minutes.
    """
    if url and not url.startswith(("http://", "https://")):
        raise click.BadParameter("write https://HOST or http://HOST:PORT", param_hint="--url")
    with Client.from_environment() as cell:
        link = cell.sign_in_link(url)
    if as_json:
        show_json({"url": link})
    else:
        show(link)
        say("It works once, within ten minutes.")
    if opens and not webbrowser.open(link):
        say("No browser could be opened here; copy the link into one.")
