"""Holds the commands that run, inspect and change jobs."""
