"""Packhorse, a cluster manager. Only the modules that docs/reference/api.md lists are public."""

__version__ = "0.2.0"
