"""Checks a machine or a cell without changing anything, and says how to fix each problem."""
