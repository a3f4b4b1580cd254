"""Reads the simulator's scenario files."""
