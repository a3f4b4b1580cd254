"""The commands that keep running: a master, an agent and an outside scheduler."""
