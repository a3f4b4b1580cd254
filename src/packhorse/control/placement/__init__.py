"""Asks the scheduler for plans, verifies each against the cell as it is now, and carries it out."""
