"""`ui`."""

import webbrowser

import click

from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import say, show, show_json
from packhorse.client import Client


@click.command()
@click.option("--url", metavar="URL", help="Where your browser reaches a master, if that differs, as through a proxy.")
@click.option("--open", "opens", is_flag=True, help="Open it in a browser too.")
@options.as_json
def ui(url: str | None, opens: bool, as_json: bool) -> None:
    """Print a link that signs one browser in to the dashboard, with your token's rights."""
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
