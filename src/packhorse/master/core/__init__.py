"""Runs the loop that owns the cell while this master leads, and commits the cell's changes."""
