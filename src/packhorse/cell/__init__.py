"""The state of a cell in memory, its NumPy columns, and the one definition of whether a task fits. Pure."""
