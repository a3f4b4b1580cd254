"""Holds the commands of the simulator."""
