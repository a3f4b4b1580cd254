"""Runs the command line as `python -m packhorse`."""

from packhorse.cli.main import main

main()
