"""`python -m packhorse`."""

from packhorse.cli.main import main

main()
