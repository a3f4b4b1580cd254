"""The commands that run, inspect and change jobs."""
