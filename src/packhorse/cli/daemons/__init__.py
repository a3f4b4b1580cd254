"""The commands that keep running: a master, an agent, an outside scheduler, or a whole cell for development."""
