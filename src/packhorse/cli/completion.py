"""Implements `completion`, which prints the script for shell completion."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and job names.

    The argument names your shell. Load the script as shown here:

    \b
      bash:  eval "$(packhorse completion bash)"
      zsh:   eval "$(packhorse completion zsh)"
      fish:  packhorse completion fish | source
    """
    if script := get_completion_class(shell):
        click.echo(script(ctx.find_root().command, {}, "packhorse", "_PACKHORSE_COMPLETE").source())
