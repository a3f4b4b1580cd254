"""Moves running tasks to better machines: when the master does so by itself, how many it may move, and how."""
