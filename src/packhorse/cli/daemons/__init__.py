"""Holds the commands that keep running: a master, an agent, an outside scheduler and a development cell."""
