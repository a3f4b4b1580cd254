"""Runs the production control code without real machines, on a virtual clock."""
