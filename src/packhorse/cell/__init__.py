"""Holds the state of a cell in memory, its NumPy columns, and the one definition of whether a task fits.

The package does no I/O and reads no clock. Start with `Cell` in `cell.py`.
"""
